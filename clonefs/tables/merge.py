"""Combining two sides' changes to a table, file by file."""

import stat

from msgspec.structs import replace

from clonefs.catalog import nodes, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import NodeId
from clonefs.errors import Conflict


def same_rights(first: Attributes, second: Attributes) -> bool:
    return (first.mode, first.uid, first.gid, first.xattrs) == (
        second.mode,
        second.uid,
        second.gid,
        second.xattrs,
    )


def rights(what: str, ancestor: Attributes | None, ours: Attributes, theirs: Attributes) -> Attributes:
    """`theirs`, with our change of permissions. `ancestor` is `None` for a directory that both sides made."""
    if ancestor is None:
        if _may_admit_more(theirs, ours):
            raise Conflict(f"both sides have made {what}, with different permissions")
        return theirs
    if same_rights(ours, ancestor) or same_rights(ours, theirs):
        return theirs
    if not same_rights(theirs, ancestor):
        raise Conflict(f"both sides have changed the permissions of {what}")
    return replace(ours, mtime=theirs.mtime, atime=theirs.atime)


def _may_admit_more(directory: Attributes, than: Attributes) -> bool:
    """The owner counts only if nobody else may enter: two users of one team often make the same directory."""
    if than.mode & stat.S_IXOTH:
        return False
    if not than.mode & stat.S_IXGRP and directory.uid != than.uid:
        return True
    wider = directory.mode & ~than.mode & (stat.S_IXGRP | stat.S_IXOTH)
    return bool(wider) or (directory.gid, directory.xattrs) != (than.gid, than.xattrs)


def _same(first: Entry | None, second: Entry | None) -> bool:
    """Equal but for what comes from elsewhere: a rename's ctime, and a directory's times and contents."""
    if first is None or second is None:
        return first is second
    # A file written again with the same bytes has still been overwritten.
    rewritten = not first.is_directory and first.attributes.mtime != second.attributes.mtime
    return first.has_content_of(second) and same_rights(first.attributes, second.attributes) and not rewritten


def differ(snap: Snapshot, old: NodeId | None, new: NodeId | None) -> bool:
    return any(not _same(change.old, change.new) for change in tree.diff(snap, old, new))


def trees(
    txn: Transaction, name: str, ancestor: NodeId | None, ours: NodeId | None, theirs: NodeId | None
) -> NodeId | None:
    """`theirs`, with the changes that lead from `ancestor` to `ours`. The cost follows those changes."""
    nodes.seal(txn, ours, theirs)
    edits: dict[Parts, Entry | None] = {}
    directories: dict[Parts, Entry] = {}
    emptied: list[Parts] = []
    for change in tree.diff(txn, ancestor, ours):
        path, old, new = change.path, change.old, change.new
        if new and new.is_directory:
            directories[path] = replace(new, child=None, totals=None)
        if _same(old, new):
            continue
        other, shown = tree.lookup(txn, theirs, path), f"{'/'.join(path)} in {name}"
        if old and old.is_directory and new is None:
            emptied.append(path)
        elif new and new.is_directory and other and other.is_directory:
            before = old.attributes if old and old.is_directory else None
            edits[path] = replace(other, attributes=rights(shown, before, new.attributes, other.attributes))
        elif (_same(old, other) and (old and old.child) == (other and other.child)) or (
            path in directories and not other
        ):
            edits[path] = directories.get(path, new)
        elif not (new and other and new.has_content_of(other)):
            what = "removed" if new is None and other is None else "changed"
            raise Conflict(f"both sides have {what} {shown}")
        elif old and old.is_file and new.is_file:
            edits[path] = replace(
                other, attributes=rights(shown, old.attributes, new.attributes, other.attributes)
            )
    for path in [path for path, entry in edits.items() if entry]:
        for parent in (path[:depth] for depth in range(1, len(path)) if path[:depth] not in edits):
            if (other := tree.lookup(txn, theirs, parent)) is None:
                edits[parent] = directories[parent]
            elif not other.is_directory:
                raise Conflict(
                    f"one side has made {'/'.join(parent)} in {name} a file, and the other wrote inside it"
                )
    merged = tree.edit(txn, theirs, edits, Attributes())
    # A directory that we removed stays if the other side has put something into it.
    for path in reversed(emptied):
        if (left := tree.lookup(txn, merged, path)) and left.is_directory and left.child is None:
            merged = tree.edit(txn, merged, {path: None}, Attributes())
    return merged


def metadata(name: str, ancestor: Metadata, ours: Metadata, theirs: Metadata) -> Metadata:
    merged = {}
    for field in Metadata.__struct_fields__:
        old, new, other = (getattr(side, field) for side in (ancestor, ours, theirs))
        if old not in (new, other) and new != other:
            raise Conflict(f"both sides have changed the {field.replace('_', ' ')} of {name}")
        merged[field] = other if new == old else new
    return Metadata(**merged)
