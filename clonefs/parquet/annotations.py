"""Carrying the types that Arrow lacks from an old footer into a rewritten file's.

Arrow reads and writes their values unchanged, as bytes, structs or integers, and leaves out only what the
schema said of them. Numbers are those of `parquet.thrift`.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from clonefs.parquet.footer import MAGIC, TRAILER_SIZE, ReadRange, cut_footer, read_tail
from clonefs.parquet.thrift import BINARY, I32, LIST, STRUCT, Cursor

_NAME, _CHILDREN, _CONVERTED, _LOGICAL = (4, BINARY), (5, I32), (6, I32), (10, STRUCT)
_IN_ARROW = frozenset({1, 2, 3, 5, 6, 7, 10, 11, 12, 14, 15})
_LOGICAL_TYPES = {4: "ENUM", 8: "TIMESTAMP", 13: "BSON", 16: "VARIANT", 17: "GEOMETRY", 18: "GEOGRAPHY"}
_CONVERTED_TYPES = {4: "ENUM", 9: "TIMESTAMP", 10: "TIMESTAMP", 20: "BSON", 21: "INTERVAL"}
#: A `SchemaElement`: the encoded value of each field, by its number and Thrift type.
_Element = dict[tuple[int, int], bytes]


class Place(Struct, frozen=True):
    """Where an element lies, in terms that stay when Arrow renames the levels of a list or adds one."""

    column: str
    #: The element itself or the first leaf below it, counted from the column's first.
    leaf: int
    levels_above: int


class Annotation(Struct, frozen=True):
    place: Place
    type: str
    fields: tuple[tuple[tuple[int, int], bytes], ...]


def find(size: int, read: ReadRange) -> list[Annotation]:
    """Timestamps are among them: Arrow cannot write one beside an INT96."""
    elements, _ = _schema(_footer(size, read))
    return [
        Annotation(
            place, kind, tuple((key, element[key]) for key in (_CONVERTED, _LOGICAL) if key in element)
        )
        for place, element in _placed(elements)
        if (kind := _type_of(element))
    ]


def restore(path: Path, annotations: Iterable[Annotation]) -> None:
    """In a file that Arrow has written. Nothing in a file points into its footer, so that may grow."""
    wanted = {annotation.place: annotation for annotation in annotations}
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        old = _footer(size, lambda start, end: os.pread(file.fileno(), end - start, start))
        elements, span = _schema(old)
        for place, element in _placed(elements):
            if annotation := wanted.get(place):
                element.pop(_CONVERTED, None)
                element.pop(_LOGICAL, None)
                element.update(annotation.fields)
        new = old[: span.start] + b"".join(map(_encoded, elements)) + old[span.stop :]
        file.seek(size - TRAILER_SIZE - len(old))
        file.write(new + len(new).to_bytes(4, "little") + MAGIC)
        file.truncate()


def _footer(size: int, read: ReadRange) -> bytes:
    return cut_footer(size, read_tail(size, read))[:-TRAILER_SIZE]


def _schema(footer: bytes) -> tuple[list[_Element], range]:
    """The elements, and the bytes that they take."""
    cursor = Cursor(footer)
    next(field for field in cursor.fields() if field == (2, LIST))
    numbers, start = cursor.structs(), cursor.at
    elements = [
        {field: cursor.raw(field[1]) for field in cursor.fields() if field[1] in (I32, BINARY, STRUCT)}
        for _ in numbers
    ]
    return elements, range(start, cursor.at)


def _placed(elements: list[_Element]) -> Iterator[tuple[Place, _Element]]:
    """They are listed depth first, from the root."""
    column, leaf, left = "", 0, 0
    descent: list[_Element] = []
    for element in elements[1:]:
        if not left:
            column, leaf, left = Cursor(element[_NAME]).binary().decode(), 0, 1
        children = Cursor(element.get(_CHILDREN, b"\0")).integer()
        left += children - 1
        descent.append(element)
        if not children:
            yield from ((Place(column, leaf, levels), one) for levels, one in enumerate(reversed(descent)))
            leaf, descent = leaf + 1, []


def _type_of(element: _Element) -> str | None:
    member, _ = next(Cursor(element.get(_LOGICAL, b"\0")).fields(), (None, None))
    if member is not None and member not in _IN_ARROW:
        return _LOGICAL_TYPES.get(member, f"number {member}")
    return _CONVERTED_TYPES.get(Cursor(element.get(_CONVERTED, b"\0")).integer())


def _encoded(element: _Element) -> bytes:
    encoded, last = b"", 0
    for (number, kind), value in sorted(element.items()):
        encoded += bytes([(number - last) << 4 | kind]) + value
        last = number
    return encoded + b"\0"
