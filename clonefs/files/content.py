"""One look at a file's bytes, for what the catalog records of them."""

import os
from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

from clonefs.catalog.values import Content, Format, SchemaId
from clonefs.files.blocks import BLOCK_SIZE, checksum_blocks
from clonefs.parquet.footer import (
    ENCRYPTED_MAGIC,
    MAGIC,
    TRAILER_SIZE,
    ReadRange,
    footer_length,
    read_tail,
    summarize,
)

_READ_SIZE = 64 * BLOCK_SIZE

# A file this small is only ever fetched whole, so its layout would be dead weight in the catalog.
_LARGEST_WITHOUT_LAYOUT = 256 << 10


class Inspection(Struct, frozen=True):
    """A file's content, with the serialized Arrow schema that `content.schema` is the hash of."""

    content: Content
    schema: bytes | None


def schemas_of(inspections: Iterable[Inspection]) -> dict[SchemaId, bytes]:
    return {one.content.schema: one.schema for one in inspections if one.content.schema and one.schema}


def inspect_file(path: Path) -> Inspection:
    """Hash and describe a local file that nobody is changing."""
    digest = blake3()
    checksums = bytearray()
    with path.open("rb") as file:
        while piece := file.read(_READ_SIZE):
            digest.update(piece)
            checksums += checksum_blocks(piece)
        size, fd = file.tell(), file.fileno()
        head = os.pread(fd, len(MAGIC), 0)
        tail = b""
        if _starts_as_parquet(head):
            tail = read_tail(size, lambda start, end: os.pread(fd, end - start, start))
    return _describe(size, head, tail, digest.digest(), bytes(checksums))


def inspect_remote(size: int, read: ReadRange) -> Inspection:
    """Describe a file by its footer alone. `read(start, end)` gives exactly those bytes."""
    tail = read_tail(size, read)
    if len(tail) == size:
        head = tail[: len(MAGIC)]
    elif footer_length(size, tail):
        head = MAGIC
    else:
        head = bytes(read(0, len(MAGIC)))
    return _describe(size, head, tail, b"", b"")


def looks_unfinished(fd: int, size: int) -> bool:
    """Whether the file starts as Parquet, or still could (as an empty one), and has no footer yet."""
    head = os.pread(fd, min(size, len(MAGIC)), 0)
    if not (MAGIC.startswith(head) or ENCRYPTED_MAGIC.startswith(head)):
        return False
    return footer_length(size, os.pread(fd, TRAILER_SIZE, max(0, size - TRAILER_SIZE))) is None


def schema_id(schema: bytes) -> SchemaId:
    """A positive 63-bit hash of a serialized schema."""
    return SchemaId(int.from_bytes(blake3(schema).digest(8), "big") >> 1 or 1)


def _starts_as_parquet(head: bytes) -> bool:
    return head in (MAGIC, ENCRYPTED_MAGIC)


def _describe(size: int, head: bytes, tail: bytes, digest: bytes, checksums: bytes) -> Inspection:
    if not _starts_as_parquet(head):
        return Inspection(Content(size, digest, checksums, Format.OTHER), None)
    if footer_length(size, tail) is None:
        return Inspection(Content(size, digest, checksums, Format.FOOTERLESS), None)
    summary = summarize(size, tail)
    if summary is None:
        return Inspection(Content(size, digest, checksums, Format.PARQUET), None)
    layout = summary.layout if size > _LARGEST_WITHOUT_LAYOUT else b""
    content = Content(
        size, digest, checksums, Format.PARQUET, summary.rows, schema_id(summary.schema), layout
    )
    return Inspection(content, summary.schema)
