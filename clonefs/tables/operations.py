"""File system calls that change heads, for every face that offers them. They make no version."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from clonefs.catalog import items, nodes, tree, versions
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import SHARED, Snapshot, Transaction
from clonefs.errors import (
    AlreadyExists,
    InvalidInput,
    IsADirectory,
    NotADirectory,
    NotEmpty,
    NotFound,
    ReadOnly,
    Refused,
    WrongLevel,
)
from clonefs.tables import grants, history, lifecycle, names, namespace
from clonefs.tables.locations import Found, Location, as_owned, as_shown, found_item, lookup


def writable_table(snap: Snapshot, location: Location) -> Item:
    item = _changeable(snap, location)
    if not item.is_table:
        raise Refused(
            f"files go inside a table, at database/schema/table/, and {namespace.full_name(snap, item)} is"
            " not a table. Make the missing directories first."
        )
    namespace.require_writable(snap, item)
    return item


def _changeable(snap: Snapshot, location: Location) -> Item:
    if location.version:
        raise ReadOnly(
            f"v{location.version.number} is a version, which cannot change. Clone it to get a writable table."
        )
    return namespace.by_id(snap, location.item)


def _edit(
    txn: Transaction, table: Item, changes: Mapping[Parts, Entry | None], *, wrote: bool, mtime: int | None
) -> None:
    """Change a head. With `mtime`, that becomes the time of each directory that gains or loses a name."""
    edits = dict(changes)
    attributes = table.attributes
    for path in changes:
        txn.touch(table.id, path)
        if mtime is None or path[:-1] in edits:
            continue
        if len(path) == 1:
            attributes = replace(attributes, mtime=mtime, ctime=mtime)
        elif (parent := tree.lookup(txn, table.head, path[:-1])) and parent.is_directory:
            edits[path[:-1]] = replace(
                parent, attributes=replace(parent.attributes, mtime=mtime, ctime=mtime)
            )
    head = tree.edit(txn, table.head, edits, namespace.new_directory(txn, attributes))
    items.save(txn, table, replace(history.changed(txn, table, head, wrote=wrote), attributes=attributes))


def keep_work_of_others(txn: Transaction, table: Item) -> Item:
    """Called before a process removes or overwrites a file that it did not write."""
    return history.capture(txn, table) if history.holds_work_of_others(table, txn.actor.process) else table


def _require_directory(snap: Snapshot, table: Item, path: Parts) -> None:
    if path:
        if (entry := tree.lookup(snap, table.head, path)) is None:
            raise NotFound(f"there is no directory {'/'.join(path)} in {namespace.full_name(snap, table)}.")
        if not entry.is_directory:
            raise NotADirectory(f"{'/'.join(path)} in {namespace.full_name(snap, table)} is not a directory.")


def create(txn: Transaction, directory: Location, entry: Entry, *, mtime: int) -> Found:
    """Claim a name that nobody has: `mkdir`, `link`, `symlink`, `mknod` and `O_EXCL`."""
    parent = _changeable(txn, directory)
    if not parent.is_table and entry.is_directory:
        return found_item(_make_item(txn, parent, entry.name, entry.attributes))
    table = writable_table(txn, directory)
    path = (*directory.path, entry.name)
    names.check_path(path)
    _require_directory(txn, table, directory.path)
    if tree.lookup(txn, table.head, path):
        raise AlreadyExists(f"{'/'.join(path)} already exists in {namespace.full_name(txn, table)}.")
    entry = _owned_now(txn, entry)
    _edit(txn, table, {path: entry}, wrote=True, mtime=mtime)
    return as_shown(entry, table)


def _owned_now(txn: Transaction, entry: Entry) -> Entry:
    """In the catalog's time: this host's clock may be behind the claim of a clone that was just made."""
    return replace(entry, attributes=replace(entry.attributes, owned=txn.now))


def _make_item(txn: Transaction, parent: Item, name: str, attributes: Attributes) -> Item:
    namespace.require_free(txn, parent, name)
    if earlier := lifecycle.predecessor(txn, parent, name):
        item = lifecycle.revive(txn, earlier, parent, name, overwriting=True)
    else:
        item = items.save(txn, None, namespace.new_item(txn, parent, name, attributes))
    return items.save(txn, item, history.changed(txn, item, None, wrote=False)) if item.is_table else item


def put(txn: Transaction, location: Location, entry: Entry, *, own: bool = True, mtime: int) -> None:
    """Give a path a file. Missing directories are made, so that no close loses its bytes.

    `own` says that the caller wrote the file that is replaced.
    """
    table = writable_table(txn, location)
    names.check_path(location.path)
    old = tree.lookup(txn, table.head, location.path)
    if old and old.is_directory:
        raise IsADirectory(f"{'/'.join(location.path)} in {namespace.full_name(txn, table)} is a directory.")
    if old and not own:
        table = keep_work_of_others(txn, table)
    _edit(txn, table, {location.path: _owned_now(txn, entry)}, wrote=True, mtime=None if old else mtime)


def change_attributes(
    txn: Transaction, location: Location, change: Callable[[Attributes], Attributes]
) -> Attributes:
    """Returns the new attributes as the table shows them."""
    item = _changeable(txn, location)
    if not location.path:
        # Also for a snapshot: who may read it is not part of what it holds.
        return namespace.set_attributes(txn, item, change(item.attributes)).attributes
    table = writable_table(txn, location)
    if (entry := tree.lookup(txn, table.head, location.path)) is None:
        raise NotFound(f"there is no {'/'.join(location.path)} in {namespace.full_name(txn, table)}.")
    old = as_owned(entry, table).attributes
    new = grants.changed(old, table, change) if entry.is_directory else change(old)
    entry = _owned_now(txn, replace(entry, attributes=new))
    _edit(txn, table, {location.path: entry}, wrote=False, mtime=None)
    return as_shown(entry, table).entry.attributes


def remove(
    txn: Transaction, directory: Location, name: str, *, is_directory: bool, own: bool, mtime: int
) -> bool:
    """`unlink` or `rmdir`. `own` says that the caller wrote the file.

    Returns false if a protected table was not removed, but had its last whole version put back.
    """
    parent = _changeable(txn, directory)
    if "@" in name and not parent.is_table:
        raise ReadOnly(f"{name} is a version, which cannot be removed.")
    if (found := lookup(txn, directory, name)) is None:
        raise NotFound(f"there is no {name} in {namespace.full_name(txn, parent)}.")
    _require_replaceable(txn, found, by_directory=is_directory)
    if found.item is not None:
        return _remove_item(txn, namespace.by_id(txn, found.item))
    table = writable_table(txn, directory)
    if not own:
        table = keep_work_of_others(txn, table)
    _edit(txn, table, {(*directory.path, name): None}, wrote=False, mtime=mtime)
    return True


def _remove_item(txn: Transaction, item: Item) -> bool:
    if item.is_table and namespace.protector(txn, item):
        if whole := versions.get(txn, item.id, item.whole_version):
            if txn.view == SHARED:
                history.replace_head(
                    txn, item, whole.root, whole.metadata, "restore", f"v{whole.number}: protected"
                )
            else:
                items.update(txn, item, head=whole.root, totals=whole.totals)
        return False
    namespace.require_unprotected(txn, item, "remove")
    lifecycle.mark_dropped(txn, item, removed=True)
    return True


def _require_replaceable(snap: Snapshot, found: Found, *, by_directory: bool) -> None:
    entry = found.entry
    if entry.is_directory and not by_directory:
        raise IsADirectory(f"{entry.name} is a directory.")
    if by_directory and not entry.is_directory:
        raise NotADirectory(f"{entry.name} is not a directory.")
    if entry.child is not None or (found.item is not None and items.children(snap, found.item, limit=1)):
        raise NotEmpty(f"{entry.name} is not empty.")


def rename(
    txn: Transaction,
    source: tuple[Location, str],
    target: tuple[Location, str],
    *,
    replacing: bool = True,
    exchange: bool = False,
    own: bool = False,
    mtime: int,
) -> Found:
    """`renameat2`. `own` says that the caller wrote the file that is replaced. Returns the new target."""
    (old_directory, old_name), (new_directory, new_name) = source, target
    old_parent, new_parent = _changeable(txn, old_directory), _changeable(txn, new_directory)
    moving, taken = lookup(txn, *source), lookup(txn, *target)
    if moving is None or (exchange and taken is None):
        raise NotFound(f"there is no {old_name if moving is None else new_name}.")
    if moving.version or (taken and taken.version):
        raise ReadOnly("a version cannot be renamed or replaced.")
    if old_parent.depth != new_parent.depth:
        if old_parent.is_table and not moving.entry.is_directory:
            writable_table(txn, new_directory)
        raise WrongLevel(f"{old_name} would become something else by that rename.")
    if taken and not exchange:
        if not replacing:
            raise AlreadyExists(f"{new_name} already exists.")
        _require_replaceable(txn, taken, by_directory=moving.entry.is_directory)
    if moving.item is None:
        _rename_entry(txn, old_directory.child(old_name), new_directory.child(new_name), exchange, own, mtime)
    elif taken and taken.item and exchange:
        lifecycle.swap(txn, namespace.by_id(txn, moving.item), namespace.by_id(txn, taken.item))
    else:
        _rename_item(txn, namespace.by_id(txn, moving.item), new_parent, new_name)
    renamed = lookup(txn, *target)
    assert renamed is not None
    return renamed


def _rename_item(txn: Transaction, item: Item, parent: Item, name: str) -> None:
    if taken := items.child(txn, parent.id, name):
        namespace.require_unprotected(txn, taken, "replace")
        lifecycle.mark_dropped(txn, taken, removed=True)
    earlier = lifecycle.predecessor(txn, parent, name)
    # Its files would come under the earlier table's permissions, which only their owner may decide.
    may_give = earlier and item.attributes.uid in (txn.actor.uid, earlier.attributes.uid)
    if (
        earlier is None
        or (txn.actor.uid and not may_give)
        or item.read_only
        or namespace.protector(txn, item)
    ):
        lifecycle.move(txn, item, parent, name)
        return
    # Writing a table aside and moving it over the old one is an overwrite: the name's history goes on.
    item = history.capture(txn, item)
    nodes.seal(txn, item.head)
    continued = lifecycle.revive(txn, earlier, parent, name, overwriting=True)
    if txn.view == SHARED:
        continued = items.update(txn, continued, unfinished=None)
        history.replace_head(txn, continued, item.head, continued.metadata, "rename", f"from {item.name}")
    else:
        items.save(txn, continued, history.changed(txn, continued, item.head, wrote=True))
    lifecycle.mark_dropped(txn, item)


def _rename_entry(
    txn: Transaction, old: Location, new: Location, exchange: bool, own: bool, mtime: int
) -> None:
    source, target = writable_table(txn, old), writable_table(txn, new)
    names.check_path(new.path)
    _require_directory(txn, target, new.path[:-1])
    moving, taken = tree.lookup(txn, source.head, old.path), tree.lookup(txn, target.head, new.path)
    assert moving is not None
    shorter = min(len(old.path), len(new.path))
    if source.id == target.id and old.path[:shorter] == new.path[:shorter]:
        if old.path == new.path:
            return
        raise InvalidInput(f"{'/'.join(old.path)} cannot be moved into itself.")
    if taken and not exchange and not own:
        target = keep_work_of_others(txn, target)
    left = _carried(txn, taken, target, source) if taken and exchange else None
    arrived = _carried(txn, moving, source, target)
    if source.id == target.id:
        _edit(txn, target, {old.path: left, new.path: arrived}, wrote=True, mtime=mtime)
    else:
        _edit(txn, keep_work_of_others(txn, source), {old.path: left}, wrote=exchange, mtime=mtime)
        _edit(txn, target, {new.path: arrived}, wrote=True, mtime=mtime)


def _carried(txn: Transaction, entry: Entry, source: Item, target: Item) -> Entry:
    """An entry that moves keeps the owner that it showed, and so does all that it holds."""

    def as_it_showed(moving: Entry) -> Entry:
        return _owned_now(txn, as_owned(moving, source))

    if source.claim != target.claim:
        edits = {
            path: as_it_showed(below)
            for path, below in tree.walk(txn, entry.child)
            if as_owned(below, source) != as_owned(below, target)
        }
        if edits:
            nodes.seal(txn, entry.child)
            entry = replace(entry, child=tree.edit(txn, entry.child, edits, entry.attributes))
    if source.id != target.id:
        entry = as_it_showed(entry)
    return replace(entry, attributes=replace(entry.attributes, ctime=txn.now))
