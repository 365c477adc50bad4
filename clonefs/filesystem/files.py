"""Open files, and the OSError that each of our errors is to fsspec's users."""

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clonefs.errors import ClonefsError
from clonefs.tables.errnos import errno_of
from clonefs.tables.rows.object_file import ObjectFile
from clonefs.tables.unmounted import PendingFile, Writer

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_READ_BUFFER = 16 << 10
_LINE_GUESS = 1 << 10
_WRITE_BUFFER = 1 << 20


@contextmanager
def as_os_errors() -> Iterator[None]:
    try:
        yield
    except ClonefsError as error:
        raise OSError(errno_of(error), str(error)) from error


class ReadFile(io.BufferedIOBase):
    """It keeps its bytes through any overwrite, drop or collection.

    DuckDB's threads each `seek` and then `read` one file, with no lock, and would get each other's bytes.
    So a read starts where its own thread has just sought, whatever an engine's other threads did since.
    """

    mode = "rb"

    def __init__(self, file: ObjectFile, path: str) -> None:
        self.path, self.size = path, file.size
        self._file = file
        #: By thread, with `None` for all of Python's own, which share a position as on any file.
        self._sought: dict[int | None, int] = {}
        self._buffer = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = self._sought[_native_thread()] = self._file.seek(offset, whence)
        return position

    def tell(self) -> int:
        return self._file.tell()

    def read_buffer(self, size: int | None = -1) -> bytes | memoryview:
        """`read` without a copy, under the name that pyarrow looks for."""
        if (start := self._sought.pop(_native_thread(), None)) is None:
            # This read goes on from another, so the file is being read in order.
            self._sought.clear()
            start = self.tell()
        data = self._bytes_at(start, self.size if size is None or size < 0 else size)
        self._file.seek(start + len(data))
        return data

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self.read_buffer(size))

    def read1(self, size: int = -1) -> bytes:
        return self.read(_READ_BUFFER if size < 0 else size)

    def peek(self, size: int = 0) -> bytes:
        """`readline` looks for its end with this."""
        return bytes(self._bytes_at(self.tell(), max(size, _LINE_GUESS)))

    def close(self) -> None:
        super().close()
        self._buffer = 0, b""
        self._file.close()

    def _bytes_at(self, start: int, size: int) -> bytes | memoryview:
        origin, buffered = self._buffer
        if buffered and origin <= start and min(start + size, self.size) <= origin + len(buffered):
            return buffered[start - origin : start - origin + size]
        with as_os_errors():
            if size >= _READ_BUFFER:
                return self._file.read_at(start, size)
            self._buffer = start, (buffered := bytes(self._file.read_at(start, _READ_BUFFER)))
        return buffered[:size]


def _native_thread() -> int | None:
    thread = threading.current_thread()
    return thread.ident if isinstance(thread, threading._DummyThread) else None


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
