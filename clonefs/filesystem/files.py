"""Open files, and the OSError that each of our errors is to fsspec's users."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clonefs.errors import ClonefsError
from clonefs.tables.errnos import errno_of
from clonefs.tables.object_file import ObjectFile
from clonefs.tables.unmounted import PendingFile, Writer

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_READ_BUFFER = 64 << 10
_WRITE_BUFFER = 1 << 20


@contextmanager
def as_os_errors() -> Iterator[None]:
    try:
        yield
    except ClonefsError as error:
        raise OSError(errno_of(error), str(error)) from error


class _Source(io.RawIOBase):
    """An `ObjectFile` that raises OSError."""

    def __init__(self, file: ObjectFile) -> None:
        self.file = file
        self.seek, self.tell = file.seek, file.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        with as_os_errors():
            return self.file.readinto(buffer)

    def readall(self) -> bytes:
        with as_os_errors():
            return self.file.readall()

    def close(self) -> None:
        super().close()
        self.file.close()


class ReadFile(io.BufferedReader):
    """It keeps its bytes through any overwrite, drop or collection."""

    mode = "rb"

    def __init__(self, file: ObjectFile, path: str) -> None:
        super().__init__(_Source(file), _READ_BUFFER)
        self.path, self.size = path, file.size
        self._file = file

    def read_buffer(self, size: int = -1) -> bytes | memoryview:
        """`read` without a copy, under the name that pyarrow looks for."""
        start = self.tell()
        with as_os_errors():
            data = self._file.read_at(start, self.size if size < 0 else size)
        self.seek(start + len(data))
        return data


class MemoryFile(io.BytesIO):
    mode = "rb"

    def __init__(self, data: bytes, path: str) -> None:
        super().__init__(data)
        self.path, self.size = path, len(data)


class WriteFile(io.BufferedIOBase):
    """Nothing shows before `close`, and when that returns the bytes are in the store."""

    def __init__(
        self, writer: Writer, pending: PendingFile, path: str, mode: str, *, autocommit: bool
    ) -> None:
        self.pending, self.path, self.mode = pending, path, mode
        self._writer, self._autocommit = writer, autocommit
        self._unwritten = bytearray()
        self._process = os.getpid()
        #: A file that has lost a write must not replace the old one, even if its writer goes on to close it.
        self._failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.pending.staged.size + len(self._unwritten)

    def write(self, data: "ReadableBuffer") -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        view = memoryview(data).cast("B") if memoryview(data).nbytes else memoryview(b"")
        if len(self._unwritten) + len(view) > _WRITE_BUFFER:
            self.flush()
        if len(view) > _WRITE_BUFFER:
            self._stage(view)
        else:
            self._unwritten += view
        return len(view)

    def flush(self) -> None:
        if self._unwritten:
            data, self._unwritten = self._unwritten, bytearray()
            self._stage(memoryview(data))

    def close(self) -> None:
        if self.closed:
            return
        try:
            super().close()
            if self._failure:
                raise self._failure
        except BaseException:
            self.pending.discard()
            raise
        self.pending.staged.rest()
        if self._autocommit:
            self.commit()

    def commit(self) -> None:
        with as_os_errors():
            self._writer.land([self.pending])

    def discard(self) -> None:
        self._unwritten.clear()
        super().close()
        self.pending.discard()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def __del__(self) -> None:
        """A file that was only let go of is stored, unless it looks unfinished or the process is ending."""
        if self.closed or self._process != os.getpid() or sys.is_finalizing():
            return
        self.flush()
        if self.pending.staged.looks_unfinished():
            self.discard()
        else:
            self.close()

    def _stage(self, data: memoryview) -> None:
        try:
            with as_os_errors():
                self.pending.staged.write(self.pending.staged.size, data)
        except BaseException as error:
            self._failure = error
            raise
