"""Names as SQL writes them: short, in any letter case, in three kinds of quotes."""

from functools import partial

from msgspec import Struct

from clonefs.catalog import items
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import ROOT, TABLE_DEPTH
from clonefs.catalog.transaction import Snapshot
from clonefs.errors import InvalidInput, ReadOnly, Refused
from clonefs.sql import travel
from clonefs.sql.context import DEFAULT, Context
from clonefs.sql.cursor import Cursor
from clonefs.sql.travel import Travel
from clonefs.tables import names, namespace
from clonefs.tables.names import LEVELS, Name

DEPTHS = {"DATABASE": 1, "CATALOG": 1, "SCHEMA": 2, "TABLE": 3}
INFORMATION_SCHEMA = "information_schema"


class Part(Struct, frozen=True):
    text: str
    quoted: bool


class Typed(Struct, frozen=True):
    """A name as it was typed, with the version that follows it."""

    parts: tuple[Part, ...]
    travel: Travel | None = None

    def __str__(self) -> str:
        return ".".join(part.text for part in self.parts)

    @property
    def is_view(self) -> bool:
        return len(self.parts) > 1 and self.parts[-2].text.lower() == INFORMATION_SCHEMA


def dotted(cursor: Cursor, what: str = "a name") -> Typed:
    """BigQuery puts a whole name into one pair of backticks."""
    first = cursor.peek()
    text, at, suffix = cursor.identifier(what).partition("@")
    parts = [
        Part(one, first.kind == "quoted") for one in (text.split(".") if first.text[0] == "`" else [text])
    ]
    while not at and cursor.sees(".") and (cursor.peek(1).is_name or cursor.peek(1).kind == "number"):
        cursor.next()
        token = cursor.next()
        text, at, suffix = token.value.partition("@")
        parts.append(Part(text, token.kind == "quoted"))
    return Typed(tuple(parts), travel.suffixed(suffix) if at else None)


def versioned(cursor: Cursor, what: str = "a table's name") -> Typed:
    typed = dotted(cursor, what)
    return typed if typed.travel else Typed(typed.parts, travel.parse(cursor))


def present(cursor: Cursor, what: str = "a table's name") -> Typed:
    """For a statement that acts on a table as it is now."""
    first = cursor.peek()
    if (typed := versioned(cursor, what)).travel:
        raise ReadOnly(f"{cursor.where(first)}: a version of {typed} cannot change. Name it without one.")
    return typed


def level(cursor: Cursor) -> int:
    return DEPTHS[cursor.expect(*DEPTHS)]


def parts_of(context: Context, typed: Typed, depth: int = TABLE_DEPTH, *, dropped: bool = False) -> Parts:
    """The item that is meant or, where there is none, the name that a new one would get."""
    if typed.is_view:
        raise Refused(f"{typed} is a view, which can only be queried. Copy it with CREATE TABLE … AS SELECT.")
    parts = list(typed.parts)
    if len(parts) > depth == TABLE_DEPTH:
        parts[2:] = [Part(".".join(part.text for part in parts[2:]), any(part.quoted for part in parts[2:]))]
    if len(parts) > depth:
        form = ".".join(LEVELS[1 : depth + 1])
        raise InvalidInput(f"{str(typed)[:200]!r} is not a {LEVELS[depth]}'s name, which is {form}.")
    above = [Part(context.database or DEFAULT, False), Part(context.schema or DEFAULT, False)]
    parts[:0] = above[: depth - len(parts)]
    names.checked(tuple(part.text for part in parts))
    return context.volume.engine.read(partial(_matched, parts, dropped))


def name_of(context: Context, typed: Typed, depth: int = TABLE_DEPTH) -> Name:
    return Name(parts_of(context, typed, depth), typed.travel(context) if typed.travel else None)


def beside(context: Context, typed: Typed, other: Parts) -> Parts:
    """A second name in a statement. One word lies next to the first name."""
    above = tuple(Part(name, True) for name in other[:-1]) if len(typed.parts) == 1 else ()
    return parts_of(context, Typed(above + typed.parts), len(other))


def exists(context: Context, parts: Parts) -> bool:
    return context.volume.engine.read(lambda snap: namespace.search(snap, parts)) is not None


def container(context: Context, typed: Typed, *, prefer: int) -> Parts:
    """Where one word may be a database or a schema: the preferred, unless only the other exists."""
    if len(typed.parts) > 1:
        return parts_of(context, typed, 2)
    first, second = (parts_of(context, typed, depth) for depth in (prefer, 3 - prefer))
    return second if not exists(context, first) and exists(context, second) else first


def _matched(parts: list[Part], dropped: bool, snap: Snapshot) -> Parts:
    found: list[str] = []
    parents = [ROOT]
    for part in parts:
        exact = [item for parent in parents for item in items.named(snap, parent, part.text)]
        matches = [item for item in exact if dropped or item.dropped is None]
        if not matches and not part.quoted:
            listing = items.children_ever if dropped else items.children
            children = (item for parent in parents for item in listing(snap, parent))
            matches = [item for item in children if item.name.casefold() == part.text.casefold()]
        if len(spellings := sorted({item.name for item in matches})) > 1:
            choices = " or ".join(".".join((*found, name)) for name in spellings)
            raise InvalidInput(
                f"{part.text} could mean {choices}. Write it as one of them, in double quotes."
            )
        found.append(spellings[0] if spellings else part.text)
        parents = [item.id for item in matches]
    return tuple(found)
