"""ALTER and COMMENT ON."""

from collections.abc import Callable

import pyarrow as pa

from clonefs.catalog.entry import Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.catalog.metadata import Constraint
from clonefs.errors import InvalidInput, NotFound
from clonefs.sql import elements, names
from clonefs.sql.context import Action, Context, status
from clonefs.sql.cursor import Cursor
from clonefs.sql.names import Typed
from clonefs.sql.options import Options
from clonefs.tables import settings
from clonefs.tables.names import LEVELS, Name
from clonefs.tables.rows import definitions, row_changes
from clonefs.tables.rows.definitions import Definition
from clonefs.tables.rows.duck import Duck

#: Does it, and says what it did.
_Alteration = Callable[[Context, Parts], str]
_Edit = Callable[[Definition], object]
_REWRITE = "Use CREATE OR REPLACE TABLE … AS SELECT."
_NOT_ALTERED = {
    **dict.fromkeys(
        ("DROP COLUMN", "DROP COLUMNS", "RENAME COLUMN", "REPLACE COLUMNS", "CLUSTER BY"), _REWRITE
    ),
    **dict.fromkeys(("ADD PARTITION", "DROP PARTITION"), "Partitions come and go with INSERT and DELETE."),
}
_NOT_ON_A_COLUMN = {
    **dict.fromkeys(("TYPE", "SET DATA TYPE", "FIRST", "AFTER"), _REWRITE),
    **dict.fromkeys(("SET DEFAULT", "DROP DEFAULT"), "Give values in INSERT."),
}


def alter(cursor: Cursor) -> Action:
    cursor.refuse(dict.fromkeys(("VIEW", "SESSION"), "Only tables, schemas and databases can be altered."))
    cursor.accept("SNAPSHOT")
    depth = names.level(cursor)
    if_exists = bool(cursor.accept("IF EXISTS"))
    typed = names.present(cursor, f"a {LEVELS[depth]}'s name")
    if cursor.accept("RENAME TO"):
        alteration = _renaming(names.present(cursor, "the new name"))
    elif cursor.accept("SWAP WITH"):
        alteration = _swapping(names.present(cursor, "the other name"))
    elif cursor.accept("OWNER TO", "SET OWNER TO"):
        owner = cursor.identifier("a user") if cursor.peek().is_name else str(cursor.integer("a user"))
        alteration = _setting(lambda context: {"owner": owner})
    elif cursor.sees("SET", "UNSET"):
        alteration = _setting(_options(cursor).values)
    elif depth == TABLE_DEPTH:
        alteration = _defining([edit for _ in cursor.each() for edit in _edits(cursor)])
    else:
        raise cursor.expected("RENAME TO, SWAP WITH, OWNER TO, SET or UNSET")
    return _action(typed, depth, alteration, if_exists)


def comment(cursor: Cursor) -> Action:
    if_exists = bool(cursor.accept("IF EXISTS"))
    cursor.expect("ON")
    kind, first = cursor.expect("COLUMN", *names.DEPTHS), cursor.peek()
    typed = names.present(cursor, "a name")
    cursor.expect("IS")
    text = None if cursor.accept("NULL") else cursor.text("a comment")
    if kind != "COLUMN":
        return _action(typed, names.DEPTHS[kind], _setting(lambda context: {"comment": text}), if_exists)
    if len(typed.parts) < 2:
        raise InvalidInput(f"{cursor.where(first)}: name the column with its table, as in silver.orders.id.")
    edit = _defining([lambda table: table.comment_on(typed.parts[-1].text, text)])
    return _action(Typed(typed.parts[:-1]), TABLE_DEPTH, edit, if_exists)


def _action(typed: Typed, depth: int, alteration: _Alteration, if_exists: bool) -> Action:
    def run(context: Context) -> pa.Table:
        parts = names.parts_of(context, typed, depth)
        if if_exists and not names.exists(context, parts):
            return status(f"There is no {'.'.join(parts)}, so nothing changed.")
        return status(alteration(context, parts))

    return run


def _renaming(typed: Typed) -> _Alteration:
    def rename(context: Context, parts: Parts) -> str:
        new = names.beside(context, typed, parts)
        if new == parts:
            # Only the letter case changes.
            new = (*parts[:-1], typed.parts[-1].text)
        context.volume.rename(Name(parts), Name(new))
        return f"Renamed {'.'.join(parts)} to {'.'.join(new)}."

    return rename


def _swapping(typed: Typed) -> _Alteration:
    def swap(context: Context, parts: Parts) -> str:
        context.volume.swap(Name(parts), other := Name(names.beside(context, typed, parts)))
        return f"Swapped {'.'.join(parts)} and {other}."

    return swap


def _options(cursor: Cursor) -> Options:
    options = Options()
    if cursor.expect("SET", "UNSET") == "UNSET":
        options.unset(cursor)
    elif not options.accept(cursor):
        raise cursor.expected("TBLPROPERTIES, OPTIONS, COMMENT or DATA_RETENTION_TIME_IN_DAYS")
    while options.accept(cursor):
        pass
    return options


def _setting(values: Callable[[Context], dict[str, settings.Value]]) -> _Alteration:
    def apply(context: Context, parts: Parts) -> str:
        context.volume.set(Name(parts), values(context))
        return f"Altered {'.'.join(parts)}."

    return apply


def _defining(edits: list[_Edit]) -> _Alteration:
    def change(table: Definition) -> None:
        for edit in edits:
            edit(table)

    def apply(context: Context, parts: Parts) -> str:
        with Duck(context.volume.engine) as duck:
            row_changes.retrying(lambda: definitions.alter(duck, parts, change))
        return f"Altered {'.'.join(parts)}."

    return apply


def _edits(cursor: Cursor) -> list[_Edit]:
    cursor.refuse(_NOT_ALTERED)
    verb = cursor.accept("ADD", "DROP", "ALTER", "CHANGE", "MODIFY")
    if verb == "DROP":
        return [_dropping(cursor)]
    if verb in ("ALTER", "CHANGE", "MODIFY"):
        return [_column_edit(cursor)]
    # After a comma, ADD may be left out.
    if not verb and cursor.tokens[cursor.index - 1].key != ",":
        raise cursor.expected("ADD, DROP, ALTER COLUMN, RENAME TO, SWAP WITH, OWNER TO, SET or UNSET")
    if cursor.sees(*elements.CONSTRAINT_OPENERS):
        rule = elements.constraint(cursor)
        return [lambda table: table.add_constraint(rule)]
    cursor.accept("COLUMN", "COLUMNS")
    if_missing = bool(cursor.accept("IF NOT EXISTS"))
    columns = (
        cursor.listed(lambda: elements.column(cursor)) if cursor.sees("(") else [elements.column(cursor)]
    )

    def add(table: Definition) -> None:
        elements.define(
            table, [one for one in columns if not (if_missing and table.has_column(one.name))], []
        )

    return [add]


def _dropping(cursor: Cursor) -> _Edit:
    is_key = cursor.expect("CONSTRAINT", "PRIMARY KEY") == "PRIMARY KEY"
    if_exists = bool(cursor.accept("IF EXISTS"))
    name = "" if is_key else cursor.identifier("a constraint's name")

    def drop(table: Definition) -> None:
        dropped = table.drop_constraints(
            lambda rule: rule.kind == "primary_key" if is_key else rule.name.lower() == name.lower()
        )
        if not dropped and not if_exists:
            what = "primary key" if is_key else f"constraint {name[:100]}"
            raise NotFound(f"{table.name} has no {what}. See `clonefs describe {table.name}`.")

    return drop


def _column_edit(cursor: Cursor) -> _Edit:
    cursor.accept("COLUMN")
    name = cursor.identifier("a column's name")
    cursor.refuse(_NOT_ON_A_COLUMN)
    match cursor.expect("SET NOT NULL", "DROP NOT NULL", "COMMENT", "SET OPTIONS"):
        case "SET NOT NULL":
            return lambda table: table.add_constraint(Constraint("", "not_null", (name,)))
        case "DROP NOT NULL":
            return lambda table: table.allow_nulls(name)
        case clause:
            text = cursor.text("a comment") if clause == "COMMENT" else elements.description(cursor)
            return lambda table: table.comment_on(name, text)
