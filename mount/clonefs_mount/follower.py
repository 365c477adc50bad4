"""Following the transaction log, so that the inodes and the kernel show what others have changed."""

import itertools
from collections.abc import Callable
from typing import TypeVar

import trio
from msgspec import Struct

from clonefs.catalog import changelog
from clonefs.catalog.changelog import Changes
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import ROOT
from clonefs.catalog.transaction import Snapshot
from clonefs.errors import Collected, NotFound, Refused
from clonefs.tables import locations
from clonefs.tables.locations import Found, Location
from clonefs_mount import failures, places
from clonefs_mount.backend import Backend
from clonefs_mount.inodes import Inode, Inodes
from clonefs_mount.kernel import KernelCaches

T = TypeVar("T")
_POLL_SECONDS = 0.2
_POLLS_PER_SHRINK = 10


class _Findings(Struct):
    seq: int
    #: Directories whose listing may have changed.
    directories: list[Inode] = []
    #: Inodes that differ from what their names mean now.
    outdated: list[tuple[Inode, Found | None]] = []


class Follower:
    def __init__(self, backend: Backend, inodes: Inodes, kernel: KernelCaches, seq: int) -> None:
        self._backend, self._inodes, self._kernel = backend, inodes, kernel
        self._seq = backend.engine.lease.followed = seq
        #: Outdated, but with a write under way in or below them: the last close wins.
        self._deferred: set[Inode] = set()

    async def keep_following(self) -> None:
        for poll in itertools.count():
            await trio.sleep(_POLL_SECONDS)
            if poll % _POLLS_PER_SHRINK == 0:
                self._shrink_lost_versions()
            try:
                await self.catch_up()
            except Exception as error:
                failures.report("following the catalog", error)
                await trio.sleep(1)

    def _shrink_lost_versions(self) -> None:
        """Names that the kernel has only cached below a lost `@…` would pin its version for good."""
        for alias in self._inodes.aliases:
            if alias.parent is None and alias.inside.children:
                self._kernel.drop_names(alias, alias.inside.children)

    async def read(self, work: Callable[[Snapshot], T], *, brief: bool = False) -> tuple[T, bool]:
        """A query's result, and whether to `catch_up` before showing it, lest half a transaction show."""
        read = self._backend.peek if brief else self._backend.read
        return await read(lambda snap: (work(snap), self.is_behind(snap)))

    def is_behind(self, snap: Snapshot) -> bool:
        return self._news(snap).touched != {}

    def look_again(self, *inodes: Inode | None) -> None:
        self._deferred.update(filter(None, inodes))

    async def catch_up(self) -> None:
        backend = self._backend
        ready = any(not _is_being_written(inode) for inode in self._deferred)
        if not ready and await backend.newest_seq() == self._seq:
            return
        async with backend.names.exclusive():
            again = {inode for inode in self._deferred if not _is_being_written(inode)}
            findings = await backend.read(lambda snap: self._inspect(snap, again))
            self._deferred -= again
            gone: dict[Inode, list[str]] = {directory: [] for directory in findings.directories}
            for inode, found in findings.outdated:
                parent = inode.parent
                if self._update(inode, found) and parent:
                    gone.setdefault(parent, []).append(inode.entry.name)
            for directory in findings.directories:
                directory.inside.epoch += 1
            # Under the lock, so that nobody gets one table's new listing and then another's old one.
            await self._kernel.drop_contents(gone, attributes_of=(inode for inode, _ in findings.outdated))
            for directory, names in gone.items():
                self._kernel.drop_names(directory, names)
            self._seq = backend.engine.lease.followed = findings.seq

    def _update(self, inode: Inode, found: Found | None) -> bool:
        """Says whether the inode lost its name."""
        is_item = inode.directory is not None and inode.directory.item is not None
        same = found is not None and inode.is_same(found)
        if not is_item and not (same and inode.directory) and _is_being_written(inode):
            self._deferred.add(inode)
        elif found and same:
            inode.set_entry(found.entry)
        elif inode.parent:
            self._inodes.detach(inode)
            return True
        return False

    def _news(self, snap: Snapshot) -> Changes:
        if self._backend.is_private:
            return Changes(snap.volume.seq, {})
        return changelog.since(snap, self._seq, self._backend.source)

    def _inspect(self, snap: Snapshot, again: set[Inode]) -> _Findings:
        """In a thread. The loop may forget inodes meanwhile, so it works on copies of their dictionaries."""
        changes, by_item = self._news(snap), self._inodes.by_item.copy()
        aliases = list(self._inodes.aliases)
        touched = changes.touched
        if touched is None:
            touched = {
                item: {(), None} for item in (*by_item, *(alias.inside.item or ROOT for alias in aliases))
            }
        wanted: dict[Inode, set[Inode]] = {}
        findings = _Findings(changes.seq)
        for item, paths in touched.items():
            if (top := by_item.get(item)) is None:
                continue
            for path in paths:
                if path is not None or (top.parent is None and item != ROOT):
                    _want_path(wanted, top, path or ())
            if top in wanted and top.parent:
                wanted.setdefault(top.parent, set()).add(top)
        for alias in aliases:
            if None in touched.get(alias.inside.item or ROOT, ()):
                if parent := alias.parent:
                    wanted.setdefault(parent, set()).add(alias)
                if alias.inside.delta:
                    _want_all(wanted, alias)
        if ROOT in touched and (root := locations.describe(snap, Location(ROOT))):
            findings.outdated.append((self._inodes.root, root))
        for inode in again:
            if parent := inode.parent:
                wanted.setdefault(parent, set()).add(inode)
                _want_all(wanted, inode)
        findings.directories = list(wanted)
        for directory, children in wanted.items():
            findings.outdated += _compare(snap, directory, list(children))
        return findings


def _is_being_written(inode: Inode) -> bool:
    if inode.directory:
        return any(map(_is_being_written, inode.directory.children.values()))
    return inode.file is not None and inode.file.is_changing


def _want_path(wanted: dict[Inode, set[Inode]], inode: Inode, path: Parts) -> None:
    """Everything known on the way to `path`, and below it."""
    for name in path:
        if inode.directory is None:
            return
        known = wanted.setdefault(inode, set())
        if (child := inode.directory.children.get(name)) is None:
            return
        known.add(inode := child)
    _want_all(wanted, inode)


def _want_all(wanted: dict[Inode, set[Inode]], inode: Inode) -> None:
    if inode.directory:
        children = list(inode.directory.children.values())
        wanted.setdefault(inode, set()).update(children)
        for child in children:
            # The log names every table that changed, so the walk need not cross into one.
            if child.directory and child.directory.item is None:
                _want_all(wanted, child)


def _compare(snap: Snapshot, directory: Inode, children: list[Inode]) -> list[tuple[Inode, Found | None]]:
    found: list[Found | None] = [None] * len(children)
    try:
        if children and (place := directory.place()):
            found = places.find(snap, place, [child.entry.name for child in children])
    except (NotFound, Collected, Refused):
        pass
    return [
        (child, now)
        for child, now in zip(children, found, strict=True)
        if now is None or not child.is_same(now) or child.entry.attributes != now.entry.attributes
    ]
