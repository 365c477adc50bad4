"""One FUSE session: pyfuse3, with the shim's `copy_file_range`."""

import ctypes
import errno
import os
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import pyfuse3
import trio

from clonefs.errors import Refused
from clonefs_mount import shim, watchdog

_MAX_BACKGROUND = 128
_MAX_TASKS = 1024
#: A reply's count may be only 32 bits wide.
_MAX_COPY = 0xFFFFF000

# Lookups in it fall through to the libfuse that it links.
_libfuse = ctypes.CDLL(pyfuse3.__file__)
_libfuse.fuse_session_fd.argtypes = [ctypes.c_void_p]
_libfuse.fuse_reply_write.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libfuse.fuse_reply_err.argtypes = [ctypes.c_void_p, ctypes.c_int]
_OnCopy = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int64, ctypes.c_uint64, ctypes.c_int64, ctypes.c_size_t
)
#: Takes the source's handle and offset, the destination's, and a length.
Copy = Callable[[int, int, int, int, int], Awaitable[int]]


class Session:
    def __init__(self, handlers: pyfuse3.Operations, copy: Copy, point: Path, options: set[str]) -> None:
        """Mount. Requests wait until `serve` runs."""
        self._copy = copy
        self._on_copy = _OnCopy(lambda *request: self._copies.start_soon(self._answer_copy, *request))
        ctypes.c_void_p.in_dll(shim, "shim_pyfuse3").value = _libfuse._handle
        ctypes.c_void_p.in_dll(shim, "shim_on_copy").value = ctypes.cast(self._on_copy, ctypes.c_void_p).value
        ctypes.c_uint.in_dll(shim, "shim_max_background").value = _MAX_BACKGROUND
        _mount(handlers, point, options)
        if not (session := ctypes.c_void_p.in_dll(shim, "shim_session").value):
            pyfuse3.close()
            raise Refused("clonefs and pyfuse3 were built with different libfuse headers. Reinstall both.")
        device = _libfuse.fuse_session_fd(session)
        os.set_blocking(device, False)
        self._watchdog = watchdog.start(device, str(point))

    async def serve(self) -> None:
        """Answer requests until the mount is gone, or until `stop`."""
        async with trio.open_nursery() as self._copies:
            await pyfuse3.main(min_tasks=4, max_tasks=_MAX_TASKS)

    def stop(self) -> None:
        pyfuse3.terminate()

    def close(self) -> None:
        self._watchdog.communicate()
        pyfuse3.close()

    async def _answer_copy(
        self, request: int, source: int, start: int, target: int, offset: int, size: int
    ) -> None:
        """Reply exactly once, even when cancelled: the caller waits until we do."""
        code = errno.EIO
        try:
            count = await self._copy(source, start, target, offset, min(size, _MAX_COPY))
            code = 0
        except pyfuse3.FUSEError as error:
            code = error.errno
        finally:
            if code:
                _libfuse.fuse_reply_err(request, code)
            else:
                _libfuse.fuse_reply_write(request, count)


def _mount(handlers: pyfuse3.Operations, point: Path, options: set[str]) -> None:
    # libfuse and fusermount3 give their reasons only on standard error.
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as said:
        os.dup2(said.fileno(), 2)
        try:
            pyfuse3.init(handlers, str(point), options)
        except RuntimeError as error:
            said.seek(0)
            cause = " ".join(said.read().decode(errors="replace").split()) or error
            raise Refused(f"cannot mount on {point}: {cause}.") from error
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
