"""Looking up, listing and opening paths: in heads, in versions and in Delta views."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

from cachetools import LRUCache, TTLCache

from clonefs.catalog import objects
from clonefs.catalog.entry import Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, ObjectId, StoredObject
from clonefs.errors import InvalidInput, IsADirectory, NotFound, Refused
from clonefs.files.reader import Place
from clonefs.files.shape import SMALL_FILE
from clonefs.forks import reset_in_child
from clonefs.tables import locations, names, namespace, paths, reading
from clonefs.tables.deferred import Deferred
from clonefs.tables.engine import Engine
from clonefs.tables.locations import Found, Location
from clonefs.tables.rows.object_file import ObjectFile

if TYPE_CHECKING:
    from clonefs.delta.view import DeltaView

_NEIGHBOURS = 64


class _Pin:
    """Keeps an object from being collected, and the volume open, for as long as it lives."""

    def __init__(self, engine: Engine, stored: StoredObject, keep_alive: object) -> None:
        self._keep_alive = keep_alive
        engine.lease.pin(stored.id)
        weakref.finalize(self, engine.lease.unpin, stored.id)


def in_delta_view(parts: Parts) -> bool:
    return len(parts) >= TABLE_DEPTH and parts[TABLE_DEPTH - 1].endswith(names.DELTA_SUFFIX)


class Browser:
    """Thread-safe. Every answer is as the catalog is now, with what `deferred` will change."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._start()
        reset_in_child(self, Browser._start)

    def _start(self) -> None:
        self.deferred = Deferred(self.engine)
        self._objects: LRUCache[ObjectId, StoredObject] = LRUCache(16 * _NEIGHBOURS)
        self._views: LRUCache[ItemId, DeltaView] = LRUCache(16)
        #: Engines ask about each file several times. An answer holds until the next transaction, but for
        #: a version's expiry, which takes none.
        self._recent: TTLCache[tuple[int, Parts], tuple[Location, Entry]] = TTLCache(10_000, 2)
        self._lock = Lock()

    def entry(self, parts: Parts) -> Entry:
        if in_delta_view(parts):
            self._prepare(parts)
            return self._delta_entry(parts)
        return self._find(parts)[1]

    def _find(self, parts: Parts) -> tuple[Location, Entry]:
        if not self.deferred.bears_on(parts):
            seq = self.engine.catalog.newest_seq()
            with self._lock:
                if known := self._recent.get((seq, parts)):
                    return known
        self._prepare(parts)

        def look(snap: Snapshot) -> tuple[Location, Entry]:
            location, found = _existing(snap, parts)
            self._remember(snap, parts, location, found.entry)
            return location, found.entry

        return self.deferred.read(parts, look)

    def _remember(self, snap: Snapshot, parts: Parts, location: Location, entry: Entry) -> None:
        # A rehearsal's sequence number goes to the next real transaction.
        if not isinstance(snap, Transaction):
            with self._lock:
                self._recent[snap.volume.seq, parts] = location, entry

    def below(self, parts: Parts, depth: int | None) -> list[tuple[Parts, Entry]]:
        """The path itself, then what lies up to `depth` levels below it. A head is read at one instant."""
        self._prepare(parts)
        if in_delta_view(parts):
            view = self._view(parts)[1]

            def in_view(path: Parts) -> list[Entry]:
                return view.listing(path[TABLE_DEPTH:])

            return list(_descend(parts, self._delta_entry(parts), depth, in_view))

        def walk(snap: Snapshot) -> list[tuple[Parts, Entry]]:
            location, found = _existing(snap, parts)
            unlisted = {parts: location}

            def children(path: Parts) -> list[Entry]:
                directory = unlisted.pop(path)
                listed = locations.listing(snap, directory)
                for child in listed:
                    name = child.entry.name
                    below = Location(child.item) if child.item else directory.child(name)
                    if child.entry.is_directory:
                        unlisted[(*path, name)] = below
                    self._remember(snap, (*path, name), below, child.entry)
                return [child.entry for child in listed]

            return list(_descend(parts, found.entry, depth, children))

        return self.deferred.read(parts, walk)

    def open(self, parts: Parts, keep_alive: object) -> ObjectFile | bytes:
        """The bytes themselves, if they lie in no object."""
        engine = self.engine
        with engine.lease.looking():
            if in_delta_view(parts):
                entry, (table, view) = self.entry(parts), self._view(parts)
                if entry.is_file and entry.object is None:
                    return view.generated(parts[TABLE_DEPTH:])
                # The view puts one directory before each file's path in its table.
                location = Location(table, parts[TABLE_DEPTH + 1 :])
            else:
                location, entry = self._find(parts)
            require_file(parts, entry)
            if (object_id := entry.object) is None:
                return b""
            stored = self._stored(location, object_id)
            pin = _Pin(engine, stored, keep_alive)
        scan = (location.item, location.version.number if location.version else None)
        source = engine.open_object(stored, Place(scan, location.path, partial(self._following, location)))
        return ObjectFile(source, entry.size, pin)

    def _following(self, location: Location, after: Parts, count: int) -> list[tuple[Parts, StoredObject]]:
        return self.engine.read(
            lambda snap: reading.following(snap, locations.root_of(snap, location), after, count)
        )

    def _stored(self, location: Location, object_id: ObjectId) -> StoredObject:
        """A small Parquet file comes with those that follow it, as a query costs more than reading it."""
        with self._lock:
            if stored := self._objects.get(object_id):
                return stored
        stored = self.engine.read(lambda snap: objects.load(snap, [object_id]))[object_id]
        if stored.content.schema and stored.content.size <= SMALL_FILE:
            near = [stored]
            # The table may be gone by now, or be made only by a deferred change.
            with suppress(NotFound):
                near += [one for _, one in self._following(location, location.path, _NEIGHBOURS)]
            with self._lock:
                self._objects.update((one.id, one) for one in near if one.content.size <= SMALL_FILE)
        return stored

    def _prepare(self, parts: Parts) -> None:
        if len(parts) >= TABLE_DEPTH and "@" in (name := parts[TABLE_DEPTH - 1]):
            if in_delta_view(parts):
                name = f"{name.removesuffix(names.DELTA_SUFFIX)}@latest"
            # The look that follows says what is wrong with the name.
            with suppress(NotFound, InvalidInput):
                reading.prepare(
                    self.engine, names.of_path((*parts[: TABLE_DEPTH - 1], name), self.engine.now())
                )

    def _view(self, parts: Parts) -> tuple[ItemId, "DeltaView"]:
        from clonefs.delta.view import DeltaView

        name = (*parts[: TABLE_DEPTH - 1], parts[TABLE_DEPTH - 1].removesuffix(names.DELTA_SUFFIX))
        table = self.engine.read(lambda snap: namespace.find(snap, name)).id
        with self._lock:
            if table not in self._views:
                self._views[table] = DeltaView(self.engine, table)
            return table, self._views[table]

    def _delta_entry(self, parts: Parts) -> Entry:
        if (entry := self._view(parts)[1].lookup(parts[TABLE_DEPTH:])) is None:
            raise NotFound(f"there is no {'/'.join(parts)}.")
        return entry


def require_file(parts: Parts, entry: Entry) -> None:
    if entry.is_directory:
        raise IsADirectory(f"{'/'.join(parts)} is a directory.")
    if not entry.is_file:
        raise Refused(f"{'/'.join(parts)} is a symbolic link or a special file, which only a mount opens.")


def _existing(snap: Snapshot, parts: Parts) -> tuple[Location, Found]:
    try:
        return paths.existing(snap, parts)
    except InvalidInput as error:
        # A name that nothing could have is not there.
        raise NotFound(str(error)) from error


def _descend(
    parts: Parts, entry: Entry, depth: int | None, children: Callable[[Parts], list[Entry]]
) -> Iterator[tuple[Parts, Entry]]:
    yield parts, entry
    if entry.is_directory and depth != 0:
        for child in children(parts):
            yield from _descend((*parts, child.name), child, depth and depth - 1, children)
