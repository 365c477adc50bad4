"""Reading an open file, from wherever its bytes are."""

import errno
from concurrent.futures import Future
from threading import Lock

import trio
from cachetools import LRUCache
from pyfuse3 import FUSEError

from clonefs.catalog import objects
from clonefs.catalog.entry import Parts
from clonefs.catalog.values import ObjectId, StoredObject
from clonefs.files.reader import Place
from clonefs.tables import locations, reading
from clonefs.tables.locations import Location
from clonefs_mount.backend import Backend, result_of
from clonefs_mount.inodes import Inode
from clonefs_mount.open_file import OpenFile
from clonefs_mount.places import DeltaPath

_OBJECT_ROW_BYTES = 32 << 20


def _weight(stored: StoredObject) -> int:
    return min(400 + len(stored.content.checksums) + len(stored.content.layout), _OBJECT_ROW_BYTES)


class Reads:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rows: LRUCache[ObjectId, StoredObject] = LRUCache(_OBJECT_ROW_BYTES, _weight)
        # The planner's thread adds the rows that it looks up.
        self._rows_lock = Lock()

    async def stored(self, object_id: ObjectId) -> StoredObject:
        with self._rows_lock:
            found = self._rows.get(object_id)
        return found or await self.require_kept(object_id)

    async def require_kept(self, object_id: ObjectId) -> StoredObject:
        """The object's row as the catalog has it now. Raises `Collected`."""
        found = (await self._backend.peek(lambda snap: objects.load(snap, [object_id])))[object_id]
        self.remember(found)
        return found

    def remember(self, stored: StoredObject) -> None:
        with self._rows_lock:
            self._rows[stored.id] = stored

    async def read(self, inode: Inode, offset: int, size: int) -> bytes | memoryview:
        file = inode.file
        assert file is not None
        while True:
            if file.failed:
                raise FUSEError(errno.EIO)
            staged = file.staged
            if staged and (origin := staged.origin) is None:
                return staged.read(offset, size)
            wanted, end = (
                (origin.id, staged.size) if staged and origin else (inode.entry.object, inode.entry.size)
            )
            if offset >= end:
                return b""
            if wanted is None:
                return (await self._generated(inode, file))[offset : offset + size]
            if file.source and file.source[0] == wanted:
                answer = file.source[1].request(offset, min(size, end - offset))
                return await result_of(answer) if isinstance(answer, Future) else answer
            # The file may change while its row is looked up, hence the loop.
            stored = await self.stored(wanted)
            if not file.source or file.source[0] != wanted:
                file.source = wanted, self._backend.engine.open_object(stored, self._place(inode))

    async def _generated(self, inode: Inode, file: OpenFile) -> bytes:
        if file.generated is None:
            where = inode.where()
            assert isinstance(where, DeltaPath)
            file.generated = await trio.to_thread.run_sync(where.view.generated, where.path)
        return file.generated

    def _place(self, inode: Inode) -> Place | None:
        """Where the file stands in its table, so that the planner can read on into its neighbours."""
        if (where := inode.place()) is None:
            return None
        # The Delta view puts one directory before each file's path in its table.
        table, path = (
            (Location(where.item), where.path[1:]) if isinstance(where, DeltaPath) else (where, where.path)
        )
        engine, view = self._backend.engine, self._backend.view

        def following(after: Parts, count: int) -> list[tuple[Parts, StoredObject]]:
            found = engine.read(
                lambda snap: reading.following(snap, locations.root_of(snap, table), after, count), view
            )
            for _, stored in found:
                self.remember(stored)
            return found

        return Place((table.item, table.version and table.version.id), path, following)
