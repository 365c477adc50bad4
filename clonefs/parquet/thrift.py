"""Walks a footer's Thrift compact encoding for its rows and the place of each column chunk.

pyarrow's `RowGroupMetaData.column` would give the same, but it ends the process when a chunk's
metadata is encrypted or inconsistent. Field numbers are those of `parquet.thrift`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

_TRUE, FALSE, _BYTE, _I16, I32, I64, _DOUBLE, BINARY, LIST, _SET, _MAP, STRUCT, _UUID = range(1, 14)
_WIDTHS = {_TRUE: 1, FALSE: 1, _BYTE: 1, _DOUBLE: 8, _UUID: 16}

# pyarrow recurses once for each level of a schema, on the C stack.
_DEEPEST_SCHEMA = 200


class Outline(Struct, frozen=True):
    """A footer's claims. Chunks are listed row group by row group; one that is hidden has length 0."""

    rows: int
    columns: list[bytes]
    starts: list[int]
    lengths: list[int]


def outline(footer: bytes) -> Outline:
    """Read a `FileMetaData` struct, or raise `ValueError`."""
    cursor = Cursor(footer)
    rows = 0
    columns: list[bytes] = []
    starts: list[int] = []
    lengths: list[int] = []
    with well_formed():
        for field in cursor.fields():
            if field == (2, LIST):
                columns = _leaf_paths(cursor)
            elif field == (4, LIST):
                rows += sum(_row_group(cursor, starts, lengths) for _ in cursor.structs())
    if rows >= 1 << 63:
        raise ValueError("the footer claims an impossible number of rows")
    return Outline(rows, columns, starts, lengths)


@contextmanager
def well_formed() -> Iterator[None]:
    """A `Cursor` checks nothing that indexing checks for it. This makes each such failure a `ValueError`."""
    try:
        yield
    except (IndexError, KeyError, RecursionError) as error:
        raise ValueError("the footer is not well-formed Thrift") from error


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def fields(self) -> Iterator[tuple[int, int]]:
        """The number and type of each field of a struct. A value that the caller leaves is skipped."""
        number = 0
        while header := self.data[self.at]:
            self.at += 1
            number = number + (header >> 4) if header >> 4 else self.integer()
            kind, before = header & 15, self.at
            yield number, kind
            if self.at == before and kind > FALSE:
                self.at = _skip(self.data, before, kind)
        self.at += 1

    def elements(self, wanted: int) -> range:
        """A number for each element of a list. The caller reads them all."""
        count, kind, self.at = _list_header(self.data, self.at)
        if count and kind != wanted:
            raise ValueError("the footer has a list of the wrong type")
        return range(count)

    def structs(self) -> range:
        return self.elements(STRUCT)

    def integer(self) -> int:
        zigzag, self.at = _varint(self.data, self.at)
        return (zigzag >> 1) ^ -(zigzag & 1)

    def binary(self) -> bytes:
        length, start = _varint(self.data, self.at)
        self.at = start + length
        return self.data[start : self.at]

    def raw(self, kind: int) -> bytes:
        """The next value, still encoded."""
        start, self.at = self.at, _skip(self.data, self.at, kind)
        return self.data[start : self.at]


def _leaf_paths(cursor: Cursor) -> list[bytes]:
    leaves = []
    names: list[bytes] = []
    children_left: list[int] = []
    for _ in cursor.structs():
        name, children, typed = b"", 0, False
        for field in cursor.fields():
            if field == (1, I32):
                typed = True
            elif field == (4, BINARY):
                name = cursor.binary()
            elif field == (5, I32):
                children = cursor.integer()
        while children_left and children_left[-1] == 0:
            children_left.pop()
            names.pop()
        if children_left:
            children_left[-1] -= 1
        if children:
            names.append(name)
            children_left.append(children)
        elif typed:
            # Writers disagree on the root's name. The cut bounds what a hostile footer can multiply.
            leaves.append(b"\0".join(part[:256] for part in (*names[1:][-8:], name)))
        if len(names) > _DEEPEST_SCHEMA:
            raise ValueError("the footer's schema is nested too deeply")
    return leaves


def _row_group(cursor: Cursor, starts: list[int], lengths: list[int]) -> int:
    rows = -1
    for field in cursor.fields():
        if field == (1, LIST):
            for _ in cursor.structs():
                start = length = 0
                for chunk_field in cursor.fields():
                    if chunk_field == (3, STRUCT):
                        start, length, cursor.at = _chunk_range(cursor.data, cursor.at)
                starts.append(start)
                lengths.append(length)
        elif field == (3, I64):
            rows = cursor.integer()
    if rows < 0:
        raise ValueError("a row group has no row count")
    return rows


def _chunk_range(data: bytes, at: int) -> tuple[int, int, int]:
    """Read a `ColumnMetaData`. It does without `Cursor` because a wide file has 100,000 of them."""
    number = length = first_page = dictionary = 0
    while header := data[at]:
        at += 1
        if header >> 4:
            number += header >> 4
        else:
            number, at = _varint(data, at)
            number >>= 1
        kind = header & 15
        if kind == I64 and number == 7:
            length, at = _varint(data, at)
        elif kind == I64 and number == 9:
            first_page, at = _varint(data, at)
        elif kind == I64 and number == 11:
            dictionary, at = _varint(data, at)
        elif _I16 <= kind <= I64:
            while data[at] > 127:
                at += 1
            at += 1
        elif kind > FALSE:
            at = _skip(data, at, kind)
    # Writers put 0 for a page that is not there.
    start = dictionary if dictionary and (dictionary < first_page or not first_page) else first_page
    return start >> 1, length >> 1, at + 1


def _skip(data: bytes, at: int, kind: int) -> int:
    if kind == STRUCT:
        while header := data[at]:
            at = at + 1 if header >> 4 else _varint(data, at + 1)[1]
            kind = header & 15
            if _I16 <= kind <= I64:
                while data[at] > 127:
                    at += 1
                at += 1
            elif kind == BINARY and data[at] < 128:
                at += 1 + data[at]
            elif kind > FALSE:
                at = _skip(data, at, kind)
        return at + 1
    if kind in (LIST, _SET):
        count, kind, at = _list_header(data, at)
        for _ in range(count):
            at = at + 1 if kind == I32 and data[at] < 128 else _skip(data, at, kind)
        return at
    if _I16 <= kind <= I64:
        return _varint(data, at)[1]
    if kind == BINARY:
        length, at = _varint(data, at)
        return at + length
    if kind == _MAP:
        count, at = _varint(data, at)
        if count:
            kinds, at = data[at], at + 1
            for _ in range(count):
                at = _skip(data, _skip(data, at, kinds >> 4), kinds & 15)
        return at
    if at >= len(data):
        raise IndexError(at)
    return at + _WIDTHS[kind]


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    header = data[at]
    if header >> 4 < 15:
        return header >> 4, header & 15, at + 1
    count, at = _varint(data, at + 1)
    return count, header & 15, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
        if shift > 63:
            raise ValueError("the footer has an overlong integer")
    return value | byte << shift, at + 1
