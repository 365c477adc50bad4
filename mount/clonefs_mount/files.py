"""The life of an open file: open, write, close, and the rule of what `close` promises."""

import errno
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio
from cachetools import TTLCache
from msgspec.structs import replace
from pyfuse3 import FUSEError

from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Actor, Snapshot
from clonefs.catalog.values import ItemId, ObjectId, StoredObject
from clonefs.errors import ClonefsError, Collected, Refused
from clonefs.files.staging import StagedFile
from clonefs.tables import history, operations
from clonefs_mount.backend import Backend
from clonefs_mount.follower import Follower
from clonefs_mount.inodes import Inode, Inodes
from clonefs_mount.open_file import OpenFile
from clonefs_mount.reads import Reads
from clonefs_mount.storing import Storer

_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_NS = 20_000_000
#: `close` returns before the kernel's release reaches us.
_RELEASE_SECONDS = 0.2
_RETRY_SECONDS = 1.0


async def outlast(mtime: int) -> None:
    """Wait until the kernel's coarse clock has passed `mtime`, so that new bytes cannot show that time."""
    while 0 <= mtime - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < _LONGEST_TICK_NS:
        await trio.sleep(0.001)


class Files:
    #: Where work goes on after a request has been answered.
    jobs: trio.Nursery

    def __init__(
        self,
        backend: Backend,
        inodes: Inodes,
        follower: Follower,
        reads: Reads,
        storer: Storer,
        staging: Path,
    ) -> None:
        self._backend, self._inodes, self._reads, self._storer = backend, inodes, reads, storer
        self._follower, self._staging = follower, staging
        self._changing: set[Inode] = set()
        #: Threads that got `ESTALE` and are walking their path again. The kernel tries only twice.
        self._retrying: TTLCache[int, None] = TTLCache(1024, _RETRY_SECONDS)
        #: Names that a thread is about to open again to overwrite, so that no reader gets in before it.
        self._reserved: TTLCache[tuple[Inode | None, str], int] = TTLCache(1024, _RETRY_SECONDS)
        self._adoptions = trio.CapacityLimiter(1)

    # Opening

    async def open_to_read(self, inode: Inode, thread: int) -> None:
        while (inode.parent, inode.entry.name) in self._reserved:
            await trio.sleep(0.001)
        is_outdated = inode.place() is None and inode.file is None
        if not inode.unlinked and inode.place() is None and thread not in self._retrying:
            self._retrying[thread] = None
            raise FUSEError(errno.ESTALE)
        self._retrying.pop(thread, None)
        self._file(inode).readers += 1
        if is_outdated and inode.entry.object:
            # The collector may have been told already that nobody here can reach it.
            try:
                await trio.to_thread.run_sync(self._backend.engine.lease.renew)
                await self._reads.require_kept(inode.entry.object)
            except ClonefsError as error:
                self.release(inode, writable=False)
                raise FUSEError(errno.ESTALE if isinstance(error, Collected) else errno.EIO) from error

    async def open_to_write(self, inode: Inode, flags: int, caller: Actor, thread: int) -> None:
        name = inode.parent, inode.entry.name
        retrying = self._reserved.get(name) == thread
        try:
            table = None if inode.unlinked else await self._prepare_overwrite(inode, flags, caller)
            await outlast(inode.entry.attributes.mtime)
            if flags & os.O_TRUNC and not retrying:
                await self._spare_readers(inode, thread)
            # With nothing awaited in between: from here on the follower leaves the inode its name.
            if not inode.unlinked:
                inode.where()
            file = self.begin_writing(inode, table, caller)
            if flags & os.O_TRUNC:
                try:
                    await self.truncate(inode, 0)
                except BaseException:
                    self.release(inode, writable=True)
                    raise
                file.closing = False
        finally:
            if retrying:
                self._reserved.pop(name, None)

    async def _prepare_overwrite(self, inode: Inode, flags: int, caller: Actor) -> ItemId:
        """Before the table counts as being written, so that what others wrote becomes a whole version."""

        def check(snap: Snapshot) -> bool:
            return history.holds_work_of_others(operations.writable_table(snap, location), caller.process)

        location = inode.location()
        holds_work_of_others, behind = await self._follower.read(check)
        if behind and not flags & os.O_TRUNC:
            # An append must not start from bytes that another host has just replaced.
            await self._follower.catch_up()
        if holds_work_of_others and inode.is_stored and inode.writer != caller.process:
            await self._backend.write(
                lambda txn: operations.keep_work_of_others(txn, operations.writable_table(txn, location)),
                caller,
            )
        return location.item

    async def _spare_readers(self, inode: Inode, thread: int) -> None:
        """Leave this inode, with its bytes, to those who read it, and send the writer round for a new one."""
        await self.wait_until_stored(inode)
        file, parent = inode.file, inode.parent
        if file and file.readers and not file.is_changing and parent:
            async with self._backend.names.exclusive():
                self._inodes.detach(inode)
            self._reserved[parent, inode.entry.name] = thread
            raise FUSEError(errno.ESTALE)

    def begin_writing(self, inode: Inode, table: ItemId | None, caller: Actor) -> OpenFile:
        file = self._file(inode)
        file.writers += 1
        file.author = caller
        self._changing.add(inode)
        if file.table is None and not self._backend.is_private:
            file.table = table
            self._backend.engine.lease.pin(table)
        return file

    def begin_new(self, inode: Inode, table: ItemId, caller: Actor) -> None:
        file = self.begin_writing(inode, table, caller)
        file.staged, file.new_bytes = StagedFile(self._staging, None), not inode.is_stored

    def _file(self, inode: Inode) -> OpenFile:
        if inode.file is None:
            inode.file = OpenFile()
            self._storer.hold(inode, inode.file)
        return inode.file

    # Changing

    async def write(self, inode: Inode, offset: int, data: bytes) -> None:
        file = inode.file
        assert file is not None
        try:
            if file.new_bytes and file.staged and file.staged.is_local and not file.lock.locked():
                file.staged.write(offset, data)
            else:
                async with self._changing_bytes(inode, local=True) as staged:
                    staged.write(offset, data)
        except (ClonefsError, OSError) as error:
            # The program that wrote these bytes has moved on, and a file with a hole must never be stored.
            if not file.failed:
                await self._storer.give_up(inode, file, error, keep=False)
            raise FUSEError(file.failed) from error
        file.closing = False

    async def truncate(self, inode: Inode, size: int) -> None:
        """The file is open for writing."""
        async with self._changing_bytes(inode, local=False) as staged:
            if size > staged.size and inode.file:
                await self._storer.fetch(inode.file)
            staged.truncate(size)
        now = time.time_ns()
        inode.set_attributes(replace(inode.entry.attributes, mtime=now, ctime=now))

    async def share(self, source: Inode, start: int, target: Inode, offset: int, size: int) -> int:
        """`copy_file_range` by reference. `EOPNOTSUPP` makes the kernel copy the bytes."""
        await self.wait_until_stored(source)
        stored = await self._object_of(source)
        if source.file and (source.file.new_bytes or source.file.failed):
            raise FUSEError(errno.EOPNOTSUPP)
        if start >= source.entry.size:
            return 0
        if stored and start == offset and source is not target:
            end = min(start + size, stored.content.size)
            async with self._changing_bytes(target, local=False) as staged:
                if staged.share(stored, start, end):
                    return end - start
        raise FUSEError(errno.EOPNOTSUPP)

    async def _object_of(self, inode: Inode) -> StoredObject | None:
        return await self._reads.stored(inode.entry.object) if inode.entry.object else None

    @asynccontextmanager
    async def _changing_bytes(self, inode: Inode, *, local: bool) -> AsyncIterator[StagedFile]:
        file = inode.file
        assert file is not None
        async with file.lock:
            if file.failed:
                raise FUSEError(file.failed)
            if file.staged is None:
                file.staged = StagedFile(self._staging, await self._object_of(inode))
            if local:
                await self._storer.fetch(file)
            yield file.staged
            file.new_bytes = True
            self._storer.hold(inode, file)

    # Closing

    async def flush(self, inode: Inode, *, sync: bool) -> None:
        """Every close of a duplicated descriptor is a flush, so a file that looks unfinished waits."""
        file = inode.file
        assert file is not None
        unfinished = not sync and file.new_bytes and file.staged and file.staged.looks_unfinished()
        if file.failed or not (unfinished or self._backend.is_private):
            await self._storer.store(inode, file)
        else:
            file.closing = not sync

    def release(self, inode: Inode, *, writable: bool) -> None:
        file = inode.file
        assert file is not None
        file.readers -= not writable
        file.writers -= writable
        if writable and not file.writers and file.is_pending:
            if file.staged and not file.lock.locked():
                file.staged.rest()
            file.jobs += 1
            self.jobs.start_soon(self._store_released, inode, file)
        else:
            self._retire(inode, file)

    async def _store_released(self, inode: Inode, file: OpenFile) -> None:
        # `status` and `umount` report a failure.
        with suppress(FUSEError):
            if not file.writers:
                await self._storer.store(inode, file)
        file.jobs -= 1
        self._retire(inode, file)

    async def wait_until_stored(self, inode: Inode, *, even_if_open: bool = False) -> None:
        if (file := inode.file) and file.is_pending and (even_if_open or not file.writers or file.closing):
            file.jobs += 1
            try:
                await self._storer.store(inode, file)
            finally:
                file.jobs -= 1
                self._retire(inode, file)

    def _retire(self, inode: Inode, file: OpenFile) -> None:
        """Let go of whatever the file no longer needs."""
        if file.writers or file.jobs:
            return
        lease = self._backend.engine.lease
        self._changing.discard(inode)
        lease.unpin(file.table)
        file.table, file.closing = None, False
        # A removed file that is still being read has its bytes nowhere else.
        if file.staged and not (file.readers and file.new_bytes):
            staged, file.staged = file.staged, None
            is_stored = not file.new_bytes and not file.failed and staged.is_local
            self.jobs.start_soon(self._put_away, staged, inode.entry.object if is_stored else None)
        if not file.readers:
            lease.unpin(*file.pins)
            inode.file = None
            self._inodes.let_go(inode)

    async def _put_away(self, staged: StagedFile, object_id: ObjectId | None) -> None:
        engine = self._backend.engine
        stored = None
        staged.rest()
        if object_id and not engine.has_local_store:
            with suppress(ClonefsError):
                stored = await self._reads.stored(object_id)

        def cache_and_remove() -> None:
            if stored:
                engine.reader.adopt(stored, staged.path)
            # What a failing disk will not let go of goes with the workspace.
            with suppress(OSError):
                staged.discard()

        await trio.to_thread.run_sync(cache_and_remove, limiter=self._adoptions)

    # For commands

    async def settle(self) -> None:
        """Return once every file that has been closed is stored."""
        files = [inode.file for inode in self._changing if inode.file]
        with trio.move_on_after(_RELEASE_SECONDS):
            await _until(lambda: not any(file.closing and file.writers for file in files))
        await _until(lambda: not any(file.jobs for file in files))

    def being_written(self) -> list[tuple[ItemId, Parts]]:
        places = (inode.place() for inode in self._changing if inode.file and inode.file.writers)
        return [(place.item, place.path) for place in places if place]

    async def prepare_to_end(self) -> None:
        """While releases can still arrive, learn which closes were only those of a duplicate."""
        files = [inode.file for inode in self._changing if inode.file and inode.file.closing]
        await self.settle()
        for file in files:
            file.closing = False

    async def abandon(self) -> None:
        """The mount has ended under files that are still open, or whose release it has cut off."""
        for inode in list(self._changing):
            if (file := inode.file) and file.closing:
                with suppress(FUSEError):
                    await self._storer.store(inode, file)
            elif file and file.writers and file.new_bytes and inode.place():
                await self._storer.give_up(
                    inode, file, Refused("the mount ended while it was open"), keep=True
                )


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await trio.sleep(0.002)
