"""The inodes that the kernel knows. They follow renames, and what they say is this mount's truth."""

import errno
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace
from pyfuse3 import ROOT_INODE, EntryAttributes, FUSEError

from clonefs.catalog.entry import Attributes, Entry
from clonefs.catalog.values import ItemId
from clonefs.catalog.versions import Version
from clonefs.errors import ReadOnly
from clonefs.tables.locations import Found, Location
from clonefs.tables.names import DELTA_SUFFIX
from clonefs_mount.backend import Backend
from clonefs_mount.places import DeltaPath, Where

if TYPE_CHECKING:
    from clonefs.delta.view import DeltaView
    from clonefs_mount.open_file import OpenFile

#: The kernel keeps what it has until we invalidate it.
_FOREVER = 365 * 86_400
_BLOCK_SIZE = 1 << 20


class Directory(Struct, eq=False):
    #: For a database, schema or table, and for a table's `@…`, which also has a version or a Delta view.
    item: ItemId | None = None
    version: Version | None = None
    delta: "DeltaView | None" = None
    children: "dict[str, Inode]" = {}
    #: The children that the catalog does not have yet.
    unstored: set[str] = set()
    #: Every name that a listing has given, by its offset. The kernel resumes at offsets of any open handle.
    cookies: list[str] = []
    #: Moves on whenever entries that were read ahead may be out of date.
    epoch: int = 0

    @property
    def is_alias(self) -> bool:
        return self.version is not None or self.delta is not None


class Inode(Struct, eq=False, gc=False):
    number: int
    entry: Entry
    #: `None` once the name is gone, or has come to mean something else.
    parent: "Inode | None" = None
    directory: Directory | None = None
    file: "OpenFile | None" = None
    lookups: int = 0
    cookie: int = 0
    #: The process that last wrote it through this mount.
    writer: int = 0
    #: The kernel removed the name itself, so no path can lead here by mistake.
    unlinked: bool = False

    @property
    def inside(self) -> Directory:
        if self.directory is None:
            raise FUSEError(errno.ENOTDIR)
        return self.directory

    @property
    def is_stored(self) -> bool:
        """Whether the catalog has an entry for it."""
        return self.parent is not None and self.entry.name not in self.parent.inside.unstored

    def is_same(self, found: Found) -> bool:
        """Whether this inode can go on standing for `found`."""
        if (directory := self.directory) is not None:
            same_version = (directory.version and directory.version.id) == (
                found.version and found.version.id
            )
            return found.entry.is_directory and directory.item == found.item and same_version
        # With the writeback cache the kernel trusts its own size and mtime, whatever we tell it later.
        return (
            self.entry.has_content_of(found.entry)
            and self.entry.attributes.mtime == found.entry.attributes.mtime
        )

    def set_attributes(self, attributes: Attributes) -> None:
        self.set_entry(replace(self.entry, attributes=attributes))

    def set_entry(self, entry: Entry) -> None:
        self.entry = entry if entry.name == self.entry.name else replace(entry, name=self.entry.name)
        if self.parent:
            self.parent.inside.epoch += 1

    def ancestry(self) -> Iterator["Inode"]:
        inode: Inode | None = self
        while inode is not None:
            yield inode
            inode = inode.parent

    def path(self) -> str:
        return "/".join(inode.entry.name for inode in reversed(list(self.ancestry()))).lstrip("/")

    def place(self) -> Where | None:
        names: list[str] = []
        for inode in self.ancestry():
            if (top := inode.directory) is not None and top.item is not None:
                path = tuple(reversed(names))
                return (
                    DeltaPath(top.item, path, top.delta)
                    if top.delta
                    else Location(top.item, path, top.version)
                )
            names.append(inode.entry.name)
        return None

    def where(self) -> Where:
        if (place := self.place()) is None:
            # The kernel then walks the path again, and finds what is there now.
            raise FUSEError(errno.ESTALE)
        return place

    def location(self) -> Location:
        """For a change."""
        if isinstance(place := self.where(), DeltaPath):
            raise ReadOnly(
                f"{self.path()} is in a Delta view, which cannot change. Write to the table itself."
            )
        return place

    def stat(self) -> EntryAttributes:
        entry, shown = self.entry, EntryAttributes()
        attributes = entry.attributes
        size = self.file.staged.size if self.file and self.file.staged else entry.size
        shown.st_ino = self.number
        shown.st_mode = attributes.mode
        # For a directory, 1 tells `find` that the number of subdirectories is not known.
        shown.st_nlink = 0 if self.unlinked else 1
        shown.st_uid, shown.st_gid, shown.st_rdev = attributes.uid, attributes.gid, entry.device
        shown.st_size = len(entry.target) if entry.target else size
        shown.st_blksize, shown.st_blocks = _BLOCK_SIZE, -(-size // 512)
        shown.st_mtime_ns, shown.st_ctime_ns = attributes.mtime, attributes.ctime
        shown.st_atime_ns = attributes.mtime if attributes.atime is None else attributes.atime
        shown.attr_timeout = _FOREVER
        # What an `@…` means also changes with time alone.
        shown.entry_timeout = 0 if self.directory and self.directory.is_alias else _FOREVER
        return shown

    def hand_out(self) -> EntryAttributes:
        """For a reply that the kernel counts as a lookup."""
        self.lookups += 1
        return self.stat()


class Inodes:
    def __init__(self, backend: Backend, root: Found) -> None:
        self._backend = backend
        self._numbers = itertools.count(ROOT_INODE)
        self.by_number: dict[int, Inode] = {}
        self.by_item: dict[ItemId, Inode] = {}
        #: Each `@…` directory, and the monotonic time until which its name need not be resolved again.
        self.aliases: dict[Inode, float] = {}
        self.root = self._new(root)
        self.root.lookups = 1

    def child(self, parent: Inode, found: Found) -> Inode:
        """The inode at `found`'s name, made if there is none."""
        if known := parent.inside.children.get(found.entry.name):
            return known
        # A table that was renamed from outside keeps its inode, and so its open files.
        moved = self.by_item.get(found.item) if found.item and "@" not in found.entry.name else None
        inode = moved or self._new(found)
        self.detach(inode)
        inode.entry, inode.parent = found.entry, parent
        parent.inside.children[found.entry.name] = inode
        return inode

    def add(self, parent: Inode, found: Found) -> Inode:
        """The inode for a name that this mount has just made."""
        if outdated := parent.inside.children.get(found.entry.name):
            self.detach(outdated)
        if found.item and (dropped := self.by_item.get(found.item)):
            self.unlink(dropped)
        parent.inside.epoch += 1
        return self.child(parent, found)

    def _new(self, found: Found) -> Inode:
        inode = Inode(next(self._numbers), found.entry)
        self.by_number[inode.number] = inode
        if found.entry.is_directory:
            inode.directory = directory = Directory(found.item, found.version)
            if found.version:
                self._backend.engine.lease.pin(found.version.root)
            elif found.item and found.entry.name.endswith(DELTA_SUFFIX):
                from clonefs.delta.view import DeltaView

                directory.delta = DeltaView(self._backend.engine, found.item, self._backend.view)
            if directory.is_alias:
                self.aliases[inode] = 0.0
            elif found.item:
                self.by_item[found.item] = inode
        return inode

    def move(self, inode: Inode, parent: Inode, found: Found) -> None:
        """Put a detached inode at the name that a rename gave it."""
        inode.parent = parent
        attributes = replace(inode.entry.attributes, ctime=found.entry.attributes.ctime)
        inode.entry = (
            found.entry if found.item else replace(inode.entry, name=found.entry.name, attributes=attributes)
        )
        parent.inside.children[found.entry.name] = inode
        parent.inside.epoch += 1
        if found.item and found.item != inode.inside.item:
            # It took the name of a removed table, and goes on as that one.
            self._disown(inode)
            inode.inside.item, self.by_item[found.item] = found.item, inode

    def detach(self, inode: Inode) -> None:
        if parent := inode.parent:
            del parent.inside.children[inode.entry.name]
            parent.inside.unstored.discard(inode.entry.name)
            parent.inside.epoch += 1
            inode.parent = None

    def unlink(self, inode: Inode) -> None:
        self.detach(inode)
        self._disown(inode)
        inode.unlinked = True

    def distrust_aliases(self) -> None:
        """After this mount has renamed, removed or changed the permissions of a table."""
        self.aliases = dict.fromkeys(self.aliases, 0.0)

    def _disown(self, inode: Inode) -> None:
        if (directory := inode.directory) and directory.item and self.by_item.get(directory.item) is inode:
            del self.by_item[directory.item]
            directory.item = None

    def forget(self, inode: Inode, lookups: int) -> None:
        inode.lookups -= lookups
        self.let_go(inode)

    def let_go(self, inode: Inode | None) -> None:
        """Drop an inode that nothing needs any more, and then the parents that only it needed."""
        while inode and not (inode.lookups or inode.file or (inode.directory and inode.directory.children)):
            if self.by_number.pop(inode.number, None) is None:
                return
            parent, inode.parent = inode.parent, None
            if parent:
                del parent.inside.children[inode.entry.name]
            self._disown(inode)
            if self.aliases.pop(inode, None) is not None and (version := inode.inside.version):
                self._backend.engine.lease.unpin(version.root)
            inode = parent
