"""Blocks: the unit in which objects are checksummed, fetched and cached.

The size and the checksum are part of the stored format. `Content.checksums` has, for each block in
order, the first four bytes of its big-endian XXH3-64; the last block may be short. Blocks are small
because a wide table's column chunks are.
"""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct
from xxhash import xxh3_64_digest

from clonefs.catalog.values import StoredObject
from clonefs.errors import Damaged, KeyMissing

BLOCK_SIZE = 16 << 10
CHECKSUM_SIZE = 4

Fetch = Callable[[StoredObject, int, int], memoryview]
"""Gives the bytes `[start, end)` of an object from its store, retries included."""


class Blocks(Struct, frozen=True):
    """Consecutive blocks of one object, with their checksums."""

    first: int
    data: memoryview
    checksums: bytes


def covering(start: int, end: int) -> range:
    """The blocks that hold the bytes `[start, end)`."""
    return range(start // BLOCK_SIZE, -(-end // BLOCK_SIZE))


def consecutive(blocks: Iterable[int]) -> Iterator[range]:
    """Ascending block numbers as the fewest ranges."""
    first = stop = -1
    for block in blocks:
        if block != stop:
            if first >= 0:
                yield range(first, stop)
            first = block
        stop = block + 1
    if first >= 0:
        yield range(first, stop)


def checksum_blocks(data: bytes | memoryview) -> bytes:
    """The checksums of `data`, which starts where a block does."""
    view = memoryview(data)
    starts = range(0, len(view), BLOCK_SIZE)
    return b"".join([xxh3_64_digest(view[at : at + BLOCK_SIZE])[:CHECKSUM_SIZE] for at in starts])


def checksums_of(checksums: bytes, first: int, stop: int) -> bytes:
    """The checksums of blocks `[first, stop)`."""
    return checksums[first * CHECKSUM_SIZE : stop * CHECKSUM_SIZE]


def fetch_verified(fetch: Fetch, obj: StoredObject, blocks: range) -> Blocks:
    """Fetch blocks, once more if they arrive wrong, and raise `Damaged` if the store's own are."""
    start, end = blocks.start * BLOCK_SIZE, min(blocks.stop * BLOCK_SIZE, obj.content.size)
    recorded = checksums_of(obj.content.checksums, blocks.start, blocks.stop)
    for _ in range(2):
        try:
            data = memoryview(fetch(obj, start, end)).toreadonly()
        except KeyMissing as error:
            raise Damaged(f"object {obj.key} is missing from its store. Run `clonefs fsck`.") from error
        checksums = checksum_blocks(data)
        if len(data) == end - start and (checksums == recorded or not obj.content.checksums):
            return Blocks(blocks.start, data, checksums)
    raise Damaged(f"object {obj.key} fails its checksum in bytes {start}-{end}. Run `clonefs fsck --deep`.")
