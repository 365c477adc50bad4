"""A version's columns in Delta's terms, or why Delta has none for them."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

import pyarrow as pa
from msgspec import Struct, json

from clonefs.catalog import objects
from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import SchemaId
from clonefs.catalog.versions import Version
from clonefs.errors import Refused
from clonefs.parquet.schema import load_schema
from clonefs.tables.rows import columns

#: Delta has no unsigned types, so each takes the next wider signed one.
_PRIMITIVES = {
    pa.bool_(): "boolean",
    pa.int8(): "byte",
    pa.int16(): "short",
    pa.int32(): "integer",
    pa.int64(): "long",
    pa.uint8(): "short",
    pa.uint16(): "integer",
    pa.uint32(): "long",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.date32(): "date",
    pa.date64(): "date",
    pa.null(): "void",
    **dict.fromkeys((pa.string(), pa.large_string(), pa.string_view()), "string"),
    **dict.fromkeys((pa.binary(), pa.large_binary(), pa.binary_view()), "binary"),
}
_WIDENINGS = (("byte", "short", "integer", "long"), ("float", "double"))
_WIDEST_DECIMAL = 38

DeltaType = str | dict[str, object]


class Inexpressible(Refused):
    """The message is a clause that says what Delta cannot express."""


class Layout(Struct, frozen=True, eq=False):
    """What a `metaData` action says, and what the log needs to know of each file's own columns."""

    columns: pa.Schema
    types: dict[str, DeltaType]
    partition_columns: tuple[str, ...]
    schema_string: str
    description: str | None
    features: list[str]
    in_files: dict[SchemaId, pa.Schema]

    def says_the_same(self, other: "Layout") -> bool:
        fields = ("schema_string", "partition_columns", "description")
        return all(getattr(self, name) == getattr(other, name) for name in fields)

    def keeps_adds_of(self, earlier: "Layout") -> bool:
        """Whether partition values and statistics that were logged under `earlier` still mean the same."""
        return self.partition_columns == earlier.partition_columns and all(
            self.types.get(name, type) == type for name, type in earlier.types.items()
        )

    def partition_values(self, path: Parts, schema: SchemaId) -> dict[str, str | None]:
        in_path = columns.partition_values(path)
        values = {}
        for name in self.partition_columns:
            if name not in in_path and name in self.in_files[schema].names:
                raise Inexpressible(
                    f"{name} is a partition column, but some files lie in no {name}= directory"
                )
            values[name] = _partition_text(self.columns.field(name), in_path.get(name))
        return values


def layout_of(snap: Snapshot, version: Version) -> Layout:
    totals, metadata = version.totals, version.metadata
    if totals.table_format:
        raise Inexpressible(f"it holds a table in the {totals.table_format} format, so read that directly")
    if totals.uncounted:
        raise Inexpressible("the footer of a data file is encrypted or cannot be parsed")
    if totals.other_files and not totals.data_files and not metadata.declared_schema:
        raise Inexpressible("none of its files is Parquet")
    if not (schema := columns.table_schema(snap, totals, metadata)):
        raise Inexpressible("it has no columns")
    partitions = columns.partition_columns(totals, metadata)
    types = _field_types(list(schema), "")
    in_files = {key: load_schema(body) for key, body in objects.load_schemas(snap, totals.schemas).items()}
    for in_file in in_files.values():
        _field_types(fields := [field for field in in_file if field.name not in partitions], "")
        for field in fields:
            _require_readable_as(field.type, schema.field(field.name).type, field.name)
    for name in partitions:
        if not isinstance(types[name], str) or types[name] == "binary":
            raise Inexpressible(f"the partition column {name} is {schema.field(name).type}")
    text = json.encode(_struct(types, metadata.column_comments)).decode()
    features = sorted({feature for field in schema for feature in _features(field.type)})
    return Layout(schema, types, partitions, text, metadata.comment, features, in_files)


def _features(type: pa.DataType) -> Iterator[str]:
    """The table features that a type needs. That for nanoseconds is a proposal, which most readers refuse."""
    if pa.types.is_timestamp(type := plain(type)):
        if type.unit == "ns":
            yield "timestampNanos"
        if type.unit == "ns" or not type.tz:
            yield "timestampNtz"
    for index in range(type.num_fields):
        yield from _features(type.field(index).type)


def plain(type: pa.DataType) -> pa.DataType:
    """The type without what only says how Arrow holds it in memory."""
    if pa.types.is_dictionary(type):
        return plain(type.value_type)
    return plain(type.storage_type) if isinstance(type, pa.BaseExtensionType) else type


def _field_types(fields: list[pa.Field], above: str) -> dict[str, DeltaType]:
    for name, count in Counter(field.name.lower() for field in fields).items():
        if count > 1:
            raise Inexpressible(f"{count} columns are named {above}{name} if case is ignored, as Delta does")
    return {field.name: _delta_type(field.type, above + field.name) for field in fields}


def _struct(types: dict[str, DeltaType], comments: dict[str, str]) -> DeltaType:
    # NOT NULL does not bind writes through a mount, so the log cannot promise it.
    fields = [
        {
            "name": name,
            "type": type,
            "nullable": True,
            "metadata": {"comment": comments[name]} if name in comments else {},
        }
        for name, type in types.items()
    ]
    return {"type": "struct", "fields": fields}


def _delta_type(type: pa.DataType, column: str) -> DeltaType:
    type = plain(type)
    if type in _PRIMITIVES:
        return _PRIMITIVES[type]
    if pa.types.is_fixed_size_binary(type):
        return "binary"
    if pa.types.is_timestamp(type):
        return "timestamp" + ("_nanos" if type.unit == "ns" else "") + ("" if type.tz else "_ntz")
    if pa.types.is_decimal(type) and 0 <= type.scale <= type.precision <= _WIDEST_DECIMAL:
        return f"decimal({type.precision},{type.scale})"
    if pa.types.is_struct(type):
        return _struct(_field_types(list(type), f"{column}."), {})
    if pa.types.is_map(type):
        key, value = _delta_type(type.key_type, column), _delta_type(type.item_type, column)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": True}
    if columns.is_list(type):
        return {"type": "array", "elementType": _delta_type(type.value_type, column), "containsNull": True}
    raise Inexpressible(f"the column {column} is {type}, for which Delta has no type")


def _require_readable_as(stored: pa.DataType, wanted: pa.DataType, column: str) -> None:
    """Delta readers widen numbers and fill in missing fields, but convert nothing else."""
    stored, wanted = plain(stored), plain(wanted)
    if pa.types.is_struct(stored) and pa.types.is_struct(wanted):
        for field in stored:
            if (index := wanted.get_field_index(field.name)) >= 0:
                _require_readable_as(field.type, wanted.field(index).type, f"{column}.{field.name}")
    elif pa.types.is_map(stored) and pa.types.is_map(wanted):
        _require_readable_as(stored.key_type, wanted.key_type, column)
        _require_readable_as(stored.item_type, wanted.item_type, column)
    elif columns.is_list(stored) and columns.is_list(wanted):
        _require_readable_as(stored.value_type, wanted.value_type, column)
    elif pa.types.is_decimal(stored) and pa.types.is_decimal(wanted) and stored.scale == wanted.scale:
        return
    elif not pa.types.is_null(stored):
        narrow, wide = _delta_type(stored, column), _delta_type(wanted, column)
        widens = any(narrow in kinds and wide in kinds[kinds.index(narrow) :] for kinds in _WIDENINGS)
        if narrow != wide and not widens:
            raise Inexpressible(f"the column {column} is {wanted} in the table but {stored} in some files")


def _partition_text(field: pa.Field, text: str | None) -> str | None:
    """A partition value as the protocol spells it."""
    if text is None:
        return None
    if not text:
        raise Inexpressible(f"a partition's {field.name} is the empty string, which Delta reads as NULL")
    if (scalar := columns.typed_value(text, field.type)) is None:
        raise Inexpressible(f"a partition's {field.name} is {text}, which is no {field.type}")
    if pa.types.is_timestamp(type := scalar.type):
        # Arrow's text has every digit, where a `datetime` has no nanoseconds.
        clock: str = scalar.cast(pa.timestamp("ns" if type.unit == "ns" else "us")).cast(pa.string()).as_py()
        return f"{clock.replace(' ', 'T')}Z" if type.tz else clock
    match value := scalar.as_py():
        case bool():
            return str(value).lower()
        case Decimal():
            return format(value, "f")
        case float():
            # Java knows `NaN` and `Infinity` only in this spelling.
            return str(Decimal(str(value)))
        case _:
            return str(value)
