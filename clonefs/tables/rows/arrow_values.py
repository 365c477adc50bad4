"""Casting and picking Arrow values, in the cases that Arrow's own functions do not take."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc


def converted(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Such as what DuckDB computed, as the column's own type. A time is cut to the type's unit."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return nulls(len(values), kind)
    if pa.types.is_dictionary(kind):
        values = converted(values, kind.value_type).dictionary_encode()
    try:
        return values.cast(options=pc.CastOptions(kind, allow_time_truncate=True))
    except pa.ArrowInvalid:
        if " not null" not in str(kind):
            raise
        # Arrow's cast takes the fields of a NULL struct for NULLs in required fields.
        return pa.chunked_array([pa.array(values.to_pylist(), kind)])


def nulls(count: int, kind: pa.DataType) -> pa.ChunkedArray:
    """Arrow's own have NULLs in the required fields of a struct, which pyarrow 23 refuses to write."""
    return pa.chunked_array(
        [pa.array([None] * count, kind) if " not null" in str(kind) else pa.nulls(count, kind)]
    )


def selected(rows: pa.Table, places: pa.Array) -> pa.Table:
    """Arrow's `take`, which by itself cannot handle string and binary views."""
    if not any("_view" in str(kind) for kind in rows.schema.types):
        return rows.take(places)
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

    def without_views(field: pa.Field) -> pa.Field:
        return with_leaves(
            field, (plain[kind] if "_view" in str(kind) else kind for kind in leaves(field.type))
        )

    return retyped(retyped(rows, pa.schema(map(without_views, rows.schema))).take(places), rows.schema)


def retyped(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """By position."""
    return pa.table(list(map(converted, rows.columns, schema.types)), schema=schema)


def leaves(kind: pa.DataType) -> Iterator[pa.DataType]:
    """In the order of Parquet's columns."""
    if not kind.num_fields:
        yield kind
    for number in range(kind.num_fields):
        yield from leaves(kind.field(number).type)


def with_leaves(field: pa.Field, kinds: Iterator[pa.DataType]) -> pa.Field:
    """The same nesting around other types."""
    kind = field.type
    if not kind.num_fields:
        return field.with_type(next(kinds))
    old = [kind.field(number) for number in range(kind.num_fields)]
    if (inner := [with_leaves(one, kinds) for one in old]) == old:
        return field
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(inner))
    return field.with_type(pa.map_(*inner[0].type) if pa.types.is_map(kind) else pa.large_list(inner[0]))
