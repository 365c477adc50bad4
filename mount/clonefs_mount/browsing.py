"""`lookup` and `readdir`."""

import errno
import itertools
import time
from collections import deque
from contextlib import suppress

import pyfuse3
import trio
from msgspec import Struct, field
from pyfuse3 import EntryAttributes, FUSEError, ReaddirToken

from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Snapshot
from clonefs.errors import ClonefsError, InvalidInput, NotFound
from clonefs.tables import names, reading
from clonefs.tables.locations import Found, Location
from clonefs_mount import places
from clonefs_mount.backend import Backend
from clonefs_mount.follower import Follower
from clonefs_mount.inodes import Inode, Inodes

_ALIAS_SECONDS = 1.0
#: Offsets 1 and 2 come after `.` and `..`.
_FIRST_COOKIE = 3


class _Listing(Struct):
    """An open directory, and the entries that were read ahead for it."""

    inode: Inode
    ahead: deque[Found] = field(default_factory=deque)
    after: str | None = None
    epoch: int = 0
    is_last: bool = False


def decoded(name: bytes) -> str:
    text = name.decode(errors="surrogateescape")
    names.check_file_name(text)
    return text


class Browser:
    def __init__(self, backend: Backend, inodes: Inodes, follower: Follower) -> None:
        self._backend, self._inodes, self._follower = backend, inodes, follower
        self._listings: dict[int, _Listing] = {}
        self._handles = itertools.count(1)

    async def lookup(self, parent: Inode, name: str) -> EntryAttributes:
        known = parent.inside.children.get(name)
        if known and self._inodes.aliases.get(known, float("inf")) > time.monotonic():
            return known.hand_out()
        is_alias = "@" in name and len(list(parent.ancestry())) == 3
        if is_alias and not self._backend.is_private:
            await trio.to_thread.run_sync(self._prepare_version, (*parent.path().split("/"), name))
        async with self._backend.names.shared():
            where = parent.where()
            [found], behind = await self._follower.read(
                lambda snap: places.find(snap, where, [name]), brief=isinstance(where, Location)
            )
            if is_alias and (known := parent.inside.children.get(name)):
                if found and known.is_same(found):
                    known.set_entry(found.entry)
                else:
                    self._inodes.detach(known)
            if inode := self._inodes.child(parent, found) if found else None:
                inode.lookups += 1
        try:
            if found and found.version:
                await trio.to_thread.run_sync(reading.wait_for_journal, self._backend.engine)
            if behind:
                await self._follower.catch_up()
        except BaseException:
            if inode:
                self._inodes.forget(inode, 1)
            raise
        if inode is None:
            raise FUSEError(errno.ENOENT)
        if inode in self._inodes.aliases:
            self._inodes.aliases[inode] = time.monotonic() + _ALIAS_SECONDS
        return inode.stat()

    def _prepare_version(self, path: Parts) -> None:
        engine = self._backend.engine
        with suppress(NotFound, InvalidInput):
            reading.prepare(engine, names.of_path(path, engine.now()))

    def open(self, inode: Inode) -> int:
        inode.where()
        handle = next(self._handles)
        self._listings[handle] = _Listing(inode)
        return handle

    def close(self, handle: int) -> None:
        del self._listings[handle]

    async def read(self, handle: int, offset: int, token: ReaddirToken) -> None:
        """An offset stands for a name, so that changes around it neither skip nor repeat an entry."""
        listing = self._listings[handle]
        inode, directory = listing.inode, listing.inode.inside
        dots = [(b".", inode), (b"..", inode.parent or inode)]
        for number, (dot, meant) in list(enumerate(dots, 1))[offset:]:
            if not pyfuse3.readdir_reply(token, dot, meant.stat(), number):
                return
        if offset - _FIRST_COOKIE >= len(directory.cookies):
            return
        after = directory.cookies[offset - _FIRST_COOKIE] if offset >= _FIRST_COOKIE else ""
        # Also for what was read ahead: the follower would miss an inode made while it compares the others.
        async with self._backend.names.shared():
            current = offset > 0 and (listing.after, listing.epoch) == (after, directory.epoch)
            is_at_hand = current and (listing.ahead or listing.is_last)
            behind = not is_at_hand and await self._read_ahead(listing, after)
            self._give(listing, token)
        if behind:
            # The entries are counted as handed out, so the reply must go.
            with suppress(ClonefsError):
                await self._follower.catch_up()

    async def _read_ahead(self, listing: _Listing, after: str) -> bool:
        def page(snap: Snapshot) -> tuple[list[Found], bool]:
            try:
                return places.page(snap, where, after) if where else ([], True)
            except NotFound:
                return [], True

        where, directory = listing.inode.place(), listing.inode.inside
        # Before the query: a file that is stored meanwhile may be missing from its snapshot.
        unstored = [Found(directory.children[name].entry) for name in directory.unstored]
        listing.after, listing.epoch = after, directory.epoch
        (found, listing.is_last), behind = await self._follower.read(page)
        if unstored:
            listed = {each.entry.name for each in found}
            unstored = [
                each for each in unstored if each.entry.name > after and each.entry.name not in listed
            ]
            if not listing.is_last:
                unstored = [each for each in unstored if each.entry.name < found[-1].entry.name]
            found = sorted(found + unstored, key=lambda each: each.entry.name)
        listing.ahead = deque(found)
        return behind

    def _give(self, listing: _Listing, token: ReaddirToken) -> None:
        cookies = listing.inode.inside.cookies
        while listing.ahead:
            name = listing.ahead[0].entry.name
            child = self._inodes.child(listing.inode, listing.ahead[0])
            if child.cookie >= len(cookies) or cookies[child.cookie] != name:
                child.cookie = len(cookies)
                cookies.append(name)
            if not pyfuse3.readdir_reply(token, name.encode(), child.stat(), child.cookie + _FIRST_COOKIE):
                self._inodes.let_go(child)
                return
            child.lookups += 1
            listing.after = name
            listing.ahead.popleft()
