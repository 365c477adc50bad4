"""From a staged file to an entry in the catalog, and what becomes of its bytes if that fails."""

import errno
import logging
from contextlib import suppress
from pathlib import Path

import trio
from pyfuse3 import FUSEError

from clonefs.catalog import objects
from clonefs.catalog.transaction import SHARED, Transaction
from clonefs.catalog.values import StoredObject
from clonefs.errors import ClonefsError, NotFound
from clonefs.files.upload import Uploads
from clonefs.tables import operations
from clonefs.tables.errnos import errno_of
from clonefs.tables.locations import Location
from clonefs_mount.backend import Backend
from clonefs_mount.inodes import Inode, Inodes
from clonefs_mount.kernel import KernelCaches
from clonefs_mount.open_file import OpenFile
from clonefs_mount.reads import Reads

log = logging.getLogger("clonefs")
_UPLOADS_AT_ONCE = 32


class Storer:
    def __init__(self, backend: Backend, inodes: Inodes, reads: Reads, kernel: KernelCaches) -> None:
        self._backend, self._inodes, self._reads, self._kernel = backend, inodes, reads, kernel
        self._uploads = trio.CapacityLimiter(_UPLOADS_AT_ONCE)
        self._failures: list[tuple[str, Path | None]] = []
        #: Once a `run` has ended, nobody wants the uploads that have not begun.
        self.is_discarding = False

    def failures(self) -> list[str]:
        """Why files were not stored, but for those whose kept bytes have been dealt with."""
        return [text for text, kept in self._failures if kept is None or kept.exists()]

    def hold(self, inode: Inode, file: OpenFile) -> None:
        """Pin the objects that the file reads now, in place of those that it read before."""
        origin = file.staged.origin if file.staged else None
        earlier, file.pins = file.pins, (inode.entry.object, origin.id if origin else None)
        self._backend.engine.lease.pin(*file.pins)
        self._backend.engine.lease.unpin(*earlier)

    async def fetch(self, file: OpenFile) -> None:
        """Make the staged bytes local. The caller holds the file's lock."""
        if file.staged and not file.staged.is_local:
            await trio.to_thread.run_sync(
                file.staged.fetch, self._backend.engine.reader.stream, limiter=self._uploads
            )

    async def store(self, inode: Inode, file: OpenFile) -> None:
        """Return once the store has the bytes and the catalog the entry."""
        async with file.lock:
            try:
                while file.is_pending and not (file.failed or inode.unlinked or self.is_discarding):
                    if inode.place() is None:
                        if file.new_bytes:
                            raise NotFound("its table or directory was removed or replaced while it was open")
                        break
                    await (self._store_bytes if file.new_bytes else self._store_attributes)(inode, file)
            except Exception as error:
                await self.give_up(inode, file, error, keep=True)
        if file.failed:
            with trio.move_on_after(1):
                await self._kernel.names_dropped()
            raise FUSEError(file.failed)

    async def _store_bytes(self, inode: Inode, file: OpenFile) -> None:
        staged = file.staged
        assert staged is not None
        if staged.whole_origin or not staged.size:
            await self._name(inode, file, Uploads(SHARED, [staged.whole_origin], [], {}))
            return
        await self.fetch(file)

        def commit(uploads: Uploads) -> None:
            trio.from_thread.run(self._name, inode, file, uploads)

        def upload() -> None:
            if not self.is_discarding:
                self._backend.engine.uploader.store([staged.path], commit)

        await trio.to_thread.run_sync(upload, limiter=self._uploads)

    async def _name(self, inode: Inode, file: OpenFile, uploads: Uploads) -> None:
        def put(txn: Transaction) -> StoredObject | None:
            [stored] = uploads.adopt(txn)
            # A file that was removed during its upload leaves only garbage.
            if isinstance(where, Location) and parent:
                entry = objects.entry_for(where.path[-1], attributes, stored)
                # The directory's time is that of the creation, or whatever it has been set to since.
                operations.put(txn, where, entry, own=own, mtime=parent.entry.attributes.mtime)
            return stored

        async with self._backend.names.shared():
            where, parent, attributes = inode.place(), inode.parent, inode.entry.attributes
            own = inode.writer == file.author.process
            stored = await self._backend.write(put, file.author)
            if where is None or parent is None:
                return
            if stored:
                self._reads.remember(stored)
            file.new_bytes, file.new_attributes = False, inode.entry.attributes is not attributes
            inode.writer = file.author.process
            inode.set_entry(objects.entry_for(inode.entry.name, inode.entry.attributes, stored))
            parent.inside.unstored.discard(inode.entry.name)
            self.hold(inode, file)

    async def _store_attributes(self, inode: Inode, file: OpenFile) -> None:
        async with self._backend.names.shared():
            attributes = inode.entry.attributes
            if isinstance(where := inode.place(), Location):
                with suppress(NotFound):
                    await self._backend.write(
                        lambda txn: operations.change_attributes(txn, where, lambda _: attributes),
                        file.author,
                    )
            file.new_attributes = inode.entry.attributes is not attributes

    async def give_up(self, inode: Inode, file: OpenFile, error: Exception, *, keep: bool) -> None:
        """Let the old file stand. Some writers ignore what `close` returns, so the bytes are kept."""
        code = errno_of(error)
        file.failed = code if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS) else errno.EIO
        path, parent, staged, kept = inode.path(), inode.parent, file.staged, None
        self._inodes.detach(inode)
        if parent:
            self._kernel.drop_names(parent, [inode.entry.name])
            await self._kernel.drop_contents([parent], attributes_of=[inode])
        text = f"{path} was not stored: {str(error).rstrip('.')}."
        if keep and file.new_bytes and staged and staged.is_local and staged.size:
            try:
                kept = await trio.to_thread.run_sync(staged.keep, path)
                text += f" Its bytes are kept in {kept}."
            except OSError as cause:
                text += f" Nor could its bytes be kept: {cause}."
        file.new_bytes = file.new_attributes = False
        self._failures.append((text, kept))
        log.error("%s", text, exc_info=None if isinstance(error, ClonefsError | OSError) else error)
