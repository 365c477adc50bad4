"""`cp`: GNU's operand rules, where every copy shares its data."""

import stat
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import btree, items, nodes, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH, Item
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId
from clonefs.errors import InvalidInput, IsADirectory, NotADirectory, NotFound, Refused
from clonefs.tables import clone, history, locations, names, namespace, operations, permissions, selection
from clonefs.tables.locations import Found, Location


class Operand(Struct, frozen=True):
    parts: Parts
    typed: str

    @property
    def contents_only(self) -> bool:
        """`dir/.` means what the directory holds."""
        return self.typed == "." or self.typed.rstrip("/").endswith("/.")


class Copier:
    def __init__(self, txn: Transaction, *, recursive: bool, archive: bool) -> None:
        self._txn = txn
        self._recursive, self._archive = recursive or archive, archive
        self._edits: dict[ItemId, dict[Parts, Entry | None]] = {}
        self.cloned_heads: list[selection.Source] = []

    def copy(self, sources: Sequence[Operand], target: Operand, *, into: bool) -> None:
        """`into` is false for `-T`: the target is the copy even if it is a directory."""
        txn = self._txn
        existing = locations.resolve(txn, target.parts)[1]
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
        origin, found = locations.resolve(txn, source)
        if found is None:
            raise NotFound(f"there is no {shown} to copy.")
        if found.entry.is_directory and not self._recursive:
            raise IsADirectory(f"{shown} is a directory. Add -r to copy it.")
        if must_be_directory and not found.entry.is_directory:
            raise NotADirectory(f"there is no directory {'/'.join(target)} to copy {shown} into.")
        if target[: len(source)] == source:
            raise InvalidInput(f"cannot copy {shown} onto or into itself.")
        place, existing = locations.resolve(txn, target)
        if existing and existing.entry.is_directory != found.entry.is_directory:
            error = IsADirectory if existing.entry.is_directory else NotADirectory
            raise error(f"cannot copy {shown} over {'/'.join(target)}: only one of them is a directory.")
        if existing is None and len(source) == len(target) <= TABLE_DEPTH:
            name = names.of_path(source, txn.now)
            selected = selection.select(txn, name)
            clone.create(txn, selected, names.checked(target), clone.Options())
            if name.when is None:
                self.cloned_heads.append(selected)
        elif len(source) < TABLE_DEPTH or len(target) < TABLE_DEPTH:
            if existing is None:
                raise Refused(
                    f"cannot copy {shown} to {'/'.join(target)}: files go at database/schema/table/."
                )
            for child in locations.listing(txn, origin):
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
