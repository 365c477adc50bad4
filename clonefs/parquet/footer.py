"""Finding a file's footer, and reading it without trusting it."""

from collections.abc import Callable

from msgspec import Struct

from clonefs.parquet.layout import dump_layout
from clonefs.parquet.schema import dump_schema, load_schema
from clonefs.parquet.thrift import outline

ReadRange = Callable[[int, int], bytes | memoryview]
"""Gives exactly the bytes `[start, end)` of one file."""

MAGIC = b"PAR1"
ENCRYPTED_MAGIC = b"PARE"
TRAILER_SIZE = 8
TAIL_GUESS = 128 << 10
_LARGEST_FOOTER = 64 << 20  # parsing takes about ten times a footer's size in memory


class Summary(Struct, frozen=True):
    """What we keep of a footer."""

    rows: int
    schema: bytes
    layout: bytes


def footer_length(size: int, tail: bytes) -> int | None:
    """The length of the footer that a file's last bytes announce, if it could be one."""
    length = int.from_bytes(tail[-TRAILER_SIZE:-4], "little")
    if tail.endswith((MAGIC, ENCRYPTED_MAGIC)) and 0 < length <= size - len(MAGIC) - TRAILER_SIZE:
        return length
    return None


def read_tail(size: int, read: ReadRange, guess: int = TAIL_GUESS) -> bytes:
    """A file's last bytes, with the whole of its footer if that is one we may parse."""
    start = max(0, size - guess)
    tail = bytes(read(start, size)) if size else b""
    length = footer_length(size, tail) or 0
    if len(tail) < length + TRAILER_SIZE and 0 < length <= _LARGEST_FOOTER and tail.endswith(MAGIC):
        return bytes(read(size - TRAILER_SIZE - length, start)) + tail
    return tail


def summarize(size: int, tail: bytes) -> Summary | None:
    """What the footer in `tail` says, or None if it is missing, encrypted, unparsable or of other files."""
    import pyarrow.parquet

    try:
        footer = cut_footer(size, tail)
        claims = outline(footer)  # First, as it refuses what would overflow pyarrow's stack.
        if claims.rows and claims.columns and size == len(MAGIC) + len(footer):
            return None  # A `_metadata` file, whatever it is called: its rows lie in other files.
        # As nanoseconds, Spark's INT96 timestamps wrap around after the year 2262.
        file = pyarrow.parquet.ParquetFile(
            pyarrow.BufferReader(MAGIC + footer), coerce_int96_timestamp_unit="us"
        )
        schema = dump_schema(file.schema_arrow)
        load_schema(schema)  # Arrow writes nesting that is deeper than it reads.
    except (ValueError, OSError, pyarrow.ArrowException):
        return None
    return Summary(claims.rows, schema, dump_layout(claims, size - len(footer)))


def cut_footer(size: int, tail: bytes) -> bytes:
    """The footer and its trailer. Raises `ValueError`."""
    length = footer_length(size, tail)
    if length is None or not tail.endswith(MAGIC) or length + TRAILER_SIZE > len(tail):
        raise ValueError("it is missing, encrypted or too large")
    return tail[-TRAILER_SIZE - length :]
