"""Looking up, listing and opening paths: in heads, in versions and in Delta views."""

import weakref
from collections.abc import Callable, Iterator
from threading import Lock
from typing import TYPE_CHECKING

from cachetools import LRUCache, TTLCache

from clonefs.catalog import objects
from clonefs.catalog.entry import Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH, Item
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import ItemId, StoredObject
from clonefs.errors import InvalidInput, IsADirectory, NotFound, Refused
from clonefs.files.reader import Place
from clonefs.tables import namespace, operations, paths, reading, unmounted
from clonefs.tables.engine import Engine
from clonefs.tables.operations import Location
from clonefs.tables.rows.object_file import ObjectFile

if TYPE_CHECKING:
    from clonefs.delta.view import DeltaView

from clonefs.tables.names import DELTA_SUFFIX


class _Pin:
    """Keeps an object from being collected, and the volume open, for as long as it lives."""

    def __init__(self, engine: Engine, stored: StoredObject, keep_alive: object) -> None:
        self._keep_alive = keep_alive
        engine.lease.pin(stored.id)
        weakref.finalize(self, engine.lease.unpin, stored.id)


def in_delta_view(parts: Parts) -> bool:
    return len(parts) >= TABLE_DEPTH and parts[TABLE_DEPTH - 1].endswith(DELTA_SUFFIX)


class Browser:
    """Thread-safe. Every answer is as the catalog is now."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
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
        seq = self.engine.read(lambda snap: snap.volume.seq)
        with self._lock:
            if known := self._recent.get((seq, parts)):
                return known
        self._prepare(parts)

        def look(snap: Snapshot) -> tuple[Location, Entry]:
            location, found = _existing(snap, parts)
            with self._lock:
                self._recent[snap.volume.seq, parts] = location, found.entry
            return location, found.entry

        return self.engine.read(look)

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
            locations = {parts: location}

            def children(path: Parts) -> list[Entry]:
                directory = locations.pop(path)
                listed = operations.listing(snap, directory)
                for child in listed:
                    name = child.entry.name
                    below = Location(child.item) if child.item else directory.child(name)
                    if child.entry.is_directory:
                        locations[(*path, name)] = below
                    with self._lock:
                        self._recent[snap.volume.seq, (*path, name)] = below, child.entry
                return [child.entry for child in listed]

            return list(_descend(parts, found.entry, depth, children))

        return self.engine.read(walk)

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
            stored = engine.read(lambda snap: objects.load(snap, [object_id]))[object_id]
            pin = _Pin(engine, stored, keep_alive)

        def following(after: Parts, count: int) -> list[tuple[Parts, StoredObject]]:
            return engine.read(
                lambda snap: reading.following(snap, operations.root_of(snap, location), after, count)
            )

        scan = (location.item, location.version.number if location.version else None)
        source = engine.open_object(stored, Place(scan, location.path, following))
        return ObjectFile(source, entry.size, pin)

    def _prepare(self, parts: Parts) -> None:
        """Before reading the past: what the `@…` means is a version, and its record is in the store."""
        if len(parts) < TABLE_DEPTH or "@" not in (name := parts[TABLE_DEPTH - 1]):
            return
        engine, schema = self.engine, parts[: TABLE_DEPTH - 1]

        def look(snap: Snapshot) -> tuple[Item | None, Item | None]:
            table = namespace.search(snap, (*schema, name.partition("@")[0]))
            return table, table and operations.unversioned_table(snap, Location(table.parent), name)

        table, unversioned = engine.read(look)
        if unversioned:
            reading.capture_heads(engine, [unversioned.id])
        elif table and (table.is_dirty or table.unfinished == "open"):
            # Its writer may have ended with no chance to do this, as the workers of a pool do.
            unmounted.capture_ripe(engine, [table.id])
        reading.wait_for_journal(engine)

    def _view(self, parts: Parts) -> tuple[ItemId, "DeltaView"]:
        from clonefs.delta.view import DeltaView

        name = (*parts[: TABLE_DEPTH - 1], parts[TABLE_DEPTH - 1].removesuffix(DELTA_SUFFIX))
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


def _existing(snap: Snapshot, parts: Parts) -> tuple[Location, operations.Found]:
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
