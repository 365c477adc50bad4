"""INSERT, UPDATE, DELETE and TRUNCATE. Each becomes a query for the rows concerned."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from clonefs.errors import InvalidInput, Refused
from clonefs.sql import names, queries
from clonefs.sql.context import Action, Context, report
from clonefs.sql.cursor import Cursor
from clonefs.sql.names import Typed
from clonefs.sql.queries import Bound, Piece, Query, Slot
from clonefs.sql.tokens import Token
from clonefs.tables.names import Name
from clonefs.tables.rows import row_changes
from clonefs.tables.rows.definitions import find_columns
from clonefs.tables.rows.duck import Duck, identifier
from clonefs.tables.rows.row_changes import Change
from clonefs.tables.rows.rows import FILE, ROW, Rows, open_together

_NO_APPEND = "A clone makes or replaces a whole table. Append with INSERT INTO … SELECT."
_TAILS = {
    "RETURNING": "Query the table afterwards, or see `clonefs diff --rows`.",
    "ON CONFLICT": "Keys are informational. Use UPDATE, then INSERT … WHERE NOT EXISTS.",
    "ON DUPLICATE": "Keys are informational. Use UPDATE, then INSERT … WHERE NOT EXISTS.",
}
_LIMITS = dict.fromkeys(("LIMIT", "ORDER BY"), "Choose the rows in WHERE, with a subquery if need be.")


def _attempts(attempt: Callable[[Context, Duck], Change]) -> Action:
    def run(context: Context) -> pa.Table:
        def once() -> Change:
            with Duck(context.volume.engine) as duck:
                return attempt(context, duck)

        return report(row_changes.retrying(once))

    return run


def insert(cursor: Cursor, with_: Sequence[Token] = ()) -> Action:
    cursor.refuse({f"OR {word}": _TAILS["ON CONFLICT"] for word in ("REPLACE", "IGNORE")})
    overwrite = bool(cursor.accept("OVERWRITE"))
    cursor.accept("INTO")
    cursor.accept("TABLE")
    typed = names.present(cursor)
    if cursor.sees("CLONE", "DEEP CLONE", "SHALLOW CLONE", "AS CLONE"):
        raise cursor.unsupported("an append by CLONE", _NO_APPEND)
    cursor.refuse(
        dict.fromkeys(("PARTITION", "REPLACE"), "Give partition values as columns, after a DELETE.")
    )
    listed: list[str] = []
    if cursor.sees("(") and cursor.peek(1).key not in queries.OPENERS:
        listed = cursor.listed(lambda: cursor.identifier("a column's name"))
    by_name = ["BY NAME"] if cursor.accept("BY NAME") else []
    source = queries.read(part := Cursor(cursor.script, cursor.expression("VALUES or a query", *_TAILS)))
    part.end()
    cursor.refuse(_TAILS)
    query = Query(cursor.script, [*with_, "INSERT INTO", Slot("into"), *by_name, *source])

    def attempt(context: Context, duck: Duck) -> Change:
        name = names.name_of(context, typed)
        bound = query.bind(context, duck, [name])
        row_changes.require_changeable(rows := bound.rows[name])
        named = find_columns(rows.name, rows.schema.names, listed)
        columns = f" ({', '.join(map(identifier, named))})" if listed else ""
        types = dict(rows.types)
        if rows.untyped:
            offered = _types_of(Query(cursor.script, [*with_, "FROM (", *source, ")"]), context, duck)
            targets = offered if by_name else named or rows.schema.names
            found = {target.lower(): kind for target, kind in zip(targets, offered.values(), strict=False)}
            types |= {column: found.get(column.lower(), "VARCHAR") for column in rows.untyped}
        staged = row_changes.new_staging(duck, types)
        try:
            bound.run(slots={"into": staged + columns})
        except InvalidInput as error:
            raise InvalidInput(str(error).replace(staged, rows.name)) from error
        return row_changes.insert(rows, staged, overwrite=overwrite, has_read_table=name in bound.reads)

    return _attempts(attempt)


def _types_of(query: Query, context: Context, duck: Duck) -> dict[str, str]:
    """Empty if it is no query by itself, as with `VALUES (DEFAULT)`. The INSERT reports any real fault."""
    try:
        query.bind(context, duck).run(f"CREATE VIEW {(view := duck.new_name())} AS ")
    except InvalidInput:
        return {}
    return duck.types(f"FROM {view}")


def update(cursor: Cursor, with_: Sequence[Token] = ()) -> Action:
    typed, alias, target = _target(cursor, "SET")
    cursor.expect("SET")
    assigned: list[str] = []
    values: list[list[Piece]] = []
    for _ in cursor.each():
        assigned.append(_assigned_column(cursor, alias or typed.parts[-1].text))
        cursor.expect("=")
        values.append(_value(cursor))
    sources, where = _sources(cursor, "FROM"), _where(cursor)

    def selecting(uncast: Sequence[int] = ()) -> Query:
        pieces: list[Piece] = [*with_, f"SELECT {FILE}, {ROW}"]
        for number, value in enumerate(values):
            cast: list[Piece] = [", CAST((", *value, ") AS", Slot(f"type{number}")]
            pieces += [*([", (", *value] if number in uncast else cast), ") AS", Slot(f"name{number}")]
        return Query(cursor.script, [*pieces, "FROM", *target, *sources, *where], target[0])

    query = selecting()

    def attempt(context: Context, duck: Duck) -> Change:
        rows = _changeable(bound := query.bind(context, duck), typed)
        columns = find_columns(rows.name, rows.schema.names, assigned)
        if uncast := [number for number, name in enumerate(columns) if name in rows.untyped]:
            rows = _changeable(bound := selecting(uncast).bind(context, duck), typed)
        slots = {f"type{number}": rows.types[name] for number, name in enumerate(columns)}
        slots |= {f"name{number}": identifier(name) for number, name in enumerate(columns)}
        bound.run(f"CREATE VIEW {(matches := duck.new_name())} AS ", slots)
        return row_changes.update(rows, matches, columns, joined=bool(sources))

    return _attempts(attempt)


def delete(cursor: Cursor, with_: Sequence[Token] = ()) -> Action:
    cursor.accept("FROM")
    typed, _, target = _target(cursor, "USING", "WHERE")
    sources, where = _sources(cursor, "USING"), _where(cursor)
    if not sources and not where:
        return _emptying(typed)
    query = Query(cursor.script, [*with_, f"SELECT {FILE}, {ROW} FROM", *target, *sources, *where], target[0])

    def attempt(context: Context, duck: Duck) -> Change:
        rows = _changeable(bound := query.bind(context, duck), typed)
        bound.run(f"CREATE VIEW {(matches := duck.new_name())} AS ")
        return row_changes.delete(rows, matches, joined=bool(sources))

    return _attempts(attempt)


def truncate(cursor: Cursor) -> Action:
    cursor.accept("TABLE")
    typed = names.present(cursor)
    cursor.refuse({"PARTITION": "Use DELETE, with the partition in WHERE."})
    return _emptying(typed)


def _emptying(typed: Typed) -> Action:
    def attempt(context: Context, duck: Duck) -> Change:
        [opened] = open_together(duck, [Name(names.parts_of(context, typed))])
        row_changes.require_changeable(rows := Rows(duck, opened))
        return row_changes.delete(rows, None)

    return _attempts(attempt)


def _target(cursor: Cursor, *then: str) -> tuple[Typed, str | None, list[Token]]:
    """A table, its alias, and the tokens of both."""
    start, alias = cursor.index, None
    typed = names.present(cursor)
    if cursor.accept("AS") or (cursor.peek().is_name and not cursor.sees(*then, *_TAILS, *_LIMITS)):
        alias = cursor.identifier("an alias")
    return typed, alias, list(cursor.tokens[start : cursor.index])


def _assigned_column(cursor: Cursor, table: str) -> str:
    first, name = cursor.peek(), cursor.identifier("a column's name")
    if cursor.accept("."):
        if name.lower() != table.lower():
            raise cursor.unsupported("setting one field", "Set the whole column, with struct_update.", first)
        name = cursor.identifier("a column's name")
    return name


def _value(cursor: Cursor) -> list[Piece]:
    ends = (",", "FROM", "WHERE", *_TAILS, *_LIMITS)
    tokens = cursor.expression("a value", *ends)
    while tokens[-1].key == "DISTINCT" and cursor.sees("FROM"):
        tokens += [cursor.next(), *cursor.expression("a value", *ends)]
    return ["NULL"] if [token.key for token in tokens] == ["DEFAULT"] else list(tokens)


def _sources(cursor: Cursor, keyword: str) -> list[Piece]:
    if not cursor.accept(keyword):
        return []
    return [",", *cursor.expression("a table", "WHERE", *_TAILS, *_LIMITS, "GROUP BY", "UNION", "EXCEPT")]


def _where(cursor: Cursor) -> list[Piece]:
    condition = cursor.expression("a condition", *_TAILS, *_LIMITS) if cursor.accept("WHERE") else None
    cursor.refuse(_TAILS | _LIMITS)
    return ["WHERE (", *condition, ")"] if condition else []


def _changeable(bound: Bound, typed: Typed) -> Rows:
    if bound.target is None:
        raise Refused(f"{typed} is a view or a name from WITH, which cannot change. Name a table.")
    row_changes.require_changeable(bound.target)
    return bound.target
