"""Each warehouse's way to name a past version."""

import re
from collections.abc import Callable

from clonefs.sql import instants
from clonefs.sql.context import Context
from clonefs.sql.cursor import Cursor
from clonefs.tables import names
from clonefs.tables.names import Instant, Number, When

Travel = Callable[[Context], When]
#: Every clause starts with one of these.
OPENERS = frozenset({"@", "AT", "BEFORE", "FOR", "SYSTEM_TIME", "SYSTEM_VERSION", "TIMESTAMP", "VERSION"})
_BY_VERSION = [f"{for_} {word} AS OF" for for_ in ("", "FOR") for word in ("VERSION", "SYSTEM_VERSION")]
_BY_TIME = [f"{for_} {word} AS OF" for for_ in ("", "FOR") for word in ("TIMESTAMP", "SYSTEM_TIME")]
_BY_TIME += ["FOR SYSTEM TIME AS OF"]
_DELTA_INSTANT = re.compile(r"^([0-9]{4})([0-9]{2})([0-9]{2})([0-9]{2})([0-9]{2})([0-9]{2})([0-9]{3})$")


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
        return _instant(instants.parse(cursor))
    if cursor.sees("AT") and cursor.peek(1).kind == "string":
        cursor.next()
        return _instant(instants.parse(cursor))
    if cursor.sees("AT (", "BEFORE (") and (cursor.peek(3).key, cursor.peek(4).key) == ("=", ">"):
        return _snowflake(cursor)
    return None


def suffixed(suffix: str) -> Travel:
    when = _DELTA_INSTANT.sub(r"\1-\2-\3T\4:\5:\6.\7Z", suffix)
    return lambda context: names.parse_when(when, context.volume.engine.now())


def _version(cursor: Cursor) -> Travel:
    if cursor.peek().kind == "string":
        text = cursor.next().value
        return suffixed(f"v{text}" if text.isdecimal() else text)
    number = Number(cursor.integer("a version's number, or a tag in quotes"))
    return lambda context: number


def _instant(instant: instants.Later, shift: int = 0) -> Travel:
    return lambda context: Instant(instant(context) + shift)


def _snowflake(cursor: Cursor) -> Travel:
    before = cursor.expect("AT (", "BEFORE (") == "BEFORE ("
    cursor.refuse(dict.fromkeys(("STATEMENT", "STREAM"), "Give a TIMESTAMP, an OFFSET or a VERSION."))
    kind = cursor.expect("TIMESTAMP", "OFFSET", *([] if before else ["VERSION"]))
    cursor.expect("= >")
    if kind == "VERSION":
        travel = _version(cursor)
    else:
        instant = instants.parse_offset(cursor) if kind == "OFFSET" else instants.parse(cursor)
        travel = _instant(instant, -1 if before else 0)
    cursor.expect(")")
    return travel
