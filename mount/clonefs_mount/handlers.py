"""The kernel's requests. Each handler only translates."""

import errno
import os
import stat
from collections.abc import Sequence

import pyfuse3
import trio
from msgspec.structs import replace
from pyfuse3 import (
    EntryAttributes,
    FileInfo,
    FUSEError,
    ReaddirToken,
    RequestContext,
    SetattrFields,
    StatvfsData,
)

from clonefs.catalog import items
from clonefs.tables.names import MAX_NAME_BYTES
from clonefs_mount import attributes
from clonefs_mount.attributes import AttributeSetter
from clonefs_mount.backend import Backend
from clonefs_mount.browsing import Browser, decoded
from clonefs_mount.failures import answering
from clonefs_mount.files import Files
from clonefs_mount.inodes import Inode, Inodes
from clonefs_mount.naming import Namer, new_entry
from clonefs_mount.reads import Reads

_BLOCK = 4096
#: What `df` shows as free on S3, which has no limit.
_BUCKET_FREE_BYTES = 1 << 50


def _handle(inode: Inode, *, writable: bool) -> FileInfo:
    return FileInfo(fh=inode.number << 1 | writable, keep_cache=True)


class Handlers(pyfuse3.Operations):
    supports_dot_lookup = False
    enable_writeback_cache = True
    enable_acl = True

    def __init__(
        self, backend: Backend, inodes: Inodes, browser: Browser, namer: Namer, files: Files, reads: Reads
    ) -> None:
        self._backend, self._inodes, self._browser = backend, inodes, browser
        self._namer, self._files, self._reads = namer, files, reads
        self._setter = AttributeSetter(backend, inodes, files)
        self._inode = inodes.by_number.__getitem__
        self._caller = backend.caller

    # Looking

    @answering
    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        return await self._browser.lookup(self._inode(parent_inode), decoded(name))

    @answering
    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for number, count in inode_list:
            self._inodes.forget(self._inode(number), count)

    @answering
    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        found = self._inode(inode)
        if found.parent is None and not (found.unlinked or found.file or found.directory):
            raise FUSEError(errno.ESTALE)
        return found.stat()

    @answering
    async def readlink(self, inode: int, ctx: RequestContext) -> bytes:
        return self._inode(inode).entry.target or b""

    @answering
    async def opendir(self, inode: int, ctx: RequestContext) -> int:
        return self._browser.open(self._inode(inode))

    @answering
    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        await self._browser.read(fh, start_id, token)

    @answering
    async def releasedir(self, fh: int) -> None:
        self._browser.close(fh)

    async def fsyncdir(self, fh: int, datasync: bool) -> None:
        """Every change to a directory is durable when its call returns."""

    @answering
    async def statfs(self, ctx: RequestContext) -> StatvfsData:
        engine, free = self._backend.engine, _BUCKET_FREE_BYTES
        if engine.has_local_store:
            disk = await trio.to_thread.run_sync(os.statvfs, engine.store.url)
            free = disk.f_bavail * disk.f_frsize
        shown = StatvfsData()
        shown.f_bsize = shown.f_frsize = _BLOCK
        shown.f_bfree = shown.f_bavail = free // _BLOCK
        shown.f_blocks = shown.f_bfree + -(-await self._backend.read(items.logical_bytes) // _BLOCK)
        shown.f_namemax = MAX_NAME_BYTES
        return shown

    # Names

    @answering
    async def mkdir(self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext) -> EntryAttributes:
        return await self._make(parent_inode, name, mode, ctx)

    @answering
    async def mknod(
        self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(parent_inode, name, mode, ctx, device=rdev)

    @answering
    async def symlink(
        self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(parent_inode, name, stat.S_IFLNK | 0o777, ctx, target=target)

    async def _make(
        self, number: int, name: bytes, mode: int, ctx: RequestContext, **more: object
    ) -> EntryAttributes:
        parent, caller = self._inode(number), self._caller(ctx)
        entry = replace(new_entry(parent, decoded(name), mode, caller), **more)
        return (await self._namer.claim(parent, entry, caller)).hand_out()

    @answering
    async def link(
        self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        source, parent = self._inode(inode), self._inode(new_parent_inode)
        return await self._namer.link(source, parent, decoded(new_name), self._caller(ctx))

    @answering
    async def unlink(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._namer.remove(
            self._inode(parent_inode), decoded(name), self._caller(ctx), is_directory=False
        )

    @answering
    async def rmdir(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._namer.remove(
            self._inode(parent_inode), decoded(name), self._caller(ctx), is_directory=True
        )

    @answering
    async def rename(
        self,
        parent_inode_old: int,
        name_old: bytes,
        parent_inode_new: int,
        name_new: bytes,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        old, new = self._inode(parent_inode_old), self._inode(parent_inode_new)
        await self._namer.rename(old, decoded(name_old), new, decoded(name_new), flags, self._caller(ctx))

    # Attributes

    @answering
    async def setattr(
        self, inode: int, attr: EntryAttributes, fields: SetattrFields, fh: int | None, ctx: RequestContext
    ) -> EntryAttributes:
        found = self._inode(inode)
        await self._setter.set(found, attr, fields, self._caller(ctx), ctx.pid)
        return found.stat()

    @answering
    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        return attributes.get_xattr(self._inode(inode), name)

    @answering
    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[bytes]:
        return attributes.list_xattrs(self._inode(inode), ctx.uid)

    @answering
    async def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        await self._setter.set_xattr(self._inode(inode), name, value, self._caller(ctx))

    @answering
    async def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._setter.set_xattr(self._inode(inode), name, None, self._caller(ctx))

    # Open files

    @answering
    async def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        inode = await self._namer.create(
            self._inode(parent_inode), decoded(name), mode, flags, self._caller(ctx)
        )
        return _handle(inode, writable=True), inode.hand_out()

    @answering
    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        found = self._inode(inode)
        if writable := bool(flags & (os.O_ACCMODE | os.O_TRUNC)):
            await self._files.open_to_write(found, flags, self._caller(ctx), ctx.pid)
        else:
            await self._files.open_to_read(found, ctx.pid)
        return _handle(found, writable=writable)

    @answering
    async def read(self, fh: int, off: int, size: int) -> bytes:
        # pyfuse3 takes any buffer.
        return await self._reads.read(self._inode(fh >> 1), off, size)  # type: ignore[return-value]

    @answering
    async def write(self, fh: int, off: int, buf: bytes) -> int:
        await self._files.write(self._inode(fh >> 1), off, buf)
        return len(buf)

    @answering
    async def copy_file_range(self, source: int, start: int, target: int, offset: int, size: int) -> int:
        return await self._files.share(
            self._inode(source >> 1), start, self._inode(target >> 1), offset, size
        )

    @answering
    async def flush(self, fh: int) -> None:
        if fh & 1:
            await self._files.flush(self._inode(fh >> 1), sync=False)

    @answering
    async def fsync(self, fh: int, datasync: bool) -> None:
        await self._files.flush(self._inode(fh >> 1), sync=True)

    @answering
    async def release(self, fh: int) -> None:
        self._files.release(self._inode(fh >> 1), writable=bool(fh & 1))
