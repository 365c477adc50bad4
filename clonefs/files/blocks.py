"""Blocks: the unit in which objects are checksummed, fetched and cached.

The size and the checksum are part of the stored format. `Content.checksums` is the big-endian XXH3-64
of each block in order; the last block may be short.
"""

from xxhash import xxh3_64_digest

BLOCK_SIZE = 64 << 10
CHECKSUM_SIZE = 8


def block_count(size: int) -> int:
    """How many blocks hold `size` bytes."""
    return -(-size // BLOCK_SIZE)


def checksum_blocks(data: bytes | memoryview) -> bytes:
    """The checksums of `data`, which starts where a block does."""
    view = memoryview(data)
    return b"".join([xxh3_64_digest(view[at : at + BLOCK_SIZE]) for at in range(0, len(view), BLOCK_SIZE)])
