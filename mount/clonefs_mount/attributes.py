"""`chmod`, `chown`, `utimens`, `truncate` and extended attributes."""

import errno
import os
import time
from collections.abc import Callable

from msgspec.structs import replace
from pyfuse3 import ENOATTR, EntryAttributes, FUSEError, SetattrFields

from clonefs.catalog.entry import Attributes
from clonefs.catalog.transaction import Actor
from clonefs.errors import TooLarge
from clonefs.tables import operations, permissions
from clonefs_mount.backend import Backend
from clonefs_mount.files import Files
from clonefs_mount.inodes import Inode, Inodes

#: Any other extended attribute is clonefs's own, and stays out of sight.
_NAMESPACES = (b"user.", b"trusted.", b"security.", permissions.ACCESS_ACL, permissions.DEFAULT_ACL)
_LATEST = 2**63 - 1


def get_xattr(inode: Inode, name: bytes) -> bytes:
    value = permissions.get_xattr(inode.entry.attributes, name)
    if value is None or not name.startswith(_NAMESPACES):
        raise FUSEError(ENOATTR)
    return value


def list_xattrs(inode: Inode, uid: int) -> list[bytes]:
    names = (name for name, _ in inode.entry.attributes.xattrs if name.startswith(_NAMESPACES))
    return [name for name in names if uid == 0 or not name.startswith(b"trusted.")]


class AttributeSetter:
    def __init__(self, backend: Backend, inodes: Inodes, files: Files) -> None:
        self._backend, self._inodes, self._files = backend, inodes, files

    async def set(
        self, inode: Inode, wanted: EntryAttributes, fields: SetattrFields, caller: Actor, thread: int
    ) -> None:
        mtime, atime = (
            max(-_LATEST, min(given, _LATEST)) for given in (wanted.st_mtime_ns, wanted.st_atime_ns)
        )

        def change(attributes: Attributes) -> Attributes:
            if fields.update_mode:
                attributes = permissions.with_mode(attributes, wanted.st_mode)
            return replace(
                attributes,
                uid=wanted.st_uid if fields.update_uid else attributes.uid,
                gid=wanted.st_gid if fields.update_gid else attributes.gid,
                mtime=mtime if fields.update_mtime else attributes.mtime,
                atime=atime if fields.update_atime else attributes.atime,
            )

        rights = fields.update_mode or fields.update_uid or fields.update_gid
        if fields.update_size:
            await self._resize(inode, wanted.st_size, change, caller, thread)
        elif rights or change(inode.entry.attributes) != inode.entry.attributes:
            await self._change(inode, change, caller, only_times=not rights)
        # Otherwise the kernel is writing back times that it only holds, as after a rename or a link.

    async def _resize(
        self, inode: Inode, size: int, change: Callable[[Attributes], Attributes], caller: Actor, thread: int
    ) -> None:
        is_open = bool(inode.file and inode.file.writers and not inode.file.closing)
        await self._files.open_to_write(inode, os.O_WRONLY, caller, thread)
        try:
            await self._files.truncate(inode, size)
            inode.set_attributes(change(inode.entry.attributes))
            if not is_open:
                await self._files.flush(inode, sync=True)
        finally:
            self._files.release(inode, writable=True)

    async def set_xattr(self, inode: Inode, name: bytes, value: bytes | None, caller: Actor) -> None:
        if not name.startswith(_NAMESPACES):
            raise FUSEError(errno.EOPNOTSUPP)
        if value is None and permissions.get_xattr(inode.entry.attributes, name) is None:
            if name.startswith(b"system."):
                return
            raise FUSEError(ENOATTR)
        try:
            await self._change(
                inode, lambda old: permissions.set_xattr(old, name, value), caller, only_times=False
            )
        except TooLarge as error:
            raise FUSEError(errno.ENOSPC) from error

    async def _change(
        self, inode: Inode, change: Callable[[Attributes], Attributes], caller: Actor, *, only_times: bool
    ) -> None:
        def stamped(attributes: Attributes) -> Attributes:
            return replace(change(attributes), ctime=time.time_ns())

        file = inode.file
        if inode.unlinked or (file and inode.place() is None):
            inode.set_attributes(stamped(inode.entry.attributes))
        elif file and (file.is_pending or (file.writers and only_times)):
            # It goes with the bytes: the new mtime must never show on the old ones.
            inode.set_attributes(stamped(inode.entry.attributes))
            file.new_attributes = True
        else:
            async with self._backend.names.shared():
                location = inode.location()
                if not (location.path or only_times):
                    # Unmarked, so that the follower looks again at what the table's grants open inside it.
                    caller = replace(caller, source=0)
                changed = await self._backend.write(
                    lambda txn: operations.change_attributes(txn, location, stamped), caller
                )
                # A file keeps its own mtime: if another host's differs, the follower replaces the inode.
                inode.set_attributes(changed if inode.directory else stamped(inode.entry.attributes))
                if not location.path:
                    self._inodes.distrust_aliases()
