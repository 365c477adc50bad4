"""What a table declares: columns, partition columns, constraints and their comments."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from itertools import count

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType
from msgspec.structs import replace

from clonefs.catalog.entry import Parts, Totals
from clonefs.catalog.items import Item
from clonefs.catalog.metadata import Constraint, Metadata
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.errors import AlreadyExists, Conflict, InvalidInput, NotFound, Refused, TooLarge
from clonefs.parquet.schema import dump_schema
from clonefs.tables import gate, history, names, namespace, settings
from clonefs.tables.rows import columns, rows
from clonefs.tables.rows.duck import Duck, QueryFailed, condition, identifier

MAX_COLUMNS = 10_000
_SIMPLE_TYPES = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "integer": pa.int32(),
    "bigint": pa.int64(),
    "utinyint": pa.uint8(),
    "usmallint": pa.uint16(),
    "uinteger": pa.uint32(),
    "ubigint": pa.uint64(),
    # What `sum` gives. Parquet has no integer this wide.
    "hugeint": pa.decimal128(38, 0),
    "float": pa.float32(),
    "double": pa.float64(),
    "varchar": pa.string(),
    "enum": pa.string(),
    "blob": pa.binary(),
    "uuid": pa.uuid(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "time_ns": pa.time64("ns"),
    "timestamp_s": pa.timestamp("ms"),
    "timestamp_ms": pa.timestamp("ms"),
    "timestamp": pa.timestamp("us"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamp with time zone": pa.timestamp("us", "UTC"),
    "timestamptz_ns": pa.timestamp("ns", "UTC"),
    "null": pa.int32(),
}


def stored_type(column: str, kind: DuckDBPyType) -> pa.DataType:
    """How a column of this DuckDB type is kept."""
    if kind.id in _SIMPLE_TYPES:
        return pa.json_() if str(kind) == "JSON" else _SIMPLE_TYPES[kind.id]
    if kind.id not in ("decimal", "list", "array", "struct", "map"):
        raise Refused(
            f"the column {column} cannot be of type {kind}, which Parquet readers do not share. Use another,"
            " such as VARCHAR or BIGINT."
        )
    if kind.id == "decimal":
        return pa.decimal128(*(digits for _, digits in kind.children))
    inner = [
        (name, stored_type(column, child)) for name, child in kind.children if isinstance(child, DuckDBPyType)
    ]
    if kind.id == "struct":
        return pa.struct(inner)
    return (
        pa.map_(inner[0][1], inner[1][1]) if kind.id == "map" else pa.list_(pa.field("element", inner[0][1]))
    )


def declaring(schema: Iterable[pa.Field], totals: Totals, metadata: Metadata) -> Metadata:
    """Only a constraint makes a column NOT NULL, whatever the files' writers marked."""
    declared = dump_schema(pa.schema(field.with_nullable(True) for field in schema))
    partitions = columns.partition_columns(totals, metadata)
    return replace(metadata, declared_schema=declared, partition_columns=partitions)


def keeping_columns(snap: Snapshot, old: Totals, new: Totals, metadata: Metadata) -> Metadata:
    """Rows come and go, and columns stay: they are declared once the files no longer say what they were."""
    before, after = (columns.table_schema(snap, totals, metadata) for totals in (old, new))
    same = (before.names, before.types) == (after.names, after.types)
    if same and columns.partition_columns(old, metadata) == columns.partition_columns(new, metadata):
        return metadata
    return declaring(before, old, metadata)


class Definition:
    """A table's metadata while a statement builds or changes it. Columns are named in any letter case."""

    def __init__(self, duck: Duck, name: str, schema: pa.Schema, totals: Totals, metadata: Metadata) -> None:
        self.duck, self.name = duck, name
        self._fields = {field.name.lower(): field for field in schema}
        self._totals, self._metadata = totals, metadata
        self._has_new_columns = False

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._fields.values())

    @property
    def metadata(self) -> Metadata:
        # All of them, since declared columns come first and a new one belongs at the end.
        return (
            declaring(self.schema, self._totals, self._metadata) if self._has_new_columns else self._metadata
        )

    def has_column(self, name: str) -> bool:
        return name.lower() in self._fields

    def column(self, name: str) -> str:
        return self._distinct([name])[0]

    def add_column(self, name: str, kind: DuckDBPyType) -> None:
        if self.has_column(name):
            raise AlreadyExists(f"{self.name} already has a column {self.column(name)}. Choose another name.")
        if len(self._fields) >= MAX_COLUMNS:
            raise TooLarge(f"{self.name} would have more than {MAX_COLUMNS:,} columns, which is the limit.")
        _check_name(name, "column")
        self._fields[name.lower()] = pa.field(name, stored_type(name, kind))
        self._has_new_columns = True

    def partition_by(self, keys: Sequence[str]) -> None:
        keys = self._distinct(keys)
        for key in keys:
            kind = self._fields[key.lower()].type
            if pa.types.is_nested(kind) or pa.types.is_binary(kind) or isinstance(kind, pa.BaseExtensionType):
                raise Refused(f"{self.name} cannot be partitioned by {key}: a {kind} names no directory.")
        if keys and len(keys) == len(self._fields):
            raise Refused(f"every column of {self.name} would be a partition column. Keep one for the files.")
        self._metadata = replace(self._metadata, partition_columns=keys)

    def comment_on(self, column: str, text: str | None) -> None:
        column = self.column(column)
        comments = {name: known for name, known in self._metadata.column_comments.items() if name != column}
        if text:
            comments[column] = settings.check_text(text, "comment")
        self._metadata = replace(self._metadata, column_comments=comments)

    def add_constraint(self, rule: Constraint) -> None:
        """One with no name gets one."""
        if rule.expression is not None:
            rule = replace(
                rule, columns=self._columns_of_check(settings.check_text(rule.expression, "CHECK"))
            )
        rule = replace(rule, columns=self._distinct(rule.columns))
        rules = self._metadata.constraints
        if rule.kind == "not_null" and any((r.kind, r.columns) == (rule.kind, rule.columns) for r in rules):
            return
        if rule.kind == "primary_key" and any(other.kind == rule.kind for other in rules):
            raise AlreadyExists(f"{self.name} already has a primary key. Drop that one first.")
        taken = {other.name.lower() for other in rules}
        if rule.name.lower() in taken:
            raise AlreadyExists(f"{self.name} already has a constraint {rule.name}. Choose another name.")
        if rule.name:
            _check_name(rule.name, "constraint")
        stem = "_".join((*rule.columns[:3], rule.kind))
        free = (name for n in count(1) if (name := f"{stem}_{n}" if n > 1 else stem).lower() not in taken)
        self._metadata = replace(
            self._metadata, constraints=(*rules, replace(rule, name=rule.name or next(free)))
        )

    def drop_constraints(self, chosen: Callable[[Constraint], bool]) -> bool:
        """Says whether there was one."""
        rules = self._metadata.constraints
        self._metadata = replace(
            self._metadata, constraints=tuple(rule for rule in rules if not chosen(rule))
        )
        return self._metadata.constraints != rules

    def allow_nulls(self, column: str) -> None:
        columns = (self.column(column),)
        self.drop_constraints(lambda rule: (rule.kind, rule.columns) == ("not_null", columns))

    def _distinct(self, typed: Sequence[str]) -> tuple[str, ...]:
        return find_columns(self.name, [field.name for field in self._fields.values()], typed)

    def _columns_of_check(self, expression: str) -> tuple[str, ...]:
        """DuckDB decides what may be a CHECK: no subquery, no aggregate, no unknown column."""
        duck = self.duck
        table, types = duck.new_name(), rows.sql_types(duck, self.schema)
        try:
            duck.db.execute(f"CREATE TABLE {table} ({column_list(types)}, CHECK {condition(expression)})")
        except duckdb.Error as error:
            cause = str(duck.explained(error))
            raise QueryFailed(f"CHECK ({expression[:200]}) cannot bind {self.name}: {cause}") from error
        query = "SELECT unnest(constraint_column_names) FROM duckdb_constraints() WHERE table_name = ?"
        return tuple(dict.fromkeys(name for (name,) in duck.db.execute(query, [table]).fetchall()))


def column_list(types: dict[str, str]) -> str:
    return ", ".join(f"{identifier(name)} {kind}" for name, kind in types.items())


def find_columns(table: str, known: Sequence[str], typed: Sequence[str]) -> tuple[str, ...]:
    """As the table spells them."""
    by_case = {name.lower(): name for name in known} | {name: name for name in known}
    found: dict[str, None] = {}
    for name in typed:
        if (column := by_case.get(name) or by_case.get(name.lower())) is None:
            close = get_close_matches(name.lower()[:100], by_case, n=1)
            hint = f"Did you mean {by_case[close[0]]}?" if close else f"See `clonefs describe {table}`."
            raise NotFound(f"{table} has no column {name[:100]}. {hint}")
        if column in found:
            raise InvalidInput(f"the column {column} of {table} is named twice. Keep one.")
        found[column] = None
    return tuple(found)


def alter(duck: Duck, parts: Parts, change: Callable[[Definition], None]) -> None:
    """One new version. A new NOT NULL or CHECK must hold for the rows that are there."""
    name = ".".join(parts)

    def look(snap: Snapshot) -> tuple[Item, pa.Schema]:
        table = namespace.find_table(snap, parts)
        namespace.require_writable(snap, table)
        columns.require_plain_rows(name, table.totals, table.metadata)
        return table, columns.table_schema(snap, table.totals, table.metadata)

    began, schema = duck.engine.read(look)
    rows.require_distinct(name, schema.names)
    change(definition := Definition(duck, name, schema, began.totals, began.metadata))
    metadata = definition.metadata
    added = tuple(rule for rule in metadata.constraints if rule not in began.metadata.constraints)

    def work(txn: Transaction, checks: gate.Gate) -> None:
        table, columns_now = look(txn)
        if (table.id, table.metadata) != (began.id, began.metadata) or not columns_now.equals(schema):
            raise Conflict(f"the definition of {name} has changed meanwhile, so nothing landed. Try again.")
        checks.admit(name, replace(metadata, constraints=added), None, table.head)
        settings.set_metadata(txn, table, metadata, "alter")

    if metadata != began.metadata:
        gate.land(duck.engine, lambda txn: history.capture(txn, namespace.find_table(txn, parts)), work)


def _check_name(name: str, what: str) -> None:
    size = len(settings.check_text(name, f"{what}'s name").encode())
    if not 0 < size <= names.MAX_NAME_BYTES or name.lower().startswith("__clonefs"):
        raise InvalidInput(
            f"{name[:40]!r} cannot name a {what}: a name has 1 to {names.MAX_NAME_BYTES} bytes, and does not"
            " start with __clonefs."
        )
