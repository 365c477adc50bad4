"""`INFORMATION_SCHEMA.TABLES` and `.COLUMNS`, under BigQuery's column names."""

from collections.abc import Iterator

import pyarrow as pa

from clonefs.catalog.entry import Parts
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Snapshot
from clonefs.errors import NotFound, Refused
from clonefs.sql import names
from clonefs.sql.context import INSTANT, Context, table_of
from clonefs.sql.names import Part, Typed
from clonefs.tables import inspection, namespace
from clonefs.tables.names import Name
from clonefs.tables.times import to_datetime

_TEXT, _COUNT = pa.string(), pa.int64()
_NAME = {"table_catalog": _TEXT, "table_schema": _TEXT, "table_name": _TEXT}
_TABLES = _NAME | {
    "table_type": _TEXT,
    "is_insertable_into": _TEXT,
    "creation_time": INSTANT,
    "base_table_catalog": _TEXT,
    "base_table_schema": _TEXT,
    "base_table_name": _TEXT,
    "base_table_version": _COUNT,
    "clone_time": INSTANT,
    "snapshot_time_ms": INSTANT,
    "version": _COUNT,
    "row_count": _COUNT,
    "bytes": _COUNT,
    "comment": _TEXT,
}
_COLUMNS = _NAME | {
    "column_name": _TEXT,
    "ordinal_position": _COUNT,
    "data_type": _TEXT,
    "is_nullable": _TEXT,
    "is_partitioning_column": _TEXT,
    "comment": _TEXT,
}


def view(context: Context, typed: Typed) -> pa.Table:
    """Of the database or schema before it, else of the chosen database, else of the whole volume."""
    kind, above = typed.parts[-1].text.upper(), typed.parts[:-2]
    if kind not in ("TABLES", "COLUMNS"):
        raise NotFound(f"there is no view {typed}. INFORMATION_SCHEMA has TABLES and COLUMNS.")
    if typed.travel:
        raise Refused(f"{typed} is a view, which has no versions. See DESCRIBE HISTORY.")
    if not above and context.database:
        above = (Part(context.database, False),)
    scope = names.container(context, Typed(above), prefer=1) if above else ()

    def look(snap: Snapshot) -> pa.Table:
        tables = namespace.tables_in(snap, namespace.find(snap, scope))
        if kind == "TABLES":
            return table_of(_TABLES, (_table(parts, item) for parts, item in tables))
        return table_of(_COLUMNS, (row for parts, _ in tables for row in _columns(snap, parts)))

    return context.volume.engine.read(look)


def _table(parts: Parts, item: Item) -> tuple[object, ...]:
    kind, base = inspection.kind_of(item), item.base
    cloned = base and to_datetime(base.time)
    return (
        *parts,
        "BASE TABLE" if kind == "table" else kind.upper(),
        _yes(not item.read_only),
        to_datetime(item.created),
        *(base.name.split(".", 2) if base else [None] * 3),
        base and base.version,
        cloned,
        cloned,
        item.version,
        item.totals.rows,
        item.totals.bytes,
        item.metadata.comment,
    )


def _columns(snap: Snapshot, parts: Parts) -> Iterator[tuple[object, ...]]:
    found = inspection.describe(snap, Name(parts))
    for position, column in enumerate(found.columns, 1):
        is_key = column.name in found.partition_columns
        yield *parts, column.name, position, column.type, _yes(column.nullable), _yes(is_key), column.comment


def _yes(truth: bool) -> str:
    return "YES" if truth else "NO"
