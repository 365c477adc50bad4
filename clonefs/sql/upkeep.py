"""USE, DROP, UNDROP, RESTORE and VACUUM."""

import pyarrow as pa

from clonefs.catalog.items import TABLE_DEPTH
from clonefs.errors import NotEmpty, NotFound, Refused, StoreError
from clonefs.sql import names, travel
from clonefs.sql.context import DEFAULT, Action, Context, report, status
from clonefs.sql.cursor import Cursor
from clonefs.sql.names import Typed
from clonefs.tables import namespace
from clonefs.tables.names import LEVELS, Name


def use(cursor: Cursor) -> Action:
    cursor.refuse(dict.fromkeys(("ROLE", "WAREHOUSE") if cursor.peek(1).text else (), "Leave it out."))
    depth = names.DEPTHS.get((cursor.peek(1).text and cursor.accept("DATABASE", "CATALOG", "SCHEMA")) or "")
    typed = names.present(cursor, "a database's or schema's name")

    def run(context: Context) -> pa.Table:
        parts = names.parts_of(context, typed, depth) if depth else names.container(context, typed, prefer=1)
        if set(parts) != {DEFAULT}:
            context.volume.engine.read(lambda snap: namespace.find(snap, parts))
        context.database, context.schema = parts[0], parts[1] if len(parts) > 1 else None
        return status(f"Using {'.'.join(parts)}.")

    return run


def drop(cursor: Cursor) -> Action:
    cursor.refuse(dict.fromkeys(("VIEW", "MATERIALIZED VIEW", "INDEX", "FUNCTION"), "There are none."))
    snapshot = bool(cursor.sees("SNAPSHOT TABLE") and cursor.next())
    depth = names.level(cursor)
    if_exists = bool(cursor.accept("IF EXISTS"))
    typed = names.present(cursor, f"a {LEVELS[depth]}'s name")
    recursive = cursor.accept("CASCADE", "RESTRICT") == "CASCADE"
    cursor.refuse({"PURGE": "Drop it, and then run `clonefs purge --history`."})

    def run(context: Context) -> pa.Table:
        name = Name(names.parts_of(context, typed, depth))
        try:
            if snapshot and context.volume.describe(name).kind != "snapshot":
                raise Refused(f"{name} is not a snapshot. If you mean to drop it, use DROP TABLE.")
            context.volume.drop(name, recursive=recursive)
        except NotEmpty as error:
            raise NotEmpty(f"{name} is not empty. Add CASCADE to drop all that it holds.") from error
        except NotFound:
            if not if_exists:
                raise
            return status(f"There is no {name}, so nothing changed.")
        return status(f"Dropped {name}.")

    return run


def undrop(cursor: Cursor) -> Action:
    depth = names.level(cursor)
    typed = names.present(cursor, f"a {LEVELS[depth]}'s name")
    new = names.present(cursor, "the new name") if cursor.accept("AS", "RENAME TO") else None

    def run(context: Context) -> pa.Table:
        parts = names.parts_of(context, typed, depth, dropped=True)
        back = context.volume.undrop(Name(parts), Name(names.beside(context, new, parts)) if new else None)
        return status(f"Brought back {back.name}.")

    return run


def restore(cursor: Cursor) -> Action:
    depth = names.DEPTHS[cursor.accept(*names.DEPTHS) or "TABLE"]
    typed = names.versioned(cursor, f"a {LEVELS[depth]}'s name")
    if not typed.travel:
        cursor.accept("TO")
        if (when := travel.parse(cursor)) is None:
            raise cursor.expected("VERSION AS OF or TIMESTAMP AS OF")
        typed = Typed(typed.parts, when)
    return lambda context: report(*context.volume.restore(names.name_of(context, typed, depth)).tables)


def vacuum(cursor: Cursor) -> Action:
    """The collector's work follows the garbage, so it is always done for the whole volume."""
    typed = None if cursor.done or cursor.sees("DRY RUN", "RETAIN") else names.present(cursor)
    cursor.refuse(
        {
            "RETAIN": "VACUUM keeps what each table's retention holds. Set that, or see `clonefs purge`.",
            **dict.fromkeys(("FULL", "LITE"), "Leave it out."),
        }
    )
    dry_run = bool(cursor.accept("DRY RUN"))

    def run(context: Context) -> pa.Table:
        if typed:
            parts = names.parts_of(context, typed, TABLE_DEPTH)
            context.volume.engine.read(lambda snap: namespace.find(snap, parts))
        collected = context.volume.gc(dry_run=dry_run)
        if collected.objects_failed:
            raise StoreError(f"the store kept some objects ({collected.errors[0]}). Run VACUUM again.")
        return report(collected).drop_columns("errors")

    return run
