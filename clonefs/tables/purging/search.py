"""Which versions of which tables hold a row that `purge --where` is to end. No file is read twice."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing

import pyarrow as pa
from msgspec import Struct

from clonefs.catalog import nodes, versions
from clonefs.catalog.connection import batched
from clonefs.catalog.entry import NOTHING, Entry, Parts, Totals, is_data_file
from clonefs.catalog.items import ROOT, Item
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import Format, ItemId, NodeId, ObjectId, StoredObject
from clonefs.catalog.versions import Version
from clonefs.errors import InvalidInput, Refused
from clonefs.tables import namespace, reach, reading, selection
from clonefs.tables.names import Name
from clonefs.tables.purging.plan import Ending, Survivor, listed, protected
from clonefs.tables.reading import OpenTable, State, TableFile
from clonefs.tables.rows import columns
from clonefs.tables.rows.duck import Duck, condition, identifier
from clonefs.tables.rows.rows import Rows

_FILES_PER_QUERY = 2000
#: Valid Parquet that holds no rows of its own.
_SUMMARIES = ("_metadata", "_common_metadata")
#: What jobs leave beside their files. Any other file may hold rows, even one that readers pass over.
_MARKER = re.compile(r"_SUCCESS|_(started|committed)_\w+|\..*\.crc")
_Match = tuple[Parts, Entry, int]


class _Table(Struct):
    parts: Parts
    item: Item
    versions: list[Version]
    #: Its columns at any time.
    schema: pa.Schema

    @property
    def format(self) -> str | None:
        return self.versions[-1].totals.table_format if self.versions else None


class _Findings:
    """What is known of files under one declared schema, which decides how their values are read."""

    def __init__(self) -> None:
        self.walked: set[tuple[NodeId, Parts]] = set()
        #: By directory and object, since directories hold partition values.
        self.read: set[tuple[Parts, ObjectId]] = set()
        self.rows: dict[tuple[Parts, ObjectId], int] = {}
        #: Partitions that hold no data, and whether their names are those of rows to purge.
        self.husks: dict[Parts, bool] = {}


class RowSearch:
    """The caller is inside `lease.looking()`."""

    def __init__(self, duck: Duck, parts: Parts, predicate: str) -> None:
        self.duck, self.predicate = duck, predicate
        self._parts = parts
        self.mentioned = _columns_in(duck, predicate)
        #: Every object that has been found to hold such a row.
        self.matched: dict[ObjectId, StoredObject] = {}
        self._findings: defaultdict[bytes | None, _Findings] = defaultdict(_Findings)
        self._fields: dict[str, pa.Field] = {}
        self._unchecked: dict[ObjectId, str] = {}
        self._tables: dict[ItemId, _Table] = {}
        self._nodes_with_husks: set[NodeId] = set()

    def survey(self) -> tuple[list[Ending], list[Survivor]]:
        """The tables as they are now. Heads are taken to equal their newest versions."""
        with self.duck.engine.catalog.snapshot() as snap:
            rows = reach.all_items(snap)
            everything = {item.id: (name, item) for name, item in rows if item.is_table}
            kin = _Kinship(snap, (item for _, item in everything.values()))
            inside = [item for name, item in rows if name[: len(self._parts)] == self._parts]
            named = [item.id for item in inside if item.is_table]
            named += selection.tables_once_in(snap, [item for item in inside if not item.is_table])
            self._tables, joining, first = {}, kin.relatives(named), True
            while joining or first:
                tables = [self._load(snap, *everything[key]) for key in sorted(joining)]
                if first:
                    self._require_usable(tables)
                for table in tables:
                    self._tables[table.item.id] = table
                    self._search(snap, table)
                outside = set().union(*reach.holders(snap, self.matched).values()) - self._tables.keys()
                leading = reach.above(snap, self.matched, self._nodes_with_husks)
                sharing = [
                    key for key in outside if self._shares(snap, self._load(snap, *everything[key]), leading)
                ]
                joining, first = kin.relatives(sharing) - self._tables.keys(), False
            return self._endings(snap, leading)

    def let_go_by(self, snap: Snapshot, endings: list[Ending]) -> set[ObjectId]:
        """The matched objects that no other table holds."""
        ending = {one.item.id for one in endings}
        holders = reach.holders(snap, self.matched)
        return {stored for stored, tables in holders.items() if tables and tables <= ending}

    def rows(self, table: ItemId, files: list[TableFile]) -> Rows:
        """Some of a table's files, with the columns that the predicate names."""
        return self._rows(self._tables[table], files)

    def _load(self, snap: Snapshot, parts: Parts, item: Item) -> _Table:
        found = versions.everything(snap, item.id)
        schemas = dict.fromkeys(one for version in found for one in version.totals.schemas)
        keys = dict.fromkeys(key for version in found for key in version.totals.partition_keys)
        totals = Totals(schemas=tuple(schemas), partition_keys=tuple(keys))
        return _Table(parts, item, found, columns.table_schema(snap, totals, item.metadata))

    def _require_usable(self, tables: list[_Table]) -> None:
        for table in tables:
            if table.parts == self._parts and table.item.dropped is None and table.format:
                raise Refused(
                    f"{'.'.join(table.parts)} holds a table in the {table.format} format, whose files only"
                    " its own engines may rewrite. Delete and vacuum there, then purge with --history."
                )
            for field in table.schema:
                if field.name.lower() in self.mentioned:
                    self._fields.setdefault(field.name.lower(), field)
        if not self._fields:
            raise InvalidInput(
                f"{self.predicate[:200]!r} names no column of {'.'.join(self._parts)}. Write a condition such"
                " as `customer_id = 42`, with text in single quotes. See `clonefs describe`."
            )

    def _rows(self, table: _Table, files: list[TableFile]) -> Rows:
        own = {field.name.lower(): field for field in table.schema if field.name.lower() in self.mentioned}
        totals = Totals(schemas=tuple({file.entry.schema for file in files if file.entry.schema}))
        root = table.versions[-1].root if table.versions else None
        state = State(Name(table.parts), table.item, root, totals, Metadata())
        opened = self.duck.held.enter_context(OpenTable(self.duck.engine, state))
        return Rows(self.duck, opened, files, pa.schema((self._fields | own).values()))

    def _search(self, snap: Snapshot, table: _Table) -> None:
        # Otherwise `customer IS NULL` would empty every table of a schema that has no customers.
        if table.schema.names and self.mentioned.isdisjoint(name.lower() for name in table.schema.names):
            return
        findings = self._findings[table.item.metadata.declared_schema]

        def readable() -> Iterator[tuple[Parts, Entry]]:
            for version in reversed(table.versions):
                for node, path, entry in _walk(snap, version.root, (), findings.walked):
                    if entry.object and self._is_readable(table, path, entry):
                        yield path, entry
                    elif _is_husk(entry) and not table.format:
                        if path not in findings.husks:
                            findings.husks[path] = self._is_named_for_such_rows(table, path)
                        if findings.husks[path]:
                            self._nodes_with_husks.add(node)

        self._read(snap, table, readable())

    def _is_named_for_such_rows(self, table: _Table, directory: Parts) -> bool:
        """`email=…/` gives the value away even with no row left in it."""
        if self.mentioned.isdisjoint(key.lower() for key in columns.partition_values((directory[-1], ""))):
            return False
        values = {key.lower(): text for key, text in columns.partition_values((*directory, "")).items()}
        types = self._rows(table, []).types
        row = ", ".join(f"TRY_CAST(? AS {kind}) AS {identifier(name)}" for name, kind in types.items())
        query = f"SELECT 1 FROM (SELECT {row}) WHERE {condition(self.predicate)}"
        return bool(self.duck.db.execute(query, [values.get(name.lower()) for name in types]).fetchall())

    def _is_readable(self, table: _Table, path: Parts, entry: Entry) -> bool:
        if path[-1] in _SUMMARIES or (table.format and not is_data_file(path, entry)):
            return False
        if entry.schema is None and not (entry.format is Format.OTHER and _MARKER.fullmatch(path[-1])):
            assert entry.object is not None
            self._unchecked[entry.object] = f"{'.'.join(table.parts)}/{'/'.join(path)}"
        return entry.schema is not None and bool(entry.rows)

    def _read(self, snap: Snapshot, table: _Table, files: Iterable[tuple[Parts, Entry]]) -> None:
        findings = self._findings[table.item.metadata.declared_schema]

        def unread() -> Iterator[tuple[Parts, Entry]]:
            for path, entry in files:
                if entry.object and (key := (path[:-1], entry.object)) not in findings.read:
                    findings.read.add(key)
                    yield path, entry

        for batch in batched(reading.with_objects(snap, unread()), _FILES_PER_QUERY):
            with closing(self._rows(table, batch)) as searched:
                matching = searched.matching(self.predicate)
            for file, rows in matching:
                assert file.stored is not None
                findings.rows[file.path[:-1], file.stored.id] = rows
                self.matched[file.stored.id] = file.stored

    def _shares(self, snap: Snapshot, table: _Table, leading: set[NodeId]) -> bool:
        """Whether a matched object holds such a row here too, where it may lie in another partition."""
        walked: set[tuple[NodeId, Parts]] = set()
        files = [
            (path, entry)
            for version in table.versions
            for _, path, entry in _walk(snap, version.root, (), walked, leading)
            if entry.object in self.matched
        ]
        self._read(snap, table, files)
        rows = self._findings[table.item.metadata.declared_schema].rows
        return any((path[:-1], entry.object) in rows for path, entry in files)

    def _endings(self, snap: Snapshot, leading: set[NodeId]) -> tuple[list[Ending], list[Survivor]]:
        endings, survivors = [], []
        known: dict[tuple[bytes | None, NodeId, Parts], list[_Match]] = {}

        def matches(declared: bytes | None, node: NodeId | None, above: Parts) -> list[_Match]:
            if node is None or node not in leading:
                return []
            if (declared, node, above) not in known:
                found = known[declared, node, above] = []
                for entry in nodes.load(snap, node).entries:
                    path = (*above, entry.name)
                    if entry.object and (rows := self._findings[declared].rows.get((above, entry.object))):
                        found.append((path, entry, rows))
                    elif _is_husk(entry) and self._findings[declared].husks.get(path):
                        found.append((path, entry, 0))
                    found += matches(declared, entry.child, path if entry.is_directory else above)
            return known[declared, node, above]

        for table in self._tables.values():
            item, name, declared = table.item, ".".join(table.parts), table.item.metadata.declared_schema
            if not (holding := [one for one in table.versions if matches(declared, one.root, ())]):
                continue
            if namespace.protector(snap, item):
                survivors.append(protected(name))
            elif table.format and item.dropped is None:
                message = (
                    f"{name} is in the {table.format} format. Delete and vacuum the rows with its engine."
                )
                survivors.append(Survivor("format", message))
            elif item.dropped is None:
                endings.append(
                    Ending(table.parts, item, holding, matches(declared, table.versions[-1].root, ()))
                )
            else:
                # Without the version that `undrop` would give, the others are out of everybody's reach.
                is_lost = any(one.number in (item.version, item.whole_version) for one in holding)
                endings.append(Ending(table.parts, item, table.versions if is_lost else holding))
        return endings, survivors + self._unreadable(snap, endings)

    def _unreadable(self, snap: Snapshot, endings: list[Ending]) -> list[Survivor]:
        ending = {version.id for one in endings for version in one.versions}
        holders = reach.holders(snap, self._unchecked, ending)
        if names := [name for key, name in self._unchecked.items() if holders[key] & self._tables.keys()]:
            message = (
                f"{listed(names)} cannot be searched, being no readable Parquet. Check by hand,"
                " and after removing any, purge with --history."
            )
            return [Survivor("unchecked", message)]
        return []


def _walk(
    snap: Snapshot,
    node: NodeId | None,
    above: Parts,
    walked: set[tuple[NodeId, Parts]],
    within: set[NodeId] | None = None,
) -> Iterator[tuple[NodeId, Parts, Entry]]:
    """The entries of nodes that have not been `walked` at this path."""
    if node is None or (node, above) in walked or (within is not None and node not in within):
        return
    walked.add((node, above))
    for entry in nodes.load(snap, node).entries:
        path = (*above, entry.name)
        yield node, path, entry
        if entry.child:
            yield from _walk(snap, entry.child, path if entry.is_directory else above, walked, within)


def _is_husk(entry: Entry) -> bool:
    """A directory with nothing in it but files like `_SUCCESS`."""
    inside = entry.totals or NOTHING
    return entry.is_directory and not (inside.data_files or inside.other_files or inside.unfinished)


class _Kinship:
    """Who is related to whom by cloning, in either direction and through tables that are long gone."""

    def __init__(self, snap: Snapshot, tables: Iterable[Item]) -> None:
        self._tables: set[ItemId] = set()
        self._links: defaultdict[ItemId, set[ItemId]] = defaultdict(set)
        for table in tables:
            self._tables.add(table.id)
            if table.base is None or namespace.has_base_elsewhere(snap, table):
                continue
            for other in {table.base.item, table.base.family} - {ItemId(0), ROOT}:
                self._links[table.id].add(other)
                self._links[other].add(table.id)

    def relatives(self, tables: Iterable[ItemId]) -> set[ItemId]:
        found = level = set(tables)
        while level := {other for table in level for other in self._links[table]} - found:
            found = found | level
        return found & self._tables


def _columns_in(duck: Duck, predicate: str) -> set[str]:
    """In lower case, every name in a predicate that could be a column's."""
    query = f"SELECT 1 WHERE {condition(predicate)}"
    [(parsed,)] = duck.db.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchall()
    names: set[str] = set()
    json.loads(parsed, object_hook=lambda part: names.update(part.get("column_names", ())))
    return {name.lower() for name in names}
