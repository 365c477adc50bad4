"""Writing without a mount: this process does for its own changes what a mount would, versions included."""

import atexit
import logging
import os
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock, Thread
from typing import TypeVar
from weakref import WeakValueDictionary

from clonefs.catalog import items, objects
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import TABLE_DEPTH, Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, StoredObject
from clonefs.errors import AlreadyExists, ClonefsError, IsADirectory, Superseded
from clonefs.files.staging import StagedFile
from clonefs.files.upload import Uploads
from clonefs.files.workspace import KEPT, Workspace
from clonefs.tables import cp, delta_log, history, names, namespace, operations, paths, reading
from clonefs.tables.engine import Engine
from clonefs.tables.operations import Location

log = logging.getLogger("clonefs")
T = TypeVar("T")
_POLL_SECONDS = 0.5
_UPLOADS_AT_ONCE = 32


class PendingFile:
    """Bytes on the local disk, and where they are to go. Its table counts as being written meanwhile."""

    def __init__(self, engine: Engine, location: Location, staged: StagedFile, *, exclusive: bool) -> None:
        self.location, self.staged, self.exclusive = location, staged, exclusive
        self.is_discarded = False
        self._lease, self._is_writing = engine.lease, True
        engine.lease.current()
        engine.lease.pin(location.item)

    def stop_writing(self) -> None:
        if self._is_writing:
            self._is_writing = False
            self._lease.unpin(self.location.item)

    def discard(self) -> None:
        self.is_discarded = True
        self.stop_writing()
        self.staged.discard()


class Writer:
    """Thread-safe. Get one with `writer_of`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._process = engine, os.getpid()
        self._watched: set[ItemId] = set()
        self._is_watching = False
        self._lock = Lock()
        self._workspace: Workspace | None = None

    def change(self, work: Callable[[Transaction], T]) -> T:
        """One transaction, which this host's mounts show on return."""

        def watching(txn: Transaction) -> tuple[T, list[ItemId]]:
            return work(txn), list(txn.touched)

        result, touched = self._engine.write(watching)
        self._watch(touched)
        self._engine.announce()
        return result

    def copy_directory(self, source: Parts, target: Parts, *, into: bool) -> None:
        """As `clonefs cp -r`, but missing parents are made. With `into`, the copy goes inside `target`."""
        paths.require_changeable(target)
        if 0 < len(source) <= TABLE_DEPTH:
            delta_log.require_self_contained(self._engine, names.of_path(source, self._engine.now()))

        def work(txn: Transaction) -> None:
            paths.make_directories(txn, target if into else target[:-1])
            copier = cp.Copier(txn, recursive=True, archive=False)
            operands = [cp.Operand(parts, "/".join(parts)) for parts in (source, target)]
            copier.copy(operands[:1], operands[1], into=into)

        self.change(work)

    def begin_file(self, parts: Parts, *, append: bool = False, exclusive: bool = False) -> PendingFile:
        """Whatever would refuse the file at its close refuses it now."""
        engine = self._engine
        engine.require_outside_run()
        paths.require_file_path(parts)

        def look(snap: Snapshot) -> tuple[Location, StoredObject | None] | None:
            if (table := namespace.search(snap, parts[:TABLE_DEPTH])) is None:
                return None
            operations.writable_table(snap, location := Location(table.id, parts[TABLE_DEPTH:]))
            old = operations.describe(snap, location)
            if old and old.entry.is_directory:
                raise IsADirectory(f"{'/'.join(parts)} is a directory.")
            if old and exclusive:
                raise AlreadyExists(f"{'/'.join(parts)} already exists.")
            origin = old.entry.object if old and append else None
            return location, objects.load(snap, [origin])[origin] if origin else None

        with engine.lease.looking():
            found = engine.read(look)
            location, origin = found or (self.change(lambda txn: paths.file_location(txn, parts)), None)
            staged = StagedFile(self._staging(), origin)
            try:
                staged.fetch(engine.reader.stream)
            except BaseException:
                staged.discard()
                raise
        self._watch([location.item])
        return PendingFile(engine, location, staged, exclusive=exclusive)

    def land(self, files: Sequence[PendingFile], *, operation: str | None = None) -> None:
        """Store the files and name them, all or none. With `operation`, that is one version of each table."""

        def name(txn: Transaction, uploads: Uploads) -> list[StoredObject | None]:
            tables = dict.fromkeys(file.location.item for file in files) if operation else {}
            for table in tables:
                history.capture(txn, namespace.by_id(txn, table))
            for index, (file, stored) in enumerate(zip(files, adopted := uploads.adopt(txn), strict=True)):
                # No two get the same time, so one that is moved over another looks changed.
                paths.put_file(txn, file.location, stored, exclusive=file.exclusive, mtime=txn.now + index)
            for table in tables:
                history.commit(txn, namespace.by_id(txn, table), operation or "")
            return adopted

        def commit(uploads: Uploads) -> list[StoredObject | None]:
            for file in files:
                file.stop_writing()
            return self._engine.write(lambda txn: name(txn, uploads))

        try:
            adopted = self._upload(files, commit)
        except AlreadyExists:
            raise
        except ClonefsError as error:
            raise type(error)(f"{error} {self._keep(files)}") from error
        else:
            for file, stored in zip(files, adopted, strict=True):
                if stored and not self._engine.has_local_store:
                    self._engine.reader.adopt(stored, file.staged.path)
        finally:
            for file in files:
                file.discard()
            self._watch(file.location.item for file in files)
        self._engine.announce()

    def make_versions(self) -> None:
        """What a mount does as it ends."""
        with self._lock:
            tables = list(self._watched)
        if tables and (waiting := self._engine.read(lambda snap: _unsettled(snap, tables))):
            _capture(self._engine, [table.id for table in waiting])

    def _upload(self, files: Sequence[PendingFile], commit: Callable[[Uploads], T]) -> T:
        for file in files:
            file.staged.rest()
            file.staged.path.touch(0o600)
        local = [file.staged.path for file in files]
        if len(files) == 1:
            return self._engine.uploader.store(local, commit)
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE, "clonefs-upload") as pool:
            return self._engine.uploader.store(local, commit, pool)

    def _keep(self, files: Sequence[PendingFile]) -> str:
        """Some writers ignore what `close` raises, so the log says it too."""
        kept = destination = self._engine.staging / KEPT
        for file in files:
            destination = kept / f"{file.staged.path.name}-{file.location.path[-1][-50:]}"
            file.staged.keep_as(destination)
            log.error(
                "%s could not be stored. Its bytes are at %s.", "/".join(file.location.path), destination
            )
        return f"The bytes are kept in {destination if len(files) == 1 else kept}."

    def _staging(self) -> Path:
        with self._lock:
            if self._workspace is None:
                self._workspace = Workspace(self._engine.staging)
                weakref.finalize(self, _clear, self._workspace, self._process)
            return self._workspace.path

    def _watch(self, tables: Iterable[ItemId]) -> None:
        with self._lock:
            self._watched.update(tables)
            if self._watched and not self._is_watching:
                self._is_watching = True
                # Handlers run last first, so this one runs before the volume is closed.
                atexit.register(self._end)
                Thread(target=self._keep_watching, name="clonefs-versions", daemon=True).start()

    def _keep_watching(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                self._look_after_watched()
            except ClonefsError as error:
                log.info("cannot make a version yet: %s", error)
            with self._lock:
                if not self._watched:
                    self._is_watching = False
                    atexit.unregister(self._end)
                    return

    def _look_after_watched(self) -> None:
        engine = self._engine
        with self._lock:
            # Under the lock, so that a table that changes after this look is watched again after it.
            waiting = [table.id for table in engine.read(lambda snap: _unsettled(snap, self._watched))]
            self._watched = {table for table in self._watched if table in engine.lease} | set(waiting)
        capture_ripe(engine, waiting)

    def _end(self) -> None:
        if self._process == os.getpid():
            try:
                self.make_versions()
            except ClonefsError as error:
                log.warning("the files are stored, but are no version yet: %s", error)


_writers: WeakValueDictionary[Engine, Writer] = WeakValueDictionary()


def writer_of(engine: Engine) -> Writer:
    return _writers.setdefault(engine, Writer(engine))


def capture_ripe(engine: Engine, tables: Collection[ItemId]) -> None:
    if ripe := reading.ripe_among(engine, tables):
        _capture(engine, ripe)


def _capture(engine: Engine, tables: list[ItemId]) -> None:
    reading.capture_heads(engine, tables)
    with suppress(Superseded):
        engine.announce()


def _unsettled(snap: Snapshot, tables: Iterable[ItemId]) -> list[Item]:
    """Those that a version may still be made of, with no further change."""
    found = filter(None, (items.get(snap, table) for table in tables))
    return [item for item in found if item.dropped is None and (item.is_dirty or item.unfinished == "open")]


def _clear(workspace: Workspace, owner: int) -> None:
    if owner == os.getpid():
        workspace.close()
