"""An open volume: its catalog, store, journal, lease and cache, and how a command uses them together."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, TypeVar

from clonefs.catalog import items, leases, objects
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.transaction import SHARED, Actor, Clock, Snapshot, Transaction
from clonefs.catalog.values import LeaseId, StoredObject
from clonefs.errors import ClonefsError, Damaged, InvalidInput, KeyMissing, Refused, StoreError, Superseded
from clonefs.store.interface import Store
from clonefs.store.locate import open_store
from clonefs.tables import config, lifecycle, mounts, permissions
from clonefs.tables.journal import Journal
from clonefs.tables.lease import Lease, has_died, this_machine

if TYPE_CHECKING:
    from clonefs.files.reader import OpenObject, Place, Reader
    from clonefs.files.upload import Uploader

T = TypeVar("T")
DEFAULT_CACHE_BYTES = 10 << 30
#: Holds the ids of the volumes that the process runs inside a `run` of.
RUN_VARIABLE = "CLONEFS_RUN"
#: Told the bytes done so far, and the total.
Progress = Callable[[int, int], None]


def no_progress(done: int, total: int) -> None:
    pass


def process_token(pid: int) -> int:
    return zlib.crc32(this_machine().encode()) << 24 | pid


class _Rehearsed(Exception):
    pass


class Engine:
    def __init__(self, directory: Path, clock: Clock | None = None, store: Store | None = None) -> None:
        self.directory = directory = directory.resolve()
        self.config = config.load(directory)
        database = config.database_at(directory, self.config.catalog)
        self.catalog = Catalog(database, clock or Clock(), copyable=self.config.is_self_contained)
        self.catalog.upgrade()
        if self.catalog.read(lambda snap: snap.volume.id) != self.config.id:
            raise InvalidInput(
                f"the catalog {database.location} belongs to another volume than"
                f" {directory / config.FILE_NAME}. Point that file at the right catalog, or rebuild one with"
                " `clonefs recover`."
            )
        self.store = store or config.store_at(directory, self.config.store, self.config.endpoint)
        self.staging = directory / "staging"
        self.cache_directory = directory / "cache"
        self.cache_size = DEFAULT_CACHE_BYTES
        self.journal = Journal(self.catalog, self.store, self.staging)
        self.lease = Lease(self.catalog)
        self._foreign_stores: dict[tuple[str, str | None], Store] = {}
        self._reader: Reader | None = None
        self._making_reader = Lock()

    def close(self) -> None:
        self.lease.close()
        if self._reader:
            self._reader.close()
        self.catalog.close()

    # The catalog

    def actor(self, view: LeaseId = SHARED) -> Actor:
        uid = os.geteuid()
        process = process_token(os.getpid())
        author = permissions.user_name(uid)
        return Actor(author, uid, os.getegid(), _umask(), process, view, lease=self.lease.id, pins=self.lease)

    def now(self) -> int:
        return self.read(lambda snap: snap.now)

    def read(self, work: Callable[[Snapshot], T], view: LeaseId = SHARED) -> T:
        return self.catalog.read(work, view)

    @property
    def is_inside_run(self) -> bool:
        return self.config.id in os.environ.get(RUN_VARIABLE, "").split()

    def require_outside_run(self) -> None:
        if self.is_inside_run:
            raise Refused(
                "inside `clonefs run` this volume changes only through the files under $CLONEFS_ROOT."
                " Make this change before or after the run."
            )

    def write(self, work: Callable[[Transaction], T], view: LeaseId = SHARED) -> T:
        """One transaction, as this process's user."""
        self.require_outside_run()
        return self.catalog.write(work, self.actor(view))

    def command(self, work: Callable[[Transaction], T]) -> T:
        """A transaction that sees every closed file. The store and this host's mounts have it on return."""
        self.catch_up()
        return self.land(work)

    def land(self, work: Callable[[Transaction], T]) -> T:
        """The rest of a command that has caught up already."""
        result = self.write(work)
        self.announce()
        return result

    def rehearse(self, work: Callable[[Transaction], T]) -> T:
        """What `work` would return, with nothing changed."""
        results = []

        def then_roll_back(txn: Transaction) -> None:
            results.append(work(txn))
            raise _Rehearsed

        self.catch_up()
        with suppress(_Rehearsed):
            self.catalog.write(then_roll_back, self.actor())
        return results[-1]

    def announce(self) -> None:
        """Wait until the store, and this host's mounts, have every change so far."""
        try:
            self.journal.flush()
        except StoreError as error:
            raise StoreError(
                f"{error} The change is in the catalog, and reaches the store with the next command."
            ) from error
        finally:
            self.ask_mounts("refresh")

    def catch_up(self) -> list[mounts.Reply]:
        """Before a command looks: closed files are in their heads, and what has expired is dropped."""
        replies = self.settle()
        self.expire_due()
        return replies

    def expire_due(self) -> None:
        if self.read(lambda snap: items.due(snap, 1, dropped=False)):
            with suppress(Superseded):
                while self.catalog.write(lambda txn: lifecycle.attend_to_due(txn, 1000), self.actor()):
                    pass
                self.announce()

    def settle(self) -> list[mounts.Reply]:
        """Wait for this host's mounts to store the files that have just been closed."""
        return self.ask_mounts("settle")

    def ask_mounts(self, request: mounts.Request) -> list[mounts.Reply]:
        others = [lease for lease in self.read(leases.everyone) if lease.id != self.lease.id]
        if dead := [lease.id for lease in others if has_died(lease)]:
            self.catalog.write(lambda txn: leases.end(txn, dead), bookkeeping=True)
        replies = [
            mounts.ask(lease.holder.control, request)
            for lease in others
            if lease.id not in dead
            and lease.holder.control
            and mounts.is_local(lease)
            and not lease.holder.private
        ]
        return [reply for reply in replies if reply]

    # Bytes

    @property
    def reader(self) -> "Reader":
        """Made on first use, and only once however many threads ask, as it owns threads and the cache."""
        if self._reader is None:
            from clonefs.files.reader import Reader

            with self._making_reader:
                self._reader = self._reader or Reader(
                    self.cache_directory, self.cache_size, self._fetch, self._note_damage
                )
        return self._reader

    @cached_property
    def uploader(self) -> "Uploader":
        from clonefs.files.upload import Uploader

        return Uploader(self.store, self.read, self.write, self.lease.current, self.lease.renew)

    @property
    def has_local_store(self) -> bool:
        return "://" not in self.store.url

    def open_object(self, stored: StoredObject, place: "Place | None" = None) -> "OpenObject":
        """The caller keeps the object, or a tree that holds it, pinned."""
        return self.reader.open(stored, place, direct=self.has_local_store and stored.foreign is None)

    def store_of(self, stored: StoredObject) -> Store:
        if stored.foreign is None:
            return self.store
        where = (stored.foreign.url, stored.foreign.endpoint)
        if where not in self._foreign_stores:
            self._foreign_stores[where] = open_store(*where)
        return self._foreign_stores[where]

    def url_of(self, stored: StoredObject) -> str:
        return f"{stored.foreign.url if stored.foreign else self.store.url}/{stored.key}"

    def _fetch(self, stored: StoredObject, start: int, end: int) -> memoryview:
        if stored.foreign is None:
            return self.store.get(stored.key, start, end)
        try:
            return self.store_of(stored).get(stored.key, start, end, stored.foreign.revision)
        except (KeyMissing, Damaged) as error:
            raise Damaged(
                f"{self.url_of(stored)} was imported in place, and has since been changed or deleted."
                " Import it again with --replace."
            ) from error

    def _note_damage(self, stored: StoredObject) -> None:
        with suppress(ClonefsError):
            self.catalog.write(lambda txn: objects.mark_damaged(txn, [stored.id]))

    def cache_directories(self) -> list[Path]:
        """The default cache, and every other that a mount of this directory has used."""
        return [self.directory / "cache", *sorted(link.resolve() for link in self.directory.glob("cache-*"))]

    def use_cache(self, directory: Path | None, size: int | None) -> None:
        """Choose the cache, before the first read."""
        self.cache_size = DEFAULT_CACHE_BYTES if size is None else size
        if directory is not None:
            self.cache_directory = directory.resolve() / f"clonefs-{self.config.id}"
            self.cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # So that `status` and `purge` find it when the mount is gone.
            link = self.directory / f"cache-{zlib.crc32(os.fsencode(self.cache_directory)):08x}"
            with suppress(FileExistsError):
                link.symlink_to(self.cache_directory)


def _umask() -> int:
    # `os.umask` reads it only by setting it, which would race with other threads that make files.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"Umask:")[1].split()[0], 8)
    # Without /proc there is no other way. What is made meanwhile is at worst too private.
    os.umask(mask := os.umask(0o077))
    return mask
