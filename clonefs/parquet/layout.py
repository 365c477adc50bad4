"""Where a file's column chunks and footer lie, and the stored form of that.

The stored form is one byte, `1`, then a zlib stream of one MessagePack array: the footer's offset,
an id for each leaf column, and for each chunk, row group by row group, its distance from the end of
the chunk before and its length. It only guides prefetching, so a form that is unknown reads as none.
"""

import zlib
from itertools import accumulate
from operator import add, sub

import msgspec
from xxhash import xxh32_intdigest

from clonefs.parquet.thrift import Outline

_FORM = b"\x01"


class Layout(msgspec.Struct, frozen=True):
    """Chunk `i` is of column `columns[i % len(columns)]`. An id is a hash of the column's path."""

    footer_start: int
    columns: list[int]
    starts: list[int]
    ends: list[int]


def dump_layout(outline: Outline, footer_start: int) -> bytes:
    """The stored form. Chunks are left out unless they form a grid that lies inside the file."""
    columns = [xxh32_intdigest(path) for path in outline.columns]
    starts, lengths = outline.starts, outline.lengths
    ends = list(map(add, starts, lengths))
    if not columns or not ends or len(ends) % len(columns) or max(ends) > footer_start:
        columns, starts, lengths = [], [], []
    gaps = list(map(sub, starts, [0, *ends]))
    return _FORM + zlib.compress(msgspec.msgpack.encode((footer_start, columns, gaps, lengths)))


def load_layout(blob: bytes) -> Layout | None:
    """The inverse of `dump_layout`."""
    if not blob.startswith(_FORM):
        return None
    try:
        footer_start, columns, gaps, lengths = msgspec.msgpack.decode(
            zlib.decompress(blob[1:]), type=tuple[int, list[int], list[int], list[int]]
        )
    except (zlib.error, msgspec.DecodeError):
        return None
    ends = list(accumulate(map(add, gaps, lengths)))
    return Layout(footer_start, columns, list(map(sub, ends, lengths)), ends)
