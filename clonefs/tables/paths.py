"""Changes by path from the volume's root, for a process that has no mount and no kernel to walk them."""

import stat

from msgspec.structs import replace

from clonefs.catalog import items, objects, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import ROOT, TABLE_DEPTH
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import StoredObject
from clonefs.errors import AlreadyExists, IsADirectory, NotADirectory, NotFound, ReadOnly, Refused
from clonefs.tables import history, locations, names, namespace, operations, permissions
from clonefs.tables.locations import Found, Location


def require_changeable(parts: Parts) -> None:
    if any("@" in name for name in parts[:TABLE_DEPTH]):
        raise ReadOnly(
            f"{'/'.join(parts[:TABLE_DEPTH])} cannot change: @ names a version or a view."
            " Clone it to get a writable table."
        )


def require_file_path(parts: Parts) -> None:
    require_changeable(parts)
    if len(parts) <= TABLE_DEPTH:
        raise Refused(f"cannot write the file {'/'.join(parts)}: files go inside database/schema/table/.")
    names.checked(parts[:TABLE_DEPTH])
    names.check_path(parts[TABLE_DEPTH:])


def existing(snap: Snapshot, parts: Parts) -> tuple[Location, Found]:
    location, found = locations.resolve(snap, parts)
    if found is not None:
        return location, found
    if len(parts) <= TABLE_DEPTH and "." not in "".join(parts[:-1]):
        # This says why: dropped, expired, or perhaps misspelt.
        wanted = names.of_path(parts, snap.now)
        history.resolve(snap, namespace.find(snap, wanted.parts), wanted.when)
    raise NotFound(f"there is no {'/'.join(parts)}.")


def make_directories(txn: Transaction, parts: Parts, start: Location | None = None) -> tuple[Location, Entry]:
    """`mkdir -p`, from the volume's root or from `start`."""
    location = start or Location(ROOT)
    found = locations.describe(txn, location)
    assert found is not None
    for name in parts:
        above = found.entry.attributes
        found = locations.lookup(txn, location, name) or operations.create(
            txn, location, Entry(name, namespace.new_directory(txn, above)), mtime=txn.now
        )
        if not found.entry.is_directory:
            raise NotADirectory(f"{name} is a file, so nothing can go inside it.")
        location = location.child(name) if found.item is None else Location(found.item)
    return location, found.entry


def put_file(
    txn: Transaction,
    location: Location,
    stored: StoredObject | None,
    *,
    mode: int = 0o666,
    exclusive: bool = False,
    mtime: int,
) -> None:
    """A file that is overwritten keeps its owner and permissions."""
    table, path, actor = operations.writable_table(txn, location), location.path, txn.actor
    if (old := locations.describe(txn, location)) and exclusive:
        raise AlreadyExists(f"{'/'.join(path)} already exists in {namespace.full_name(txn, table)}.")
    if old and old.entry.is_file:
        attributes = replace(old.entry.attributes, ctime=txn.now, atime=None)
    else:
        parent = make_directories(txn, path[:-1], Location(table.id))[1].attributes
        attributes = permissions.for_new(
            parent, stat.S_IFREG | mode, actor.uid, actor.gid, actor.umask, txn.now
        )
    entry = objects.entry_for(path[-1], replace(attributes, mtime=mtime), stored)
    operations.put(txn, location, entry, own=False, mtime=txn.now)


def file_location(txn: Transaction, parts: Parts) -> Location:
    """Where a file at this path would be, in a table that is made if missing."""
    require_file_path(parts)
    return Location(make_directories(txn, parts[:TABLE_DEPTH])[0].item, parts[TABLE_DEPTH:])


def share_file(txn: Transaction, source: Entry, target: Parts) -> None:
    stored = objects.load(txn, [source.object])[source.object] if source.object else None
    put_file(txn, file_location(txn, target), stored, mode=source.attributes.mode & 0o777, mtime=txn.now)


def move(txn: Transaction, source: Parts, target: Parts) -> None:
    if not source or not target:
        raise Refused("the volume itself cannot be moved or replaced.")
    require_changeable(source)
    require_changeable(target)
    existing(txn, source)
    old, new = existing(txn, source[:-1])[0], make_directories(txn, target[:-1])[0]
    operations.rename(txn, (old, source[-1]), (new, target[-1]), mtime=txn.now)


def remove(txn: Transaction, parts: Parts, *, is_directory: bool | None, recursive: bool = False) -> None:
    """`unlink` or `rmdir`, or with `None` whichever fits. `recursive` first empties a directory."""
    if not parts:
        raise Refused("the volume itself cannot be removed. Name a database, schema or table.")
    require_changeable(parts)
    location, found = existing(txn, parts)
    if found.entry.is_directory and is_directory is False:
        raise IsADirectory(f"{'/'.join(parts)} is a directory. Remove it with recursive=True.")
    if found.item is not None:
        namespace.require_unprotected(txn, namespace.by_id(txn, found.item), "remove")
    if recursive and len(parts) < TABLE_DEPTH:
        for child in locations.listing(txn, location):
            remove(txn, (*parts, child.entry.name), is_directory=True, recursive=True)
    elif recursive and found.entry.child is not None:
        _empty(txn, location, found.entry)
    directory = found.entry.is_directory if is_directory is None else is_directory
    parent = existing(txn, parts[:-1])[0]
    operations.remove(txn, parent, parts[-1], is_directory=directory, own=False, mtime=txn.now)


def _empty(txn: Transaction, location: Location, entry: Entry) -> None:
    if location.path:
        table = operations.keep_work_of_others(txn, operations.writable_table(txn, location))
        emptied = {location.path: replace(entry, child=None, totals=None)}
        head = tree.edit(txn, table.head, emptied, Attributes())
    else:
        # The table is about to be dropped, and `undrop` brings back only what a version holds.
        table, head = history.capture(txn, namespace.by_id(txn, location.item)), None
    txn.touch(table.id, location.path)
    items.save(txn, table, history.changed(txn, table, head, wrote=False))
