"""An open catalog: snapshots for readers, and one write transaction at a time."""

import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from threading import Lock, RLock
from typing import Any, Literal, TypeVar
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import astuple

from clonefs.catalog import changelog, counts, migrations, records
from clonefs.catalog.connection import PATIENCE_SECONDS, Connection, ConnectionLost, Database, insert
from clonefs.catalog.transaction import (
    SHARED,
    VOLUME_COLUMNS,
    Actor,
    Clock,
    SealedNodes,
    Snapshot,
    Transaction,
    VolumeRow,
)
from clonefs.catalog.values import LeaseId
from clonefs.errors import AlreadyExists, CatalogUnavailable, Superseded

T = TypeVar("T")
_IDLE_CONNECTIONS = 8
#: Longer than any wait for the write lock, which a lease's thread may be in at any moment.
_FORK_WAITS_SECONDS = PATIENCE_SECONDS + 5
_NOBODY = Actor()
#: The transaction that a connection is lent with, if any.
_Kind = Literal["read", "write"] | None


class _Job(Struct, frozen=True):
    work: Callable[[Transaction], Any]
    actor: Actor
    bookkeeping: bool
    outcome: Future[Any]


class Catalog:
    def __init__(self, database: Database, clock: Clock, *, copyable: bool = False) -> None:
        """`copyable` says that a copy of the catalog brings its own store, and so may write."""
        self.database = database
        self.clock = clock
        self._copyable = copyable
        self._start()
        _open_catalogs.add(self)

    def _start(self) -> None:
        self._sealed = SealedNodes()
        self._idle: deque[Connection] = deque()
        self._waiting: deque[_Job] = deque()
        self._write_lock = Lock()

    def exists(self) -> bool:
        return self._format() > 0

    def upgrade(self) -> None:
        """Bring a catalog of an earlier release up to date."""
        found = self._format()
        if not found:
            raise CatalogUnavailable(
                f"{self.database.location} holds no catalog. Rebuild it with `clonefs recover`."
            )
        if found < migrations.FORMAT:
            with self.exclusive() as db:
                migrations.upgrade(db, self.database.location)

    def _format(self) -> int:
        return self.read(lambda snap: migrations.format_of(snap.db, self.database.location))

    def create(self, volume_id: str, store: str, endpoint: str | None, fill: Callable[[Transaction], T]) -> T:
        """Make the catalog and `fill` it in one transaction, so that it never exists half made."""
        row = VolumeRow(
            migrations.FORMAT, volume_id, store, endpoint, self.identity, None, 0, 0, 1, 0, 0, 0, None
        )
        with self.exclusive() as db:
            if db.has_catalog():
                raise AlreadyExists(f"{self.database.location} has just been given a catalog. Try again.")
            migrations.upgrade(db, self.database.location)
            insert(db, f"volume ({', '.join(VOLUME_COLUMNS)})", [astuple(row)])
            start = self._snapshot(db, SHARED)
            result: T = self._run(start, _Job(fill, _NOBODY, False, Future()), secrets.randbits(63))
            _save_volume(start)
        return result

    @cached_property
    def identity(self) -> str:
        return self.database.identity()

    def close(self) -> None:
        """Close the connections that are idle. Any later use opens new ones."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    @contextmanager
    def snapshot(self, view: LeaseId = SHARED) -> Iterator[Snapshot]:
        """For long scans. `read` also survives a lost connection."""
        with self._connection("read") as db:
            yield self._snapshot(db, view)

    def read(self, work: Callable[[Snapshot], T], view: LeaseId = SHARED) -> T:
        return self._ask("read", lambda db: work(self._snapshot(db, view)))

    def newest_seq(self) -> int:
        """The cheapest way to learn whether anything has changed."""
        return self._ask(None, lambda db: db.newest_seq())

    def _ask(self, kind: _Kind, question: Callable[[Connection], T]) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with self._connection(kind) as db:
                    return question(db)
            except ConnectionLost:
                if time.monotonic() > deadline:
                    raise

    @contextmanager
    def exclusive(self) -> Iterator[Connection]:
        """A bare write transaction, for work on the catalog as a whole."""
        with self._connection("write") as db:
            yield db
            db.commit()

    def write(
        self, work: Callable[[Transaction], T], actor: Actor = _NOBODY, *, bookkeeping: bool = False
    ) -> T:
        """Run `work` atomically. It may be run more than once, so it changes nothing but the catalog.

        Threads that wait for the lock share the next commit. `bookkeeping` work (leases, the journal's
        progress) takes no sequence number, is safe to repeat, and is allowed in a superseded catalog.
        """
        job = _Job(work, actor, bookkeeping, Future())
        try:
            self._waiting.append(job)
            with self._write_lock:
                if not job.outcome.done():
                    self._commit_waiting()
        finally:
            # After Ctrl-C, no other thread may pick this job up.
            job.outcome.cancel()
        result: T = job.outcome.result()
        return result

    def require_writable(self, volume: VolumeRow) -> None:
        if volume.superseded:
            raise Superseded(volume.superseded)
        if not self._copyable and volume.identity != self.identity:
            raise Superseded(
                f"the catalog {self.database.location} is a copy or a restored backup, and two catalogs on"
                " one store would delete each other's data, so it only reads. If the original is gone for"
                " good, run `clonefs recover --take-over`."
            )

    def _commit_waiting(self) -> None:
        batch: list[_Job] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while True:
                while self._waiting:
                    batch.append(self._waiting.popleft())
                if not (batch := [job for job in batch if not job.outcome.done()]):
                    return
                try:
                    self._attempt(batch)
                except Exception as error:
                    if not isinstance(error, ConnectionLost) or time.monotonic() > deadline:
                        for job in batch:
                            _settle(job, error=error)
                if all(job.outcome.done() for job in batch):
                    return
        finally:
            self._waiting.extendleft(job for job in reversed(batch) if not job.outcome.done())

    def _attempt(self, batch: list[_Job]) -> None:
        """Commit the batch, or fail the one job that raises and leave the others for another attempt."""
        token = secrets.randbits(63)
        results = []
        committing = False
        try:
            with self._connection("write") as db:
                start = self._snapshot(db, SHARED)
                for job in batch:
                    try:
                        results.append(self._run(start, job, token))
                    except ConnectionLost:
                        raise
                    except Exception as error:
                        _settle(job, error=error)
                        return
                _save_volume(start)
                committing = True
                db.commit()
        except (ConnectionLost, KeyboardInterrupt) as error:
            if not committing or not self._has_landed(start.volume.seq, token):
                raise
            if isinstance(error, KeyboardInterrupt):
                for job, result in zip(batch, results, strict=True):
                    _settle(job, result=result)
                raise
        for job, result in zip(batch, results, strict=True):
            _settle(job, result=result)

    def _run(self, start: Snapshot, job: _Job, token: int) -> Any:
        txn = Transaction(start, job.actor)
        if not job.bookkeeping:
            self.require_writable(txn.volume)
            txn.volume.seq += 1
            txn.volume.time = max(txn.now, txn.volume.time + 1000)
        result = job.work(txn)
        counts.settle(txn)
        if not job.bookkeeping:
            records.queue(txn, token)
            changelog.append(txn, token)
        return result

    def _has_landed(self, seq: int, token: int) -> bool:
        try:
            # Under the write lock, so that a commit that is still on its way has ended.
            with self._connection("write") as db:
                return changelog.has_landed(self._snapshot(db, SHARED), seq, token)
        except CatalogUnavailable as error:
            raise CatalogUnavailable(f"the change may or may not have been made: {error}") from error

    def _snapshot(self, db: Connection, view: LeaseId) -> Snapshot:
        return Snapshot(db, self.database.location, self.clock, self._sealed, view)

    @contextmanager
    def _connection(self, kind: _Kind) -> Iterator[Connection]:
        user = object()
        try:
            if self.database.is_in_process:
                with _no_fork:
                    _users[user] = time.monotonic() + _FORK_WAITS_SECONDS
            db = self._begin(kind)
            try:
                yield db
            finally:
                self._give_back(db)
        finally:
            _users.pop(user, None)

    def _give_back(self, db: Connection) -> None:
        try:
            db.rollback()
        except CatalogUnavailable:
            db.close()
        else:
            self._idle.append(db)
            if len(self._idle) > _IDLE_CONNECTIONS:
                with suppress(IndexError):
                    self._idle.popleft().close()

    def _begin(self, kind: _Kind) -> Connection:
        while True:
            try:
                db, fresh = self._idle.pop(), False
            except IndexError:
                db, fresh = self.database.connect(), True
            try:
                if kind == "write":
                    db.begin_write()
                elif kind == "read":
                    db.begin_read()
            except BaseException as error:
                db.close()
                if fresh or not isinstance(error, ConnectionLost):
                    raise
            else:
                return db


_open_catalogs: WeakSet[Catalog] = WeakSet()
#: Until when a fork waits for each SQLite connection in use. None is added while a fork holds the lock.
_users: dict[object, float] = {}
_no_fork = RLock()


def _before_fork() -> None:
    """Two processes on one connection would read each other's replies, or trust each other's locks."""
    _no_fork.acquire()
    while time.monotonic() < max(_users.copy().values(), default=0):
        time.sleep(0.001)
    for catalog in list(_open_catalogs):
        catalog.close()


def _in_forked_child() -> None:
    _users.clear()
    for catalog in _open_catalogs:
        catalog._start()
    _no_fork.release()


os.register_at_fork(before=_before_fork, after_in_parent=_no_fork.release, after_in_child=_in_forked_child)


def _save_volume(snap: Snapshot) -> None:
    assignments = ", ".join(f"{column} = ?" for column in VOLUME_COLUMNS)
    snap.db.run(f"UPDATE volume SET {assignments}", astuple(snap.volume))


def _settle(job: _Job, *, result: object = None, error: Exception | None = None) -> None:
    if not job.outcome.done() and job.outcome.set_running_or_notify_cancel():
        if error is None:
            job.outcome.set_result(result)
        else:
            job.outcome.set_exception(error)
