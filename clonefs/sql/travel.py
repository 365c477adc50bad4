"""Each warehouse's way to name a past version."""

from collections.abc import Callable

from clonefs.sql import instants
from clonefs.sql.context import Context
from clonefs.sql.cursor import Cursor
from clonefs.tables import names
from clonefs.tables.names import Instant, Number, When

Travel = Callable[[Context], When]
#: Every clause starts with one of these.
OPENERS = frozenset({"@", "AT", "BEFORE", "FOR", "TIMESTAMP", "VERSION"})
_BY_VERSION = ("VERSION AS OF", "FOR VERSION AS OF", "FOR SYSTEM_VERSION AS OF")
_BY_TIME = ("TIMESTAMP AS OF", "FOR TIMESTAMP AS OF", "FOR SYSTEM_TIME AS OF", "FOR SYSTEM TIME AS OF")


def parse(cursor: Cursor) -> Travel | None:
    """The clause that comes next, if one does."""
    if cursor.sees("@") and cursor.is_joined() and cursor.peek(1).kind in ("word", "number"):
        cursor.next()
        suffix = cursor.next().text
        while cursor.is_joined() and (cursor.peek().kind in ("word", "number") or cursor.sees(*"-+.:")):
            suffix += cursor.next().text
        return suffixed(suffix)
    if cursor.accept(*_BY_VERSION):
        return _version(cursor)
    if cursor.accept(*_BY_TIME):
        return _instant(cursor)
    if cursor.sees("AT") and cursor.peek(1).kind == "string":
        cursor.next()
        return _instant(cursor)
    if cursor.sees("AT (", "BEFORE (") and (cursor.peek(3).key, cursor.peek(4).key) == ("=", ">"):
        return _snowflake(cursor)
    return None


def suffixed(suffix: str) -> Travel:
    return lambda context: names.parse_when(suffix, context.volume.engine.now())


def _version(cursor: Cursor) -> Travel:
    if cursor.peek().kind == "string":
        text = cursor.next().value
        return suffixed(f"v{text}" if text.isdecimal() else text)
    number = Number(cursor.integer("a version's number, or a tag in quotes"))
    return lambda context: number


def _instant(cursor: Cursor, shift: int = 0) -> Travel:
    instant = instants.parse(cursor)
    return lambda context: Instant(instant(context) + shift)


def _snowflake(cursor: Cursor) -> Travel:
    before = cursor.expect("AT (", "BEFORE (") == "BEFORE ("
    cursor.refuse(dict.fromkeys(("STATEMENT", "STREAM"), "Give a TIMESTAMP, an OFFSET or a VERSION."))
    kind = cursor.expect("TIMESTAMP") if before else cursor.expect("TIMESTAMP", "OFFSET", "VERSION")
    cursor.expect("= >")
    if kind == "OFFSET":
        travel = _offset(instants.parse_offset(cursor))
    else:
        travel = _version(cursor) if kind == "VERSION" else _instant(cursor, -1 if before else 0)
    cursor.expect(")")
    return travel


def _offset(instant: instants.Later) -> Travel:
    return lambda context: Instant(instant(context))
