"""A small process that lets a killed daemon die.

A thread that invalidates the kernel's caches waits, past any signal, for the requests that hold the locks it
needs. If the daemon is killed then, nobody answers those, so the thread never ends, the device is never
closed, and the mount's users hang for good. The watchdog shares the device, and refuses those requests.
Unlike aborting the connection, that takes no privilege. It runs with the standard library alone.
"""

import ctypes
import os
import select
import signal
import struct
import subprocess
import sys
from contextlib import suppress
from errno import ENOTCONN
from threading import Thread

#: A pipe that ends once the daemon's last thread has.
_LIFELINE = 0
_DEVICE = 1
_PR_SET_PDEATHSIG = 1
#: How a request and a reply begin: a length, an opcode or an error, and the request's number.
_HEADER = struct.Struct("IiQ")
#: The kernel gives a request only to a read that could take the largest.
_LARGEST_REQUEST = 257 << 20
_USUAL_DEATH_SECONDS = 0.2
_NUMBERS_AT_ONCE = 20_000


def start(device: int, point: str) -> subprocess.Popen[bytes]:
    """From the main thread. Closing its input ends it."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, point],
        stdin=subprocess.PIPE,
        stdout=device,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        # fusermount3 clears a dead mount when its socket closes, and only if the device was closed before.
        close_fds=False,
    )


def _watch(point: str) -> None:
    def on_death(*_: object) -> None:
        signal.signal(signal.SIGRTMIN, signal.SIG_IGN)
        if not _has_ended(_USUAL_DEATH_SECONDS):
            _refuse_until_it_ends(point)

    signal.signal(signal.SIGRTMIN, on_death)
    # This follows the daemon's main thread, which a kill ends at once.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGRTMIN)
    _has_ended(None)
    os.close(_DEVICE)


def _refuse_until_it_ends(point: str) -> None:
    # Nobody knows which requests the daemon had read, but their numbers are below that of a new one.
    Thread(target=os.statvfs, args=(point,), daemon=True).start()
    _has_ended(_USUAL_DEATH_SECONDS)
    earlier = range(0)
    while not _has_ended(0.01):
        newest = _refuse_unread()
        earlier = earlier or range(newest, 0, -1)
        for number in earlier[:_NUMBERS_AT_ONCE]:
            _refuse(number)
        earlier = earlier[_NUMBERS_AT_ONCE:]


def _refuse_unread() -> int:
    """Returns the highest of their numbers."""
    newest = 0
    with suppress(OSError):
        while True:
            _, _, number = _HEADER.unpack_from(os.read(_DEVICE, _LARGEST_REQUEST))
            _refuse(number)
            newest = max(newest, number)
    return newest


def _refuse(number: int) -> None:
    # Most numbers have been answered.
    with suppress(OSError):
        os.write(_DEVICE, _HEADER.pack(_HEADER.size, -ENOTCONN, number))


def _has_ended(seconds: float | None) -> bool:
    return bool(select.select([_LIFELINE], [], [], seconds)[0])


if __name__ == "__main__":
    _watch(sys.argv[1])
