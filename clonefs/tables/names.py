"""Names of databases, schemas, tables, files and versions, and their limits."""

import re
from typing import Literal

from msgspec import Struct

from clonefs.catalog.entry import Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.errors import InvalidInput, NameTooLong
from clonefs.tables import times

LEVELS = ("volume", "database", "schema", "table")
MAX_NAME_BYTES = 255
DELTA_SUFFIX = "@delta"
#: Directories within directories inside a table.
MAX_DEPTH = 128
_TAG = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
_NUMBER = re.compile(r"v([0-9]+)")


class Number(Struct, frozen=True):
    number: int


class Tag(Struct, frozen=True):
    tag: str


class Instant(Struct, frozen=True):
    time: int


#: Which state of a table is meant. `None` is the head.
When = Number | Tag | Instant | Literal["latest"] | None


class Name(Struct, frozen=True):
    """A database, schema or table (or, with no parts, the volume) at some point of its history."""

    parts: Parts
    when: When = None

    def __str__(self) -> str:
        match self.when:
            case Number(number):
                suffix = f"@v{number}"
            case Instant(time):
                suffix = f"@{times.to_datetime(time):%Y%m%dT%H%M%S.%f}Z"
            case Tag(tag):
                suffix = f"@{tag}"
            case other:
                suffix = f"@{other}" if other else ""
        return ".".join(self.parts) + suffix


def parse(text: str, now: int) -> Name:
    """`db`, `db.schema` or `db.schema.table`, with an optional `@…`. A table's name may hold dots."""
    dotted, at, suffix = text.partition("@")
    return Name(checked(tuple(dotted.split(".", 2))), parse_when(suffix, now) if at else None)


def of_path(parts: Parts, now: int) -> Name:
    """The name that a path down to a table spells. Its last part may end in `@…`."""
    if not parts:
        return Name(())
    last, at, suffix = parts[-1].partition("@")
    return Name(checked((*parts[:-1], last)), parse_when(suffix, now) if at else None)


def parse_when(suffix: str, now: int) -> When:
    if suffix == "latest":
        return "latest"
    if number := _NUMBER.fullmatch(suffix):
        if len(number[1]) > 15:
            raise InvalidInput(f"@{suffix[:40]} is too large for a version number.")
        return Number(int(number[1]))
    if suffix == "delta":
        raise InvalidInput("@delta is a path for Delta readers, not a version. Use @latest, @v3 or a tag.")
    if _TAG.fullmatch(suffix):
        return Tag(suffix)
    if not suffix[:1].isdigit():
        raise InvalidInput(f"{'@' + suffix[:40]!r} names no version. Use @v3, @latest, a tag or an instant.")
    return Instant(times.parse_instant(suffix, now))


def checked(parts: Parts) -> Parts:
    for depth, name in enumerate(parts, 1):
        check_item_name(name, depth)
    return parts


def check_item_name(name: str, depth: int) -> None:
    level = LEVELS[depth]
    if not name:
        raise InvalidInput(f"the {level}'s name is empty. A full name is database.schema.table.")
    check_file_name(name)
    if "@" in name:
        raise InvalidInput(f"{name!r} cannot name a {level}: @ is kept for versions.")
    if "." in name and depth < TABLE_DEPTH:
        raise InvalidInput(f"{name!r} cannot name a {level}: only a table's name may hold dots.")
    if re.search(r"[\x00-\x1f\x7f]", name):
        raise InvalidInput(f"{name!r} cannot name a {level}: it holds a control character.")


def utf8_size(text: str, what: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"the {what} {text[:40]!r} is not UTF-8.") from None


def check_file_name(name: str) -> None:
    if (size := utf8_size(name, "name")) > MAX_NAME_BYTES:
        raise NameTooLong(f"the name {name[:40]!r}… has {size} bytes; the limit is {MAX_NAME_BYTES}.")
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise InvalidInput(f"{name!r} cannot be a name: it is empty, `.` or `..`, or holds a slash or a NUL.")


def check_depth(parts: int) -> None:
    if parts > MAX_DEPTH:
        raise NameTooLong(f"a path has {parts} parts inside its table; the limit is {MAX_DEPTH}.")


def check_path(path: Parts) -> None:
    check_depth(len(path))
    for name in path:
        check_file_name(name)


def check_tag(tag: str) -> None:
    if not _TAG.fullmatch(tag) or tag in ("latest", "delta") or _NUMBER.fullmatch(tag):
        raise InvalidInput(
            f"{tag[:40]!r} cannot be a tag. A tag starts with a letter, goes on with letters, digits, `_`,"
            " `.` or `-`, and is not `latest`, `delta` or like `v3`."
        )
    check_file_name(tag)
