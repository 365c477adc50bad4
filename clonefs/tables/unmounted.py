"""Writing without a mount: this process does for its own changes what a mount would, versions included."""

import atexit
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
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
from clonefs.files.workspace import Workspace
from clonefs.forks import reset_in_child
from clonefs.tables import cp, delta_log, history, locations, names, namespace, operations, paths, reading
from clonefs.tables.deferred import Deferred, Work
from clonefs.tables.engine import Engine
from clonefs.tables.locations import Location

log = logging.getLogger("clonefs")
T = TypeVar("T")
_POLL_SECONDS = 0.5
_UPLOADS_AT_ONCE = 32


class PendingFile:
    """Bytes on the local disk, and the path that they are for."""

    def __init__(self, engine: Engine, parts: Parts, staged: StagedFile, *, exclusive: bool) -> None:
        self.parts, self.staged, self.exclusive = parts, staged, exclusive
        #: Once known, the file follows its table through a rename.
        self.location: Location | None = None
        self.is_discarded = False
        self._lease = engine.lease
        self._written_table: ItemId | None = None

    def place(self, txn: Transaction) -> None:
        self.location = paths.file_location(txn, self.parts)

    def start_writing(self, location: Location) -> None:
        """The table gets no automatic version meanwhile."""
        self.location, self._written_table = location, location.item
        self._lease.pin(location.item)
        reset_in_child(self, PendingFile.stop_writing)

    def stop_writing(self) -> None:
        table, self._written_table = self._written_table, None
        self._lease.unpin(table)

    def discard(self) -> None:
        self.is_discarded = True
        self.stop_writing()
        self.staged.discard()


class Writer:
    """Thread-safe. Get one with `writer_of`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._start()
        reset_in_child(self, Writer._start)

    def _start(self) -> None:
        self._watched: set[ItemId] = set()
        self._is_watching = False
        self._lock = Lock()
        self._workspace: Workspace | None = None

    def change(self, work: Work) -> None:
        """One transaction, which this host's mounts show on return."""

        def watching(txn: Transaction) -> list[ItemId]:
            work(txn)
            return list(txn.touched)

        self._watch(self._engine.write(watching))
        self._engine.announce()

    def copying(self, source: Parts, target: Parts, deferred: Deferred, *, into: bool) -> Work:
        """As `clonefs cp -r`, but missing parents are made. With `into`, the copy goes inside `target`."""
        paths.require_changeable(target)
        deferred.require_unwritten(source)
        for origin in deferred.origins(source) if len(source) <= TABLE_DEPTH else ():
            if 0 < len(origin) <= TABLE_DEPTH:
                name = names.of_path(origin, self._engine.now())
                # What only a deferred step makes is not there yet.
                if self._engine.read(partial(namespace.search, parts=name.parts)):
                    delta_log.require_self_contained(self._engine, name)

        def work(txn: Transaction) -> None:
            paths.make_directories(txn, target if into else target[:-1])
            copier = cp.Copier(txn, recursive=True, archive=False)
            operands = [cp.Operand(parts, "/".join(parts)) for parts in (source, target)]
            copier.copy(operands[:1], operands[1], into=into)

        return work

    def begin_file(
        self, parts: Parts, deferred: Deferred | None, *, append: bool = False, exclusive: bool = False
    ) -> PendingFile:
        """Whatever would refuse the file at its close refuses it now."""
        engine = self._engine
        engine.require_outside_run()
        paths.require_file_path(parts)
        if deferred and append:
            deferred.require_unwritten(parts)

        def look(snap: Snapshot) -> tuple[Location, StoredObject | None] | None:
            if (table := namespace.search(snap, parts[:TABLE_DEPTH])) is None:
                return None
            operations.writable_table(snap, location := Location(table.id, parts[TABLE_DEPTH:]))
            old = locations.describe(snap, location)
            if old and old.entry.is_directory:
                raise IsADirectory(f"{'/'.join(parts)} is a directory.")
            if old and exclusive:
                raise AlreadyExists(f"{'/'.join(parts)} already exists.")
            origin = old.entry.object if old and append else None
            return location, objects.load(snap, [origin])[origin] if origin else None

        def make_table(txn: Transaction) -> None:
            paths.file_location(txn, parts)

        with engine.lease.looking():
            while (found := deferred.read(parts, look) if deferred else engine.read(look)) is None:
                if deferred:
                    deferred.add(make_table, parts[:TABLE_DEPTH])
                else:
                    self.change(make_table)
            location, origin = found
            staged = StagedFile(self._staging(), origin)
            try:
                staged.fetch(engine.reader.stream)
            except BaseException:
                staged.discard()
                raise
        file = PendingFile(engine, parts, staged, exclusive=exclusive)
        if deferred:
            deferred.add_file(file.place, parts)
        else:
            file.start_writing(location)
            self._watch([location.item])
        return file

    def land(self, files: Sequence[PendingFile], deferred: Deferred | None = None) -> None:
        """Store the files and name them, all or none. With `deferred`, as one version of each table."""

        def name(txn: Transaction, uploads: Uploads) -> tuple[list[StoredObject | None], list[ItemId]]:
            if deferred:
                deferred.apply(txn, [file.parts for file in files])
            for index, (file, stored) in enumerate(zip(files, adopted := uploads.adopt(txn), strict=True)):
                location = file.location or paths.file_location(txn, file.parts)
                # No two get the same time, so one that is moved over another looks changed.
                paths.put_file(txn, location, stored, exclusive=file.exclusive, mtime=txn.now + index)
            for table in _unsettled(txn, list(txn.touched)) if deferred else ():
                if table.is_dirty:
                    history.commit(txn, table, "write")
            return adopted, list(txn.touched)

        def commit(uploads: Uploads) -> tuple[list[StoredObject | None], list[ItemId]]:
            for file in files:
                file.stop_writing()
            return self._engine.write(lambda txn: name(txn, uploads))

        touched = [file.location.item for file in files if file.location]
        try:
            adopted, touched = self._upload(files, commit)
        except AlreadyExists:
            raise
        except ClonefsError as error:
            raise type(error)(f"{error}{_keep(files)}") from error
        else:
            for file, stored in zip(files, adopted, strict=True):
                if stored and not self._engine.has_local_store:
                    self._engine.reader.adopt(stored, file.staged.path)
        finally:
            for file in files:
                file.discard()
            self._watch(touched)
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

    def _staging(self) -> Path:
        with self._lock:
            if self._workspace is None:
                self._workspace = Workspace(self._engine.staging)
                weakref.finalize(self, _clear, self._workspace, os.getpid())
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
        if waiting and (ripe := reading.ripe_among(engine, waiting)):
            _capture(engine, ripe)

    def _end(self) -> None:
        try:
            self.make_versions()
        except ClonefsError as error:
            log.warning("the files are stored, but are no version yet: %s", error)


_writers: WeakValueDictionary[Engine, Writer] = WeakValueDictionary()


def writer_of(engine: Engine) -> Writer:
    return _writers.setdefault(engine, Writer(engine))


def _keep(files: Sequence[PendingFile]) -> str:
    """Some writers ignore what `close` raises, so the log says it too."""
    kept = []
    for file in files:
        with suppress(OSError):
            kept.append(file.staged.keep(path := "/".join(file.parts)))
            log.error("%s could not be stored. Its bytes are at %s.", path, kept[-1])
    return f" The bytes are kept in {kept[0] if len(kept) == 1 else kept[0].parent}." if kept else ""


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
