"""A table's columns: those declared, those in its files, and those in its paths."""

from contextlib import suppress
from datetime import time
from functools import reduce
from urllib.parse import unquote

import pyarrow as pa

from clonefs.catalog import objects
from clonefs.catalog.entry import Parts, Totals
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot
from clonefs.errors import Refused
from clonefs.parquet.schema import load_schema

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def partition_columns(totals: Totals, metadata: Metadata) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*metadata.partition_columns, *map(unquote, totals.partition_keys))))


def partition_values(path: Parts) -> dict[str, str | None]:
    """What a file's directories say of its rows. Escapes are decoded once."""
    pairs = (name.partition("=") for name in path[:-1])
    return {
        unquote(key): None if value == NULL_PARTITION else unquote(value)
        for key, is_, value in pairs
        if key and is_
    }


def table_schema(snap: Snapshot, totals: Totals, metadata: Metadata) -> pa.Schema:
    """The union by name. A declared type stands; a column only in paths is a string."""
    declared = load_schema(metadata.declared_schema) if metadata.declared_schema else pa.schema([])
    fields = {field.name: field for field in declared}
    in_files = [load_schema(body) for body in objects.load_schemas(snap, totals.schemas).values()]
    fixed = {field.name for field in declared if not pa.types.is_null(field.type)}
    for schema in in_files:
        for field in schema:
            if field.name not in fixed:
                fields[field.name] = _widened(fields.get(field.name, field), field)
    for schema in in_files:
        for name in fields.keys() - set(schema.names) - fixed:
            fields[name] = fields[name].with_nullable(True)
    for name in partition_columns(totals, metadata):
        fields.setdefault(name, pa.field(name, pa.string()))
    return pa.schema(fields.values())


def typed_value(text: str | None, type: pa.DataType) -> pa.Scalar | None:
    """A partition value as a column of this type holds it, or `None` if it is no such value."""
    type = _decoded(type)
    if text is None:
        return pa.scalar(None, type)
    ways: list[tuple[pa.DataType, ...]] = [(type,)]
    if pa.types.is_timestamp(type):
        # Spark writes an instant with no offset, and some writers pad the fraction to nanoseconds.
        ways += [
            (pa.timestamp(type.unit), type),
            (pa.timestamp("ns", type.tz), type),
            (pa.timestamp("ns"), type),
        ]
    for way in ways:
        with suppress(pa.ArrowException):
            return reduce(lambda value, step: value.cast(step), way, pa.scalar(text))
    if pa.types.is_time(type):
        with suppress(ValueError, pa.ArrowException):
            return pa.scalar(time.fromisoformat(text), type)
    return None


def require_plain_rows(name: str, totals: Totals, metadata: Metadata) -> None:
    """Refuse a table whose rows are not simply those of its data files."""
    if kind := totals.table_format:
        raise Refused(
            f"{name} holds a table in the {kind} format, whose own log says which of its files are rows."
            f" Read its directory with a reader for {kind}."
        )
    if totals.other_files and not totals.data_files and not metadata.declared_schema:
        raise Refused(
            f"{name} holds no Parquet file, so its rows are unknown. Read its files by their paths."
        )


def unknown_rows(table: str, path: Parts) -> Refused:
    return Refused(
        f"the rows of {table} are unknown: the footer of {'/'.join(path)} is encrypted or cannot be parsed."
        " Read its files by their paths."
    )


def misplaced(table: str, path: Parts, column: str, text: str | None, type: pa.DataType) -> Refused:
    return Refused(
        f"{'/'.join(path)} in {table} lies in a partition whose {column} is {text!r}, which is no {type}."
        " Rename that directory."
    )


def _decoded(type: pa.DataType) -> pa.DataType:
    return type.value_type if pa.types.is_dictionary(type) else type


def _is_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type))


def is_list(type: pa.DataType) -> bool:
    kinds = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(type, kinds) and not pa.types.is_map(type)


def _is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type))


def _widened(known: pa.Field, other: pa.Field) -> pa.Field:
    """A field that holds both."""
    if known.equals(other):
        return known
    known, other = _beside(known, other.type), _beside(other, known.type)
    plain = [field.with_type(_decoded(field.type)) for field in (known, other)]
    for pair in ((known, other), plain):
        with suppress(pa.ArrowException):
            return pa.unify_schemas(
                [pa.schema([field]) for field in pair], promote_options="permissive"
            ).field(0)
    common = _common_type(plain[0].type, plain[1].type)
    return known.with_type(common).with_nullable(known.nullable or other.nullable)


def _beside(field: pa.Field, other: pa.DataType) -> pa.Field:
    """Beside a decimal, Arrow leaves an integer a digit too few, and a float its seven."""
    if pa.types.is_decimal(other) and pa.types.is_integer(field.type):
        return field.with_type(pa.decimal128(len(str(2**field.type.bit_width))))
    if pa.types.is_decimal(other) and pa.types.is_floating(field.type):
        return field.with_type(pa.float64())
    return field


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """For types that Arrow does not unify, and would yet cast: 5 to true, or a timestamp to its day."""
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field for field in first}
        for field in second:
            fields[field.name] = _widened(fields.get(field.name, field), field)
        return pa.struct(field.with_nullable(True) for field in fields.values())
    if is_list(first) and is_list(second):
        return pa.list_(_widened(first.value_field, second.value_field.with_name(first.value_field.name)))
    if pa.types.is_map(first) and pa.types.is_map(second):
        return pa.map_(
            _widened(first.key_field, second.key_field), _widened(first.item_field, second.item_field)
        )
    for narrow, wide in ((second, first), (first, second)):
        if (
            _is_text(wide)
            or (pa.types.is_boolean(narrow) and _is_number(wide))
            or (pa.types.is_timestamp(wide) and (pa.types.is_date(narrow) or pa.types.is_timestamp(narrow)))
        ):
            return wide
    # Text holds any number or time. What is left cannot be cast, so reading it fails.
    has_text = all(
        _is_number(one) or pa.types.is_boolean(one) or pa.types.is_temporal(one) for one in (first, second)
    )
    return pa.string() if has_text else first
