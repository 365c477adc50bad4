"""Writing Parquet the way that a table's own writer did, so that no reader sees a type change."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from clonefs.errors import Refused

_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "LZO": "SNAPPY", "UNKNOWN": "LZ4"}
#: Parquet's types that Arrow reads as plain bytes or structs, and so cannot write again.
_UNWRITABLE = re.compile(r"field_id=\S+ (.*) \((Enum|BSON|Interval|Variant|Geometry|Geography|Undefined)\b")


class Style(Struct, frozen=True):
    int96: bool = False
    integer_decimals: bool = False
    utc_times: bool = False
    compression: str = "SNAPPY"
    #: The columns that are not worth a dictionary.
    plain: frozenset[str] = frozenset()

    def writer(self, path: Path, schema: pa.Schema) -> pq.ParquetWriter:
        nested = any(pa.types.is_nested(field.type) for field in schema)
        return pq.ParquetWriter(
            path,
            schema,
            compression=self.compression,
            use_dictionary=nested or [name for name in schema.names if name not in self.plain],
            data_page_version="1.0",
            use_deprecated_int96_timestamps=self.int96,
            store_decimal_as_integer=self.integer_decimals,
            write_time_adjusted_to_utc=self.utc_times,
        )


def of_types(metadata: pq.FileMetaData, what: str) -> Style:
    """What a footer's schema says. `what` names the file."""
    leaves = [metadata.schema.column(number) for number in range(metadata.num_columns)]
    int96 = any(leaf.physical_type == "INT96" for leaf in leaves)
    mixed = int96 and any(leaf.logical_type.type == "TIMESTAMP" for leaf in leaves)
    # Only the printed schema shows the types of groups.
    if (found := _UNWRITABLE.search(str(metadata.schema))) or mixed:
        kind = (
            f"the column {found[1]} of Parquet's type {found[2].upper()}"
            if found
            else "two kinds of timestamp"
        )
        raise Refused(
            f"{what} has {kind}, which cannot be written again exactly. Copy the table with"
            " CREATE TABLE … AS SELECT, and change the copy."
        )
    return Style(
        int96,
        any(leaf.logical_type.type == "DECIMAL" and leaf.physical_type.startswith("INT") for leaf in leaves),
        any(leaf.logical_type.type == "TIME" and "UTC=true" in str(leaf.logical_type) for leaf in leaves),
    )


def with_encodings(style: Style, metadata: pq.FileMetaData) -> Style:
    """Only once a row has been read: pyarrow ends the process if one of these columns is encrypted."""
    group = metadata.row_group(0)
    chunks = [group.column(number) for number in range(group.num_columns)]
    codec = chunks[0].compression
    plain = frozenset(chunk.path_in_schema for chunk in chunks if not chunk.has_dictionary_page)
    return Style(style.int96, style.integer_decimals, style.utc_times, _CODECS.get(codec, codec), plain)


def converted(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """What DuckDB computed, as the column's own type. A time is cut to the column's unit."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.chunked_array([pa.nulls(len(values), kind)])
    if pa.types.is_dictionary(kind):
        values = converted(values, kind.value_type).dictionary_encode()
    try:
        return values.cast(options=pc.CastOptions(kind, allow_time_truncate=True))
    except pa.ArrowInvalid:
        if " not null" not in str(kind):
            raise
        # Arrow's cast takes the fields of a NULL struct for NULLs in required fields.
        return pa.chunked_array([pa.array(values.to_pylist(), kind)])


def require_exact(table: str, field: pa.Field) -> None:
    """Before a column is given values by DuckDB, which reads the widest decimals as doubles."""
    kinds = [field.type]
    while kinds:
        if pa.types.is_decimal(kind := kinds.pop()) and kind.precision > 38:
            raise Refused(
                f"the column {field.name} of {table} is a {field.type}, and SQL computes only 38 digits"
                " exactly. Write it with another tool, through a mount or fsspec."
            )
        kinds += [kind.field(number).type for number in range(kind.num_fields)]


def selected(rows: pa.Table, places: pa.Array) -> pa.Table:
    """Arrow's `take`, which by itself cannot handle string and binary views."""
    plain = pa.schema(map(_without_views, rows.schema))
    if plain.equals(rows.schema):
        return rows.take(places)
    return rows.cast(plain).take(places).cast(rows.schema)


def _without_views(field: pa.Field) -> pa.Field:
    kind = field.type
    if "_view" not in str(kind):
        return field
    inner = [_without_views(kind.field(number)) for number in range(kind.num_fields)]
    if pa.types.is_string_view(kind):
        kind = pa.large_string()
    elif pa.types.is_binary_view(kind):
        kind = pa.large_binary()
    elif pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif pa.types.is_map(kind):
        kind = pa.map_(*inner[0].type)
    elif inner:
        kind = pa.large_list(inner[0])
    return field.with_type(kind)
