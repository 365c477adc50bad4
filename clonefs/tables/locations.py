"""Looking up and listing paths, in heads and versions, for every face that has paths."""

import stat
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import btree, items, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH, Item
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import ItemId, NodeId
from clonefs.catalog.versions import Version
from clonefs.errors import (
    InvalidInput,
    NotFound,
)
from clonefs.tables import grants, history, names, namespace, permissions


class Location(Struct, frozen=True):
    """A database, schema or table, or a path in a table's head or in one of its versions."""

    item: ItemId
    path: Parts = ()
    version: Version | None = None

    def child(self, name: str) -> "Location":
        return Location(self.item, (*self.path, name), self.version)


class Found(Struct, frozen=True, gc=False):
    """What a name stands for. Down to tables it is an item; with `@…`, a version of one."""

    entry: Entry
    item: ItemId | None = None
    version: Version | None = None


def found_item(item: Item, name: str | None = None, version: Version | None = None) -> Found:
    # A version has the table's present permissions, so that a revocation covers history.
    attributes = replace(item.attributes, mtime=version.time) if version else item.attributes
    root, totals = (version.root, version.totals) if version else (item.head, item.totals)
    return Found(Entry(name or item.name, attributes, root, totals), item.id, version)


def as_owned(entry: Entry, table: Item) -> Entry:
    attributes = permissions.claimed(entry.attributes, table.claim)
    return entry if attributes is entry.attributes else replace(entry, attributes=attributes)


def as_shown(entry: Entry, table: Item) -> Found:
    entry = as_owned(entry, table)
    if table.attributes.xattrs and entry.is_directory:
        entry = replace(entry, attributes=grants.opened(entry.attributes, table))
    return Found(entry)


def _open(snap: Snapshot, location: Location) -> tuple[Item, NodeId | None]:
    """The item, and the root of the tree that the location lies in."""
    if location.version is None:
        item = namespace.by_id(snap, location.item)
        return item, item.head
    # A version that is in use outlives its table.
    gone = Item(location.item, items.ROOT, "", TABLE_DEPTH, Attributes(stat.S_IFDIR), 0)
    return items.get(snap, location.item) or gone, location.version.root


def _open_directory(snap: Snapshot, directory: Location) -> tuple[Item, NodeId | None]:
    item, root = _open(snap, directory)
    if directory.path:
        entry = tree.lookup(snap, root, directory.path)
        root = entry.child if entry else None
    return item, root


def root_of(snap: Snapshot, location: Location) -> NodeId | None:
    return _open(snap, location)[1]


def describe(snap: Snapshot, location: Location) -> Found | None:
    item, root = _open(snap, location)
    if not location.path:
        return found_item(item, version=location.version)
    entry = tree.lookup(snap, root, location.path)
    return as_shown(entry, item) if entry else None


def lookup(snap: Snapshot, directory: Location, name: str) -> Found | None:
    item, root = _open(snap, directory)
    if item.is_table:
        entry = tree.lookup(snap, root, (*directory.path, name))
        return as_shown(entry, item) if entry else None
    table_name, at, suffix = name.partition("@")
    child = items.child(snap, item.id, table_name)
    if child is None or not at:
        return found_item(child) if child else None
    try:
        version = history.resolve(snap, child, names.parse_when(suffix, snap.now)) if child.is_table else None
    except (NotFound, InvalidInput):
        return None
    return found_item(child, name, version) if version else None


def lookup_all(snap: Snapshot, directory: Location, wanted: Sequence[str]) -> list[Found | None]:
    """As `lookup` for each name, with one walk to the directory."""
    item, root = _open_directory(snap, directory)
    if not item.is_table:
        return [lookup(snap, directory, name) for name in wanted]
    entries = (btree.find(snap, root, name) for name in wanted)
    return [as_shown(entry, item) if entry else None for entry in entries]


def is_table(snap: Snapshot, item: ItemId) -> bool:
    return namespace.by_id(snap, item).is_table


def resolve(snap: Snapshot, parts: Parts) -> tuple[Location, Found | None]:
    """A path from the volume's root. If it is missing above a table's files, the location is its parent's."""
    location = Location(items.ROOT)
    found = describe(snap, location)
    for depth, name in enumerate(parts[:TABLE_DEPTH], 1):
        if (found := lookup(snap, location, name)) is None or found.item is None:
            if depth < len(parts):
                # This names the part that is missing, and why.
                wanted = names.of_path(parts[:depth], snap.now)
                history.resolve(snap, namespace.find(snap, wanted.parts), wanted.when)
                raise NotFound(f"there is no {'/'.join(parts[:depth])}.")
            return location, None
        location = Location(found.item, (), found.version)
    if len(parts) <= TABLE_DEPTH:
        return location, found
    location = replace(location, path=parts[TABLE_DEPTH:])
    return location, describe(snap, location)


def listing(snap: Snapshot, directory: Location, after: str = "", limit: int | None = None) -> list[Found]:
    """What a directory holds, in name order, from just after the name `after`."""
    item, root = _open_directory(snap, directory)
    if not item.is_table:
        children = items.children(snap, item.id, after, 1 << 62 if limit is None else limit + 1)
        return [found_item(child) for child in children if child.name != after][:limit]
    entries = (entry for entry in btree.scan(snap, root, after) if entry.name != after)
    return [as_shown(entry, item) for entry in islice(entries, limit)]
