"""Telling the kernel that what it has cached is out of date. Always from a thread: it may call back."""

from collections.abc import Iterable
from contextlib import suppress

import pyfuse3
import trio

from clonefs_mount.inodes import Inode


class KernelCaches:
    def __init__(self) -> None:
        self._names: dict[int, set[str]] = {}
        self._queued = trio.Event()
        self._done = trio.Event()
        self._done.set()

    async def drop_contents(self, inodes: Iterable[Inode], *, attributes_of: Iterable[Inode] = ()) -> None:
        """Drop listings, or write out and drop a file's pages. Safe while a request waits."""
        numbers = [(inode.number, False) for inode in inodes] + [
            (inode.number, True) for inode in attributes_of
        ]
        if numbers:
            await trio.to_thread.run_sync(_invalidate_inodes, numbers)

    def drop_names(self, directory: Inode, names: Iterable[str]) -> None:
        """Soon: the kernel first waits for the directory's requests, so no request may wait for this."""
        self._names.setdefault(directory.number, set()).update(names)
        if self._done.is_set():
            self._done = trio.Event()
        self._queued.set()

    async def names_dropped(self) -> None:
        await self._done.wait()

    async def keep_dropping_names(self) -> None:
        while True:
            await self._queued.wait()
            names, self._names, self._queued = self._names, {}, trio.Event()
            done, self._done = self._done, trio.Event()
            await trio.to_thread.run_sync(_invalidate_names, names)
            done.set()
            if not self._names:
                self._done.set()


def _invalidate_inodes(numbers: list[tuple[int, bool]]) -> None:
    for number, attributes_only in numbers:
        # The kernel may have forgotten it already.
        with suppress(OSError):
            pyfuse3.invalidate_inode(number, attributes_only)


def _invalidate_names(names: dict[int, set[str]]) -> None:
    for directory, inside in names.items():
        # Any name waits out a listing that was answered before the change, and may have been cached since.
        for name in inside or ("?",):
            with suppress(OSError):
                pyfuse3.invalidate_entry(directory, name.encode())
        _invalidate_inodes([(directory, False)])
