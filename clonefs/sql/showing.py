"""DESCRIBE and SHOW."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from clonefs.catalog import items
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.catalog.transaction import Snapshot
from clonefs.sql import access, names, queries
from clonefs.sql.context import INSTANT, Action, Context, table_of
from clonefs.sql.cursor import Cursor
from clonefs.sql.names import Part, Typed
from clonefs.tables import namespace
from clonefs.tables.names import Name
from clonefs.tables.reports import Description
from clonefs.tables.rows import constraints

_TEXT, _COUNT, _TRUTH = pa.string(), pa.int64(), pa.bool_()
_SIZES = {"files": _COUNT, "bytes": _COUNT, "rows": _COUNT}


def describe(cursor: Cursor) -> Action:
    if cursor.sees(*queries.OPENERS):
        return queries.select(cursor, "DESCRIBE ")

    def keyword(*phrases: str) -> str | None:
        return cursor.accept(*phrases) if cursor.peek(1).is_name else None

    depth = names.DEPTHS[keyword(*names.DEPTHS) or "TABLE"]
    kind = keyword("DETAIL", "EXTENDED", "HISTORY")
    typed = names.versioned(cursor)
    if kind == "HISTORY":
        return _history(typed, depth, cursor.integer("a number") if cursor.accept("LIMIT") else None)
    return _described(typed, depth, _detail if kind or depth < TABLE_DEPTH else _columns)


def show(cursor: Cursor) -> Action:
    cursor.refuse({"VIEWS": "There are none.", "CREATE": "Use DESCRIBE and DESCRIBE DETAIL."})
    what = cursor.expect("TABLES", "SCHEMAS", "DATABASES", "CATALOGS", "COLUMNS", "TBLPROPERTIES", "GRANTS")
    if what == "GRANTS":
        return access.show(cursor)
    if what in ("COLUMNS", "TBLPROPERTIES"):
        cursor.accept("IN TABLE", "IN", "FROM")
        return _described(
            names.versioned(cursor), TABLE_DEPTH, _columns if what == "COLUMNS" else _properties
        )
    dropped = what == "TABLES" and bool(cursor.accept("DROPPED"))
    pattern, typed, depth = _pattern(cursor), None, None
    if what in ("TABLES", "SCHEMAS") and cursor.accept("IN", "FROM"):
        depth = names.DEPTHS.get(cursor.accept("SCHEMA", "DATABASE", "CATALOG") or "")
        typed = names.present(cursor, "a database's or schema's name")
    pattern = _pattern(cursor) if pattern is None else pattern

    def run(context: Context) -> pa.Table:
        if what == "TABLES":
            found = _tables(context, _scope(context, typed, depth), dropped)
        elif what == "SCHEMAS":
            found = _containers(context, _scope(context, typed, 1)[:1], 2)
        else:
            found = _containers(context, (), 1)
        if pattern is None:
            return found
        own_name = found["table" if what == "TABLES" else "schema" if what == "SCHEMAS" else "database"]
        return found.filter(pc.match_like(own_name, pattern.replace("*", "%"), ignore_case=True))

    return run


def _pattern(cursor: Cursor) -> str | None:
    if not cursor.accept("LIKE"):
        return None
    if len(cursor.peek().text) > 1000:
        raise cursor.expected("a pattern of at most 1,000 characters")
    return cursor.text("a pattern")


def _scope(context: Context, typed: Typed | None, depth: int | None) -> Parts:
    """What was named, else what was chosen, else the whole volume."""
    if typed:
        return names.parts_of(context, typed, depth) if depth else names.container(context, typed, prefer=2)
    chosen = tuple(Part(name, False) for name in (context.database, context.schema) if name)
    return names.parts_of(context, Typed(chosen), len(chosen)) if chosen else ()


def _tables(context: Context, scope: Parts, dropped: bool) -> pa.Table:
    columns = dict.fromkeys(("name", "database", "schema", "table", "kind", "base"), _TEXT) | _SIZES
    rows = (
        (t.name, *t.name.split(".", 2), t.kind, t.base and t.base.name, t.files, t.bytes, t.rows, t.dropped)
        for t in context.volume.ls(Name(scope), dropped=dropped)
    )
    found = table_of(columns | {"dropped": INSTANT}, rows)
    return found if dropped else found.drop_columns("dropped")


def _containers(context: Context, scope: Parts, depth: int) -> pa.Table:
    def look(snap: Snapshot) -> list[tuple[str | None, ...]]:
        level = [(scope, namespace.find(snap, scope))]
        for _ in range(depth - len(scope)):
            level = [
                ((*parts, child.name), child)
                for parts, item in level
                for child in items.children(snap, item.id)
            ]
        return [(".".join(parts), *parts, item.metadata.comment) for parts, item in level]

    columns = ("name", *("database", "schema")[:depth], "comment")
    return table_of(dict.fromkeys(columns, _TEXT), context.volume.engine.read(look))


def _described(typed: Typed, depth: int, shown: Callable[[Description], pa.Table]) -> Action:
    return lambda context: shown(context.volume.describe(names.name_of(context, typed, depth)))


def _columns(found: Description) -> pa.Table:
    return table_of(
        {"name": _TEXT, "type": _TEXT, "nullable": _TRUTH, "comment": _TEXT, "partition": _TRUTH},
        ((c.name, c.type, c.nullable, c.comment, c.name in found.partition_columns) for c in found.columns),
    )


def _properties(found: Description) -> pa.Table:
    return table_of({"key": _TEXT, "value": _TEXT}, sorted(found.properties.items()))


def _detail(found: Description) -> pa.Table:
    base, texts = found.base, pa.map_(_TEXT, _TEXT)
    fields = {
        "name": (_TEXT, found.name),
        "kind": (_TEXT, found.kind),
        "format": (_TEXT, found.format),
        "version": (_COUNT, found.version),
        "files": (_COUNT, found.files),
        "bytes": (_COUNT, found.bytes),
        "rows": (_COUNT, found.rows),
        "base": (_TEXT, base and base.name),
        "base_version": (_COUNT, base and base.version),
        "clone_time": (INSTANT, base and base.time),
        "partition_columns": (pa.list_(_TEXT), found.partition_columns),
        "constraints": (texts, {rule.name: constraints.definition(rule) for rule in found.constraints}),
        "properties": (texts, found.properties),
        "comment": (_TEXT, found.comment),
        "retention_seconds": (_COUNT, found.retention_seconds),
        "owner": (_TEXT, found.owner),
        "protected": (_TRUTH, found.protected),
        "created": (INSTANT, found.created),
        "expires": (INSTANT, found.expires),
    }
    return pa.table({name: pa.array([value], kind) for name, (kind, value) in fields.items()})


def _history(typed: Typed, depth: int, limit: int | None) -> Action:
    columns = {
        "version": _COUNT,
        "time": INSTANT,
        **dict.fromkeys(("kind", "operation", "message", "author"), _TEXT),
    }
    columns |= {"transaction": _COUNT, **_SIZES, "tags": pa.list_(_TEXT), "table": _TEXT}

    def run(context: Context) -> pa.Table:
        versions = context.volume.log(names.name_of(context, typed, depth), limit=limit)
        return table_of(columns, ([getattr(version, name) for name in columns] for version in versions))

    return run
