"""Calls that make, remove or move names."""

import errno
import os
import stat
import time

import pyfuse3
from msgspec.structs import replace
from pyfuse3 import EntryAttributes, FUSEError

from clonefs.catalog.entry import Entry
from clonefs.catalog.transaction import Actor, Snapshot, Transaction
from clonefs.errors import Collected, NotEmpty, Refused
from clonefs.tables import locations, names, operations, permissions
from clonefs.tables.locations import Found
from clonefs_mount.backend import Backend
from clonefs_mount.files import Files, outlast
from clonefs_mount.follower import Follower
from clonefs_mount.inodes import Inode, Inodes
from clonefs_mount.kernel import KernelCaches


def new_entry(parent: Inode, name: str, mode: int, caller: Actor) -> Entry:
    now = time.time_ns()
    return Entry(
        name, permissions.for_new(parent.entry.attributes, mode, caller.uid, caller.gid, caller.umask, now)
    )


class Namer:
    def __init__(
        self, backend: Backend, inodes: Inodes, files: Files, follower: Follower, kernel: KernelCaches
    ) -> None:
        self._follower = follower
        self._backend, self._inodes, self._files, self._kernel = backend, inodes, files, kernel

    async def claim(self, parent: Inode, entry: Entry, caller: Actor) -> Inode:
        """Make a name in the catalog at once, so that of two hosts only one gets it."""
        async with self._backend.names.shared():
            directory, now = parent.location(), time.time_ns()
            found = await self._backend.write(
                lambda txn: operations.create(txn, directory, entry, mtime=now), caller
            )
            return self._added(parent, found, caller, now)

    async def create(self, parent: Inode, name: str, mode: int, flags: int, caller: Actor) -> Inode:
        """A new file, open for writing. Unless exclusive, only this mount has it until it is closed."""

        def check(snap: Snapshot) -> None:
            operations.writable_table(snap, directory)
            names.check_path((*directory.path, name))

        entry, directory = (
            new_entry(parent, name, stat.S_IFREG | stat.S_IMODE(mode), caller),
            parent.location(),
        )
        if flags & os.O_EXCL and not self._backend.is_private:
            inode = await self.claim(parent, entry, caller)
        else:
            async with self._backend.names.shared():
                await self._backend.peek(check)
                parent.location()
                inode = self._added(parent, Found(entry), caller, entry.attributes.mtime)
                parent.inside.unstored.add(name)
        self._files.begin_new(inode, directory.item, caller)
        return inode

    def _added(self, parent: Inode, found: Found, caller: Actor, now: int) -> Inode:
        inode = self._inodes.add(parent, found)
        inode.writer = caller.process
        self._note_change(parent, found.item is not None, now)
        return inode

    def _note_change(self, directory: Inode, of_item: bool, now: int) -> None:
        if of_item:
            self._inodes.distrust_aliases()
        else:
            directory.set_attributes(replace(directory.entry.attributes, mtime=now, ctime=now))

    async def link(self, source: Inode, parent: Inode, name: str, caller: Actor) -> EntryAttributes:
        """A reflink: the new name gets an inode of its own."""
        if source.file and source.file.writers:
            # The kernel does not write out the source's pages by itself.
            await self._kernel.drop_contents([source])
        await self._files.wait_until_stored(source, even_if_open=True)
        source.where()
        if source.entry.size and source.entry.object is None:
            raise FUSEError(errno.EXDEV)
        attributes = replace(source.entry.attributes, ctime=time.time_ns())
        try:
            return (
                await self.claim(parent, replace(source.entry, name=name, attributes=attributes), caller)
            ).hand_out()
        except Collected as error:
            raise FUSEError(errno.ESTALE) from error

    async def remove(self, parent: Inode, name: str, caller: Actor, *, is_directory: bool) -> None:
        if (inode := parent.inside.children.get(name)) and not is_directory:
            await outlast(inode.entry.attributes.mtime)
        async with self._backend.names.exclusive():
            inode, directory, now = parent.inside.children.get(name), parent.location(), time.time_ns()
            _require_no_unstored(inode)
            own = inode is not None and inode.writer == caller.process
            is_item = bool(inode and inode.directory and inode.directory.item)
            if inode is None or inode.is_stored:
                removed = await self._backend.write(
                    lambda txn: operations.remove(
                        txn, directory, name, is_directory=is_directory, own=own, mtime=now
                    ),
                    caller,
                )
                if not removed and inode:
                    inode.inside.epoch += 1
                    await self._kernel.drop_contents([inode])
                    raise Refused(
                        f"{inode.path()} is protected, so its last whole version has been put back."
                    )
            if inode:
                self._inodes.unlink(inode)
                self._inodes.let_go(inode)
            self._note_change(parent, is_item, now)

    async def rename(
        self, parent: Inode, name: str, new_parent: Inode, new_name: str, flags: int, caller: Actor
    ) -> None:
        exchange = bool(flags & pyfuse3.RENAME_EXCHANGE)
        if flags & ~(pyfuse3.RENAME_EXCHANGE | pyfuse3.RENAME_NOREPLACE):
            raise FUSEError(errno.EINVAL)
        for directory, moving in ((parent, name), (new_parent, new_name))[: 1 + exchange]:
            if inode := directory.inside.children.get(moving):
                await self._files.wait_until_stored(inode, even_if_open=not inode.is_stored)
        async with self._backend.names.exclusive():
            source, target, now = (parent.location(), name), (new_parent.location(), new_name), time.time_ns()
            inode, taken = parent.inside.children.get(name), new_parent.inside.children.get(new_name)
            if inode is None or (exchange and taken is None):
                raise FUSEError(errno.ESTALE)
            if not exchange:
                _require_no_unstored(taken)
            own = taken is not None and taken.writer == caller.process
            replacing = not flags & pyfuse3.RENAME_NOREPLACE

            def work(txn: Transaction) -> tuple[Found, Found | None]:
                found = operations.rename(
                    txn, source, target, replacing=replacing, exchange=exchange, own=own, mtime=now
                )
                return found, locations.lookup(txn, *source) if exchange else None

            found, swapped = await self._backend.write(work, caller)
            self._inodes.detach(inode)
            if taken and swapped:
                self._inodes.detach(taken)
                self._inodes.move(taken, parent, swapped)
            elif taken:
                self._inodes.unlink(taken)
            self._inodes.move(inode, new_parent, found)
            for directory in {parent, new_parent}:
                self._note_change(directory, found.item is not None, now)
            if found.item is None and await self._backend.read(self._follower.is_behind):
                # The log has what others changed in there under its old path.
                self._follower.look_again(inode, taken)


def _require_no_unstored(inode: Inode | None) -> None:
    if inode and inode.directory and inode.directory.unstored:
        raise NotEmpty(f"{inode.path()} is not empty.")
