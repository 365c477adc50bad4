"""A table held still for reading: whatever happens to it meanwhile, these files stay."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from clonefs.catalog import items, nodes, objects, tree
from clonefs.catalog.connection import batched
from clonefs.catalog.entry import Entry, Parts, Totals
from clonefs.catalog.items import Item
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, NodeId, StoredObject
from clonefs.catalog.versions import Version
from clonefs.errors import Superseded
from clonefs.tables import history, namespace, selection
from clonefs.tables.engine import Engine
from clonefs.tables.names import Name

if TYPE_CHECKING:
    from clonefs.files.reader import OpenObject


class State(Struct, frozen=True):
    """A table's head, or one of its versions."""

    name: Name
    item: Item
    root: NodeId | None
    totals: Totals
    metadata: Metadata
    #: `None` for the head.
    version: Version | None = None


class TableFile(Struct, frozen=True, gc=False):
    path: Parts
    entry: Entry
    stored: StoredObject | None


def state_of(snap: Snapshot, name: Name) -> State:
    item = namespace.find_table(snap, name.parts)
    if name.when is None:
        return State(name, item, item.head, item.totals, item.metadata)
    version = history.resolve(snap, item, name.when)
    return State(name, item, version.root, version.totals, version.metadata, version)


def prepare(engine: Engine, name: Name) -> None:
    """Before reading the past: what `name` means is a version, and its record is in the store."""
    if name.when is None:
        return

    tables = engine.read(lambda snap: selection.concerned(snap, name))
    if heads := [table.id for table in tables if history.needs_capture(table, name.when)]:
        capture_heads(engine, heads)
    elif name.when == "latest" and any(table.is_dirty or table.unfinished == "open" for table in tables):
        # Its writer may have died with no mount there to make the version.
        capture_heads(engine, ripe_among(engine, {table.id for table in tables}))
    wait_for_journal(engine)


def ripe_among(engine: Engine, tables: Collection[ItemId]) -> list[ItemId]:
    """Those that have been quiet for long enough, whoever wrote them."""
    ripe = engine.read(lambda snap: history.ripe_tables(snap, engine.actor()))
    return [table.id for table in ripe if table.id in tables]


def capture_heads(engine: Engine, tables: list[ItemId]) -> None:
    def capture(txn: Transaction) -> None:
        for table in filter(None, (items.get(txn, table) for table in tables)):
            if table.dropped is None:
                history.capture(txn, table)

    if tables:
        with suppress(Superseded):
            engine.catalog.write(capture, engine.actor())


def wait_for_journal(engine: Engine) -> None:
    """A version can be named only once its record is in the store. A superseded catalog just reads."""
    with suppress(Superseded):
        engine.journal.flush()


def with_objects(snap: Snapshot, entries: Iterator[tuple[Parts, Entry]]) -> Iterator[TableFile]:
    for batch in batched(entries, 500):
        found = objects.load(snap, (entry.object for _, entry in batch if entry.object))
        yield from (
            TableFile(path, entry, found[entry.object] if entry.object else None) for path, entry in batch
        )


def following(
    snap: Snapshot, root: NodeId | None, path: Parts, count: int
) -> list[tuple[Parts, StoredObject]]:
    """The next data files after `path`, for the read planner."""
    files = with_objects(snap, islice(tree.data_files(snap, root, path), count))
    return [(file.path, file.stored) for file in files if file.stored]


class OpenTable:
    """Pins a sealed tree until it is closed or garbage."""

    def __init__(self, engine: Engine, state: State) -> None:
        """The caller is inside `lease.looking()`, or holds the tree in another way."""
        self.engine = engine
        self.state = state
        engine.lease.current()
        engine.lease.pin(state.root)
        self.close = weakref.finalize(self, engine.lease.unpin, state.root)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def walk(self) -> Iterator[TableFile]:
        """Every file, directory and link. The tree is sealed, so no snapshot is held between batches."""

        def batch_after(path: Parts, snap: Snapshot) -> list[TableFile]:
            return list(with_objects(snap, islice(tree.walk(snap, self.state.root, path), 500)))

        last: Parts = ()
        while batch := self.engine.read(partial(batch_after, last)):
            yield from batch
            last = batch[-1].path

    def data_files(self) -> list[TableFile]:
        return self.engine.read(lambda snap: list(with_objects(snap, tree.data_files(snap, self.state.root))))

    def open(self, path: Parts, stored: StoredObject) -> "OpenObject":
        """Read one of the table's files, through the cache and the planner."""
        from clonefs.files.reader import Place

        engine, root = self.engine, self.state.root
        place = Place(
            root, path, lambda after, count: engine.read(lambda snap: following(snap, root, after, count))
        )
        return engine.open_object(stored, place)


def open_table(engine: Engine, name: Name) -> OpenTable:
    return open_together(engine, [name])[0]


def open_together(engine: Engine, names: Sequence[Name]) -> list[OpenTable]:
    """Tables as of one instant, so that a reader sees all of a `run` or none."""

    def states(snap: Snapshot) -> list[State]:
        return [state_of(snap, name) for name in names]

    def sealed(txn: Transaction) -> list[State]:
        nodes.seal(txn, *(state.root for state in states(txn)))
        return states(txn)

    for name in names:
        prepare(engine, name)
    with engine.lease.looking():
        found = engine.read(states)
        if any(state.version is None and state.item.is_dirty for state in found):
            # Nobody can change the heads of a superseded catalog.
            with suppress(Superseded):
                found = engine.catalog.write(sealed)
        return [OpenTable(engine, state) for state in found]
