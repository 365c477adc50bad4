"""A file that is being written, on the local disk until it is stored."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from clonefs.catalog.values import StoredObject
from clonefs.errors import TooLarge
from clonefs.files import workspace
from clonefs.files.content import looks_unfinished

#: A file's checksums are one value in the catalog, 244 MB for each TB, and neither database takes over 1 GB.
MAX_FILE_BYTES = 3 * 10**12


class StagedFile:
    """Starts as the first `size` bytes of `origin`, which are fetched only when a change needs them."""

    def __init__(self, directory: Path, origin: StoredObject | None) -> None:
        self.path = directory / secrets.token_hex(8)
        self.origin = origin
        self.size = origin.content.size if origin else 0
        self._fd: int | None = None

    @property
    def is_local(self) -> bool:
        """Whether `read`, `write` and growing work without `fetch`."""
        return self.origin is None

    @property
    def whole_origin(self) -> StoredObject | None:
        """The object that has exactly this file's bytes, if that is known without reading them."""
        return self.origin if self.origin and self.origin.content.size == self.size else None

    def fetch(self, stream: Callable[[StoredObject], Iterator[memoryview]]) -> None:
        if self.origin is None:
            return
        offset = 0
        for piece in stream(self.origin):
            self._write_all(offset, piece[: self.size - offset])
            if (offset := offset + len(piece)) >= self.size:
                break
        self.origin = None

    def share(self, source: StoredObject, start: int, end: int) -> bool:
        """Append `source[start:end]` by reference, if the file is so far just the bytes before `start`."""
        if start != self.size or (start and (self.origin is None or self.origin.id != source.id)):
            return False
        self.origin, self.size = source, end
        return True

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor(), size, offset) if offset < self.size else b""

    def write(self, offset: int, data: bytes | memoryview) -> None:
        _check_size(offset + len(data))
        self._write_all(offset, data)
        self.size = max(self.size, offset + len(data))

    def truncate(self, size: int) -> None:
        _check_size(size)
        if not size:
            self.origin = None
        if self.is_local and (size or self.size):
            os.ftruncate(self._descriptor(), size)
        self.size = size

    def looks_unfinished(self) -> bool:
        """Whether the file is empty, or starts as Parquet and has no footer yet."""
        if not self.is_local:
            return self.whole_origin is None
        return not self.size or looks_unfinished(self._descriptor(), self.size)

    def rest(self) -> None:
        """Give back the descriptor, as thousands of closed files may wait for their upload."""
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def keep(self, meant_for: str) -> Path:
        """Move the bytes to where nothing will clean them up, under a name that ends as their path does."""
        self.rest()
        name = f"{secrets.token_hex(4)}-{quote(meant_for, safe='=')[-200:]}"
        return workspace.keep(self.path, name)

    def discard(self) -> None:
        self.rest()
        with suppress(FileNotFoundError):
            self.path.unlink()

    def _descriptor(self) -> int:
        if self._fd is None:
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        return self._fd

    def _write_all(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self._descriptor(), rest, offset)
            rest, offset = rest[written:], offset + written


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise TooLarge(f"a file may hold at most {MAX_FILE_BYTES // 10**12} TB.")
