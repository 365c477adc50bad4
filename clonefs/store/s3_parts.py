"""How an object is cut into parts that S3 accepts, and how a part is read without holding it whole."""

import io
from collections.abc import Callable
from typing import Any

from clonefs.errors import ClonefsError

MAX_PARTS = 10_000
MIN_PART_BYTES = 5 << 20
PARTS_AT_ONCE = 8
# Below this, the two extra round trips of a multipart upload cost more than its connections gain.
SINGLE_PUT_BYTES = 10 << 20
BLOCK_BYTES = 8 << 20

ReadRange = Callable[[int, int], bytes | memoryview]


def cut_into_parts(size: int, preferred: int) -> list[range]:
    step = max(preferred, -(-size // MAX_PARTS))
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


class PartReader(io.RawIOBase):
    """One part as a file. It keeps its last block, as botocore may read once to sign and again to send."""

    def __init__(self, read_range: ReadRange, part: range) -> None:
        self._read_range = read_range
        self._part = part
        self._position = 0
        self._held = range(0)
        self._block = memoryview(b"")
        self._failure: ClonefsError | None = None

    def __exit__(self, *_: object) -> None:
        # botocore would report a failure of the source as one of the connection, or of signing.
        if self._failure:
            raise self._failure

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._part))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        rest = self._part[self._position :]
        if not rest:
            return 0
        if rest.start not in self._held:
            self._held = rest[:BLOCK_BYTES]
            try:
                self._block = memoryview(self._read_range(self._held.start, self._held.stop))
            except ClonefsError as error:
                self._failure = error
                raise
        data = self._block[rest.start - self._held.start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
