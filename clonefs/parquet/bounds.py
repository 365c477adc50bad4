"""The least and greatest values that a footer claims for its top-level columns, still encoded.

It walks the Thrift itself, for the reason that `thrift` gives. Field numbers are those of `parquet.thrift`.
"""

from collections import defaultdict

from msgspec import Struct

from clonefs.parquet.thrift import BINARY, FALSE, I32, I64, LIST, STRUCT, Cursor, well_formed

#: The bytes in a value of the physical types INT32 and INT64.
_INTEGER_WIDTHS = {1: 4, 2: 8}
_TYPE_DEFINED_ORDER = (1, STRUCT)


class ChunkBounds(Struct):
    """One column chunk's claims. What it does not say is `None`."""

    path: tuple[bytes, ...] = ()
    integer_width: int | None = None
    values: int | None = None
    nulls: int | None = None
    least: bytes | None = None
    greatest: bytes | None = None
    #: The bounds are said to be no values of the column, but to lie outside them.
    inexact: bool = False


def chunk_bounds(footer: bytes) -> dict[bytes, list[ChunkBounds]]:
    """By name, the columns that every row group describes in their type's order. Raises `ValueError`."""
    cursor = Cursor(footer)
    row_groups: list[list[ChunkBounds]] = []
    in_type_order: list[bool] = []
    with well_formed():
        for field in cursor.fields():
            if field == (4, LIST):
                row_groups = [_row_group(cursor) for _ in cursor.structs()]
            elif field == (7, LIST):
                in_type_order = [list(cursor.fields()) == [_TYPE_DEFINED_ORDER] for _ in cursor.structs()]
    found = defaultdict(list)
    for chunks in row_groups:
        # Where a footer names no order, its bounds have no meaning.
        for chunk, is_ordered in zip(chunks, in_type_order, strict=True):
            if is_ordered and len(chunk.path) == 1:
                found[chunk.path[0]].append(chunk)
    return {name: chunks for name, chunks in found.items() if len(chunks) == len(row_groups)}


def _row_group(cursor: Cursor) -> list[ChunkBounds]:
    chunks = []
    for field in cursor.fields():
        if field == (1, LIST):
            for _ in cursor.structs():
                chunks.append(bounds := ChunkBounds())
                for chunk_field in cursor.fields():
                    if chunk_field == (3, STRUCT):
                        _read_column(cursor, bounds)
    return chunks


def _read_column(cursor: Cursor, bounds: ChunkBounds) -> None:
    for field in cursor.fields():
        if field == (1, I32):
            bounds.integer_width = _INTEGER_WIDTHS.get(cursor.integer())
        elif field == (3, LIST):
            bounds.path = tuple(cursor.binary() for _ in cursor.elements(BINARY))
        elif field == (5, I64):
            bounds.values = cursor.integer()
        elif field == (12, STRUCT):
            # Fields 1 and 2 are older bounds, which writers sorted by signed bytes whatever the type.
            for statistic in cursor.fields():
                if statistic == (3, I64):
                    bounds.nulls = cursor.integer()
                elif statistic == (5, BINARY):
                    bounds.greatest = cursor.binary()
                elif statistic == (6, BINARY):
                    bounds.least = cursor.binary()
                elif statistic in ((7, FALSE), (8, FALSE)):
                    bounds.inexact = True
