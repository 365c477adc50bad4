"""An object as a Python file, which an engine's own threads may read up to the interpreter's exit."""

import atexit
import errno
import io
import threading
import time
import weakref
from typing import TYPE_CHECKING

from clonefs.errors import Refused
from clonefs.files.reader import OpenObject
from clonefs.forks import reset_in_child

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_GLANCE_SECONDS = 0.025
_RECENT_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _Scans:
    """Ends the scans that engines leave running, as after a `LIMIT`.

    A native thread that calls into an interpreter that is being torn down aborts or hangs the process.
    Arrow cannot be asked to stop, so its reads fail from here on, and the exit waits until it is still.
    """

    def __init__(self) -> None:
        self.files: weakref.WeakSet[ObjectFile] = weakref.WeakSet()
        self.reading: set[int] = set()
        self._last_call = -_RECENT_SECONDS
        self._exiting = False

    def admit(self) -> None:
        if _is_main_thread():
            return
        self._last_call = time.monotonic()
        if self._exiting:
            raise Refused("the interpreter is exiting, so this scan has been stopped.")

    def end_at_exit(self) -> None:
        # Handlers run last first, and this one must run before a volume is closed under its readers.
        atexit.unregister(self._end)
        atexit.register(self._end)

    def _end(self) -> None:
        self._exiting = True
        began = time.monotonic()
        if not self.files and began - self._last_call > _RECENT_SECONDS:
            return
        still = 0
        # A scan with a file open is either paused for good, or waits for its turn on a busy machine.
        while still < (20 if self.files else 4) and time.monotonic() - began < _PATIENCE_SECONDS:
            used, last_call = time.process_time(), self._last_call
            time.sleep(_GLANCE_SECONDS)
            busy = time.process_time() - used > _GLANCE_SECONDS / 20
            still = 0 if busy or self.reading or last_call != self._last_call else still + 1


scans = _Scans()
reset_in_child(scans, _Scans.__init__)


class ObjectFile(io.RawIOBase):
    """A read is short only at the end. `holder` keeps the object from being collected until `close`."""

    mode = "rb"

    def __init__(self, source: OpenObject, size: int, holder: object) -> None:
        self.size = size
        self._source, self._holder = source, holder
        self._position = 0
        scans.admit()
        if not _is_main_thread():
            scans.files.add(self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start of a file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read_buffer(self, size: int = -1) -> bytes | memoryview:
        """`read` without a copy, under the name that pyarrow looks for."""
        data = self.read_at(self._position, self.size if size < 0 else size)
        self._position += len(data)
        return data

    def read_at(self, offset: int, size: int) -> bytes | memoryview:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        scans.reading.add(thread := threading.get_ident())
        try:
            scans.admit()
            return self._source.read(offset, size)
        finally:
            scans.reading.discard(thread)

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self.read_buffer(-1 if size is None else size))

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer).cast("B")
        data = self.read_buffer(len(target))
        target[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        scans.files.discard(self)
        self._holder = None
