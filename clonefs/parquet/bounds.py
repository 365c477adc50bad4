"""The least and greatest values that a footer claims for its top-level columns, still encoded.

It walks the Thrift itself, for the reason that `thrift` gives. Field numbers are those of `parquet.thrift`.
"""

from msgspec import Struct

from clonefs.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, Cursor

INT32, INT64 = 1, 2


class ChunkBounds(Struct):
    """One column chunk's claims. What it does not say is `None`."""

    physical_type: int = -1
    values: int | None = None
    nulls: int | None = None
    least: bytes | None = None
    greatest: bytes | None = None


def chunk_bounds(footer: bytes) -> dict[bytes, list[ChunkBounds]]:
    """By name, the columns that every row group describes. Raises `ValueError`."""
    cursor = Cursor(footer)
    found: dict[bytes, list[ChunkBounds]] = {}
    row_groups = 0
    try:
        for field in cursor.fields():
            if field == (4, LIST):
                for _ in cursor.structs():
                    row_groups += 1
                    _row_group(cursor, found)
    except (IndexError, KeyError, RecursionError) as error:
        raise ValueError("the footer is not well-formed Thrift") from error
    return {name: chunks for name, chunks in found.items() if len(chunks) == row_groups}


def _row_group(cursor: Cursor, found: dict[bytes, list[ChunkBounds]]) -> None:
    for field in cursor.fields():
        if field == (1, LIST):
            for _ in cursor.structs():
                for chunk_field in cursor.fields():
                    if chunk_field == (3, STRUCT):
                        path, bounds = _column(cursor)
                        if len(path) == 1:
                            found.setdefault(path[0], []).append(bounds)


def _column(cursor: Cursor) -> tuple[list[bytes], ChunkBounds]:
    path: list[bytes] = []
    bounds = ChunkBounds()
    for field in cursor.fields():
        if field == (1, I32):
            bounds.physical_type = cursor.integer()
        elif field == (3, LIST) and cursor.data[cursor.at] == 1 << 4 | BINARY:
            cursor.at += 1
            path.append(cursor.binary())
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
    return path, bounds
