"""`clone --deep` and `--to-volume`: copy what the destination lacks, build its trees, then land at once."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from heapq import merge
from itertools import groupby, islice

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import btree, objects
from clonefs.catalog.connection import batched, rows_for
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, NodeId, ObjectId, SchemaId, StoredObject
from clonefs.catalog.versions import Version
from clonefs.errors import Collected
from clonefs.tables import clone, history, namespace, reach, reading, selection, times
from clonefs.tables.draft import Drafts
from clonefs.tables.engine import Engine, Progress
from clonefs.tables.names import Name
from clonefs.tables.reading import TableFile
from clonefs.tables.selection import Source
from clonefs.tables.transfer import sources
from clonefs.tables.transfer.replicas import Replicas

_BATCH = 500
_ATTEMPTS = 3


class _Table(Struct, frozen=True):
    version: Version
    #: The head of the table that it replaces.
    old_root: NodeId | None


class _Change(Struct, frozen=True, gc=False):
    """A path at which the destination must change."""

    table: int
    path: Parts
    source: TableFile | None
    old: TableFile | None
    #: The object that is there already, if it will do.
    kept: ObjectId | None


def run(
    engine: Engine, target: Engine, name: Name, parts: Parts, options: clone.Options, progress: Progress
) -> Source:
    if (target.config.id, target.store.url) == (engine.config.id, engine.store.url):
        target = engine
    options = replace(options, operation="deep clone")
    target.catch_up()
    target.read(lambda snap: clone.check_destination(snap, str(name), len(name.parts), parts, options))
    if options.expires is not None:
        times.parse_expiry(options.expires, target.now())
    with ExitStack() as pins:
        with engine.lease.looking(), target.lease.looking():
            source = engine.write(partial(selection.select, name=name))
            if target is not engine:
                source = source.from_elsewhere()
            clone.require_portable(source)
            tables = target.write(lambda txn: list(_tables(txn, source, parts)))
            _pin(pins, engine, [table.version.root for table in tables])
            _pin(pins, target, [table.old_root for table in tables])
        engine.announce()
        # An equal object that was to be shared may be collected first. What has been copied is found again.
        for _ in range(_ATTEMPTS - 1):
            with suppress(Collected):
                _Copying(engine, target, tables, progress).land(source, parts, options)
                return source
        _Copying(engine, target, tables, progress).land(source, parts, options)
    return source


def _tables(txn: Transaction, source: Source, parts: Parts) -> Iterator[_Table]:
    if existing := namespace.search(txn, parts):
        namespace.require_unprotected(txn, existing, "replace")
    if source.version:
        yield _Table(source.version, history.capture(txn, existing).head if existing else None)
    for child in source.children:
        yield from _tables(txn, child, (*parts, child.item.name))


def _pin(stack: ExitStack, engine: Engine, roots: list[NodeId | None]) -> None:
    engine.lease.pin(*roots)
    stack.callback(engine.lease.unpin, *roots)


class _Copying:
    def __init__(self, engine: Engine, target: Engine, tables: list[_Table], progress: Progress) -> None:
        self._engine, self._target, self._tables = engine, target, tables
        self._progress = progress
        self._done, self._total = 0, sum(table.version.totals.bytes for table in tables)
        #: For each object of the source, the one in the target that stands for it.
        self._chosen: dict[ObjectId, ObjectId] = {}
        self._of_source: set[ObjectId] = set()
        self._of_old: set[ObjectId] = set()
        if target is engine:
            self._of_source = engine.read(lambda snap: reach.below(snap, (t.version.root for t in tables)))
            self._of_old = engine.read(lambda snap: reach.below(snap, (t.old_root for t in tables)))

    def land(self, source: Source, parts: Parts, options: clone.Options) -> None:
        with Replicas(self._engine, self._target, self._advance) as replicas, Drafts(self._target) as drafts:
            # All the bytes first: a copy that a draft held would be garbage as soon as this process died.
            for batch in batched(self._changes(), _BATCH):
                self._find_or_copy(replicas, batch)
            replicas.finish()
            ids = drafts.start(*(table.old_root for table in self._tables))
            for batch in batched(self._changes(), _BATCH):
                drafts.write(partial(self._edit, replicas, drafts, ids, batch, self._schemas(batch)))
            replicas.all_adopted()

            def create(txn: Transaction) -> None:
                copies = {}
                for table, draft in zip(self._tables, ids, strict=True):
                    root = drafts.root(txn, draft)
                    copies[table.version.id] = replace(
                        table.version, root=root, totals=btree.totals(txn, root)
                    )
                clone.create(txn, clone.with_versions(source, copies), parts, options)

            self._target.command(create)
        self._progress(self._total, self._total)

    def _advance(self, size: int) -> None:
        self._done += size
        self._progress(self._done, self._total)

    def _changes(self) -> Iterator[_Change]:
        for number, table in enumerate(self._tables):
            sides = merge(
                ((file.path, 0, file) for file in _files(self._engine, table.version.root)),
                ((file.path, 1, file) for file in _files(self._target, table.old_root)),
            )
            for batch in batched(
                ({side: file for _, side, file in group} for _, group in groupby(sides, lambda row: row[0])),
                _BATCH,
            ):
                present = [old.stored.id for pair in batch if (old := pair.get(1)) and old.stored]
                damaged = self._target.read(partial(_damaged, present)) if present else set()
                for pair in batch:
                    file, old = pair.get(0), pair.get(1)
                    kept = old.stored if file and old and self._will_do(old, file, damaged) else None
                    unchanged = file and old and (kept or not file.stored)
                    if not (unchanged and file and old and self._entry(file, old, kept) == old.entry):
                        yield _Change(number, (file or pair[1]).path, file, old, kept.id if kept else None)

    def _will_do(self, old: TableFile, file: TableFile, damaged: set[ObjectId]) -> bool:
        ours, theirs = old.stored, file.stored
        if not ours or not theirs or ours.foreign or ours.id in self._of_source or ours.id in damaged:
            return False
        if theirs.foreign:
            return sources.is_copy_of(old.entry.attributes, ours, theirs.foreign.revision)
        return ours.content.digest == theirs.content.digest

    def _find_or_copy(self, replicas: Replicas, batch: list[_Change]) -> None:
        needed = {
            stored.id: stored
            for change in batch
            if change.source and (stored := change.source.stored) and not change.kept
            if stored.id not in self._chosen
        }
        twins = self._target.read(partial(self._twins, list(needed.values())))
        missing = []
        for stored in needed.values():
            if twin := twins.get(stored.content.digest):
                self._chosen[stored.id] = twin
                self._advance(stored.content.size)
            else:
                missing.append(stored)
        self._chosen.update(zip((stored.id for stored in missing), replicas.start(missing), strict=True))

    def _twins(self, needed: list[StoredObject], snap: Snapshot) -> dict[bytes, ObjectId]:
        """Equal objects of the target. In one volume: those that the destination, or else nobody, holds."""
        rows = rows_for(
            snap.db,
            "SELECT digest, id FROM objects WHERE state = 'live' AND damaged = 0 AND digest IN ({ids})",
            {stored.content.digest for stored in needed if not stored.foreign},
        )
        if self._target is not self._engine:
            return dict(rows)
        rows = [(digest, twin) for digest, twin in rows if twin not in self._of_source]
        holders = reach.holders(snap, {twin for _, twin in rows} - self._of_old)
        return {digest: twin for digest, twin in rows if not holders.get(twin)}

    def _schemas(self, batch: list[_Change]) -> dict[SchemaId, bytes]:
        wanted = list({change.source.entry.schema for change in batch if change.source} - {None})
        return self._engine.read(lambda snap: objects.load_schemas(snap, [one for one in wanted if one]))

    def _object_for(self, change: _Change) -> ObjectId | None:
        if change.source is None or change.source.stored is None:
            return None
        return change.kept or self._chosen[change.source.stored.id]

    def _edit(
        self,
        replicas: Replicas,
        drafts: Drafts,
        ids: list[ItemId],
        batch: list[_Change],
        schemas: dict[SchemaId, bytes],
        txn: Transaction,
    ) -> None:
        objects.add_schemas(txn, schemas)
        found = replicas.adopt(txn, filter(None, map(self._object_for, batch)))
        for table, changes in groupby(batch, lambda change: change.table):
            entries: dict[Parts, Entry | None] = {}
            for change in changes:
                stored = found[chosen] if (chosen := self._object_for(change)) else None
                file = change.source
                entries[change.path] = self._entry(file, change.old, stored) if file else None
            drafts.edit(txn, ids[table], entries, Attributes())

    def _entry(self, file: TableFile, old: TableFile | None, stored: StoredObject | None) -> Entry:
        """What stands for `file` in the destination. A directory still holds what the old one did."""
        entry = file.entry
        # Another catalog's clock may be ahead, and the clone's owner owns only what is older than it.
        attributes = entry.attributes if self._target is self._engine else replace(entry.attributes, owned=0)
        if entry.is_directory:
            inside = old.entry if old and old.entry.is_directory else Entry(entry.name)
            return replace(inside, attributes=attributes)
        if stored is None:
            return replace(entry, attributes=attributes)
        if file.stored and file.stored.foreign:
            attributes = sources.marked_as_copy(attributes, stored, file.stored.foreign.revision)
        return objects.entry_for(entry.name, attributes, stored)


def _damaged(ids: list[ObjectId], snap: Snapshot) -> set[ObjectId]:
    return {
        row[0] for row in rows_for(snap.db, "SELECT id FROM objects WHERE damaged = 1 AND id IN ({ids})", ids)
    }


def _files(engine: Engine, root: NodeId | None) -> Iterator[TableFile]:
    """A pinned tree in the order of its paths. No snapshot stays open, as the copying may take hours."""
    for batch in batched(_entries(engine, root, ()), _BATCH):
        yield from engine.read(partial(_with_objects, batch))


def _with_objects(entries: list[tuple[Parts, Entry]], snap: Snapshot) -> list[TableFile]:
    return list(reading.with_objects(snap, iter(entries)))


def _entries(engine: Engine, root: NodeId | None, above: Parts) -> Iterator[tuple[Parts, Entry]]:
    start = ""
    while root is not None:
        page = engine.read(partial(_page, root, start))
        for entry in page[:_BATCH]:
            yield (*above, entry.name), entry
            yield from _entries(engine, entry.child, (*above, entry.name))
        if len(page) <= _BATCH:
            return
        start = page[-1].name


def _page(root: NodeId, start: str, snap: Snapshot) -> list[Entry]:
    return list(islice(btree.scan(snap, root, start), _BATCH + 1))
