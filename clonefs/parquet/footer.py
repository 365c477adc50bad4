"""Finding a file's footer, and reading it without trusting it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from clonefs.errors import InvalidInput
from clonefs.parquet.layout import dump_layout
from clonefs.parquet.schema import dump_schema, load_schema
from clonefs.parquet.thrift import outline

if TYPE_CHECKING:
    import pyarrow.parquet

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


def read_tail(size: int, read: ReadRange) -> bytes:
    """A file's last bytes, with the whole of its footer if that is one we may parse."""
    start = max(0, size - TAIL_GUESS)
    tail = bytes(read(start, size)) if size else b""
    length = footer_length(size, tail) or 0
    if len(tail) < length + TRAILER_SIZE and 0 < length <= _LARGEST_FOOTER and tail.endswith(MAGIC):
        return bytes(read(size - TRAILER_SIZE - length, start)) + tail
    return tail


def summarize(size: int, tail: bytes) -> Summary | None:
    """What the footer in `tail` says, or None if it is missing, encrypted or unparsable."""
    import pyarrow

    try:
        footer = _cut_footer(size, tail)
        claims = outline(footer)
        schema = dump_schema(_parse(footer).schema_arrow)
        load_schema(schema)  # Arrow writes nesting that is deeper than it reads.
    except (ValueError, OSError, pyarrow.ArrowException):
        return None
    return Summary(claims.rows, schema, dump_layout(claims, size - len(footer)))


def read_metadata(size: int, read: ReadRange) -> "pyarrow.parquet.FileMetaData":
    """The footer as pyarrow reads it, or `InvalidInput`.

    Its `row_group(i).column(j)` may end the process if that column is encrypted.
    """
    import pyarrow

    tail = read_tail(size, read)
    try:
        footer = _cut_footer(size, tail)
        outline(footer)  # refuses what would overflow pyarrow's stack
        return _parse(footer).metadata
    except (ValueError, OSError, pyarrow.ArrowException) as error:
        raise InvalidInput(f"the Parquet footer cannot be read: {' '.join(str(error).split())}") from error


def _cut_footer(size: int, tail: bytes) -> bytes:
    length = footer_length(size, tail)
    if length is None or not tail.endswith(MAGIC) or length + TRAILER_SIZE > len(tail):
        raise ValueError("it is missing, encrypted or too large")
    return tail[-TRAILER_SIZE - length :]


def _parse(footer: bytes) -> "pyarrow.parquet.ParquetFile":
    import pyarrow.parquet

    # As nanoseconds, Spark's INT96 timestamps wrap around after the year 2262.
    return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(MAGIC + footer), coerce_int96_timestamp_unit="us")
