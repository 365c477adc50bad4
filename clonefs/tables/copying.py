"""`cp`: GNU's operand rules, where every copy shares its data."""

import os
import stat
from collections.abc import Sequence

from msgspec.structs import replace

from clonefs.catalog import btree, items, nodes, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH, Item
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId
from clonefs.errors import InvalidInput, IsADirectory, NotADirectory, NotFound, Refused
from clonefs.tables import (
    addressing,
    clone,
    cloning,
    delta_log,
    history,
    names,
    namespace,
    operations,
    permissions,
    reading,
)
from clonefs.tables.engine import Engine
from clonefs.tables.operations import Found, Location


class Operand:
    def __init__(self, parts: Parts, typed: str) -> None:
        self.parts, self.typed = parts, typed
        #: `dir/.` means what the directory holds.
        self.contents_only = typed == "." or typed.rstrip("/").endswith("/.")


def run(
    engine: Engine,
    sources: Sequence[str | os.PathLike[str]],
    destination: str | os.PathLike[str],
    *,
    recursive: bool,
    archive: bool,
    into: bool,
) -> list[str]:
    """Returns what the copies of whole tables lack."""

    def operand(path: str | os.PathLike[str], *, follow: bool) -> Operand:
        typed = os.fspath(path)
        return Operand(addressing.parts_in_mount(engine, path, follow=follow or typed.endswith("/")), typed)

    def work(txn: Transaction) -> list[clone.Source]:
        copier = Copier(txn, recursive=recursive, archive=archive)
        copier.copy(copied, target, into=into)
        return copier.cloned

    copied = [operand(source, follow=not (recursive or archive)) for source in sources]
    target = operand(destination, follow=True)
    replies = reading.catch_up(engine)
    for source in copied:
        if 0 < len(source.parts) <= TABLE_DEPTH:
            delta_log.require_self_contained(engine, names.parse(".".join(source.parts), engine.now()))
    cloned = engine.write(work)
    engine.announce()
    return cloning.notes(cloned, replies)


class Copier:
    def __init__(self, txn: Transaction, *, recursive: bool, archive: bool) -> None:
        self._txn = txn
        self._recursive, self._archive = recursive or archive, archive
        self._edits: dict[ItemId, dict[Parts, Entry | None]] = {}
        self.cloned: list[clone.Source] = []

    def copy(self, sources: Sequence[Operand], target: Operand, *, into: bool) -> None:
        """`into` is false for `-T`: the target is the copy even if it is a directory."""
        txn = self._txn
        existing = operations.resolve(txn, target.parts)[1]
        inside = into and existing is not None and existing.entry.is_directory
        if not inside and len(sources) > 1:
            raise NotADirectory(f"{target.typed} is not a directory, so it cannot take several sources.")
        for source in sources:
            name = () if source.contents_only or not inside else source.parts[-1:]
            if len(source.parts) == len(target.parts) + 1 == TABLE_DEPTH:
                name = tuple(part.partition("@")[0] for part in name)
            self._copy(
                source.parts,
                (*target.parts, *name),
                must_be_directory=not inside and target.typed.endswith("/"),
            )
        for table_id, edits in self._edits.items():
            table = namespace.by_id(txn, table_id)
            # Before the edit, which would otherwise change in place a head that no version holds.
            table = history.capture(txn, table)
            head = tree.edit(txn, table.head, edits, namespace.new_directory(txn, table.attributes))
            history.replace_head(txn, table, head, table.metadata, "cp")

    def _copy(self, source: Parts, target: Parts, *, must_be_directory: bool = False) -> None:
        txn, shown = self._txn, "/".join(source)
        origin, found = operations.resolve(txn, source)
        if found is None:
            raise NotFound(f"there is no {shown} to copy.")
        if found.entry.is_directory and not self._recursive:
            raise IsADirectory(f"{shown} is a directory. Add -r to copy it.")
        if must_be_directory and not found.entry.is_directory:
            raise NotADirectory(f"there is no directory {'/'.join(target)} to copy {shown} into.")
        if target[: len(source)] == source:
            raise InvalidInput(f"cannot copy {shown} onto or into itself.")
        place, existing = operations.resolve(txn, target)
        if existing and existing.entry.is_directory != found.entry.is_directory:
            error = IsADirectory if existing.entry.is_directory else NotADirectory
            raise error(f"cannot copy {shown} over {'/'.join(target)}: only one of them is a directory.")
        if existing is None and len(source) == len(target) <= TABLE_DEPTH:
            self.cloned.append(selected := clone.select(txn, names.parse(".".join(source), txn.now)))
            clone.create(txn, selected, names.checked(target), clone.Options())
        elif len(source) < TABLE_DEPTH or len(target) < TABLE_DEPTH:
            if existing is None:
                raise Refused(
                    f"cannot copy {shown} to {'/'.join(target)}: files go at database/schema/table/."
                )
            for child in operations.listing(txn, origin):
                self._copy((*source, child.entry.name), (*target, child.entry.name))
        else:
            self._share(
                origin, found, place if existing or place.path else self._new_table(place, target[-1], found)
            )

    def _new_table(self, schema: Location, name: str, found: Found) -> Location:
        txn = self._txn
        parent = namespace.by_id(txn, schema.item)
        if not found.entry.is_directory:
            operations.writable_table(txn, schema)
        table = namespace.new_item(txn, parent, name, self._attributes(found.entry, parent.attributes))
        self._edits[table.id] = {}
        return Location(items.save(txn, None, table).id)

    def _share(self, origin: Location, found: Found, place: Location) -> None:
        txn = self._txn
        table = operations.writable_table(txn, place)
        if len(place.path) > 1 and not (
            (parent := tree.lookup(txn, table.head, place.path[:-1])) and parent.is_directory
        ):
            raise NotFound(
                f"there is no directory {'/'.join(place.path[:-1])} in {namespace.full_name(txn, table)}."
            )
        if found.entry.totals and found.entry.totals.table_format == "Iceberg":
            raise Refused(
                f"cannot copy {found.entry.name}: a copy of an Iceberg table would write into the original."
            )
        nodes.seal(txn, found.entry.child)
        self._overlay(table, place.path, found.entry)

    def _overlay(self, table: Item, path: Parts, entry: Entry) -> None:
        """A directory that is new there is one pointer; one that exists takes what the source holds."""
        txn = self._txn
        names.check_path(path)
        there = tree.lookup(txn, table.head, path)
        if there and there.is_directory != entry.is_directory:
            raise NotADirectory(f"cannot copy over {'/'.join(path)}: only one side is a directory.")
        if entry.is_directory and (there or not path):
            for child in btree.scan(txn, entry.child):
                self._overlay(table, (*path, child.name), child)
            return
        attributes = self._attributes(entry, table.attributes)
        if there and not self._archive and stat.S_IFMT(there.attributes.mode) == stat.S_IFMT(attributes.mode):
            attributes = replace(there.attributes, mtime=txn.now, ctime=txn.now, atime=None)
        self._edits.setdefault(table.id, {})[path] = replace(entry, attributes=attributes)

    def _attributes(self, entry: Entry, parent: Attributes) -> Attributes:
        txn, actor = self._txn, self._txn.actor
        if self._archive:
            return replace(entry.attributes, ctime=txn.now, owned=txn.now)
        mode = entry.attributes.mode & ~(stat.S_ISUID | stat.S_ISGID)
        return permissions.for_new(parent, mode, actor.uid, actor.gid, actor.umask, txn.now)
