"""The catalog's side of `run`: a private view of the whole volume, which lands at once or not at all."""

from msgspec.structs import replace

from clonefs.catalog import items, leases, nodes
from clonefs.catalog.entry import Attributes
from clonefs.catalog.items import Base, Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, LeaseId
from clonefs.errors import Conflict, LeaseEnded
from clonefs.tables import gate, history, lifecycle, merge, namespace, permissions
from clonefs.tables.engine import Engine
from clonefs.tables.gate import Gate
from clonefs.tables.reports import Landed

#: How an item began (`None` if the run made it), and how the run left it.
_Change = tuple[Item | None, Item]


def begin(txn: Transaction, view: LeaseId) -> None:
    for table in items.unsettled(txn):
        history.capture(txn, table)
    items.fork_view(txn, view)


def _changes(snap: Snapshot, view: LeaseId) -> list[_Change]:
    if not leases.is_live(snap, view):
        raise LeaseEnded("the run's mount was gone or cut off for longer than its lease, so nothing landed.")
    return items.changed_in_view(snap, view)


def _wrote(snap: Snapshot, began: Item | None, ended: Item) -> bool:
    if not ended.is_table or ended.dropped is not None:
        return False
    return began is None or began.dropped is not None or merge.differ(snap, began.head, ended.head)


def land(engine: Engine, view: LeaseId, *, merging: bool, message: str) -> Landed:
    def seal(txn: Transaction) -> None:
        nodes.seal(txn, *(ended.head for _, ended in _changes(txn, view)))

    def work(txn: Transaction, checks: Gate) -> Landed:
        landed = _Landing(txn, checks, merging, message).land(_changes(txn, view))
        items.discard_views(txn, [view])
        return landed

    return gate.land(engine, seal, work)


def keep(txn: Transaction, view: LeaseId) -> list[str]:
    """Make each table that the run wrote a clone beside it, and return their names."""
    private, kept = txn.in_view(view), []
    for began, ended in _changes(txn, view):
        if not _wrote(txn, began, ended):
            continue
        parts = namespace.parts_of(private, ended)
        parent = namespace.make_parents(txn, parts)
        stem = ended.name.encode()[:200].decode(errors="ignore")
        name = f"{stem}_run{view}"
        if items.child(txn, parent.id, name):
            name += f"_{txn.new_id()}"
        clone = namespace.new_item(txn, parent, name, _kept_attributes(txn, private, began, ended, parent))
        clone = replace(clone, metadata=ended.metadata, claim=ended.claim, retention=ended.retention)
        if began and began.dropped is None:
            # Its first version is where the run started, so that `diff` and `publish --merge` work on it.
            base = Base(began.id, ".".join(parts), began.version, txn.now, 1, began.version, began.version)
            clone = history.begin(
                txn, replace(clone, base=base, head=began.head, totals=began.totals), "clone"
            )
            history.replace_head(txn, clone, ended.head, ended.metadata, "run", "kept")
        else:
            nodes.seal(txn, ended.head)
            history.begin(txn, replace(clone, head=ended.head, totals=ended.totals), "run", "kept")
        kept.append(".".join((*parts[:-1], clone.name)))
    items.discard_views(txn, [view])
    return kept


def _kept_attributes(
    shared: Snapshot, private: Snapshot, began: Item | None, ended: Item, parent: Item
) -> Attributes:
    """Closed to whoever the run shut out, and to whoever has been shut out of the table meanwhile."""
    attributes, owner = ended.attributes, ended.attributes.uid
    gates = namespace.lineage(private, ended)[1:]
    if began and (current := items.get(shared, began.id)):
        gates += namespace.lineage(shared, current)[1:]
        if not merge.same_rights(began.attributes, current.attributes):
            attributes = permissions.narrowed(attributes, owner, [current.attributes])
    guards = namespace.lineage(shared, parent)
    missing = [
        link.attributes
        for link in gates
        if not any(merge.same_rights(link.attributes, guard.attributes) for guard in guards)
    ]
    return permissions.narrowed(attributes, owner, missing, bits=permissions.SEARCH)


class _Landing:
    def __init__(self, txn: Transaction, checks: Gate, merging: bool, message: str) -> None:
        self._txn, self._checks = txn, checks
        self._merging, self._message = merging, message
        #: For what the run made and somebody else has made too: the other one.
        self._twins: dict[ItemId, ItemId] = {}
        self._versions: dict[str, int | None] = {}

    def land(self, changes: list[_Change]) -> Landed:
        txn = self._txn
        # Names are given up before they are taken: drops, then at each depth renames, then what is new.
        dropped = [
            began for began, ended in changes if began and began.dropped is None and ended.dropped is not None
        ]
        removed = {ended.id: ended.removed for _, ended in changes}
        for gone in reversed(dropped):
            self._drop(gone, removed[gone.id])
        alive = [change for change in changes if change[1].dropped is None]
        alive.sort(key=lambda change: (change[1].depth, change[0] is None or change[0].dropped is not None))
        placed = [self._place(began, ended) for began, ended in alive]
        for (began, ended), item_id in zip(alive, placed, strict=True):
            self._fill(began, ended, namespace.by_id(txn, item_id))
        for gone in dropped:
            if not gone.is_table and items.children(txn, gone.id, limit=1):
                name = namespace.full_name(txn, gone)
                raise Conflict(f"{name}, which the run removed, has gained a table meanwhile")
        return Landed(txn.seq, self._versions)

    def _current(self, began: Item) -> Item:
        """The shared item, which must still be where it was."""
        current = items.get(self._txn, began.id)
        if current is None or (current.parent, current.name, current.dropped) != (
            began.parent,
            began.name,
            began.dropped,
        ):
            raise Conflict(
                f"{namespace.full_name(self._txn, began)} has been dropped, made or renamed meanwhile"
            )
        return current

    def _has_changed(self, began: Item, current: Item) -> bool:
        return began.metadata != current.metadata or merge.differ(self._txn, began.head, current.head)

    def _drop(self, began: Item, removed: bool) -> None:
        txn, current = self._txn, self._current(began)
        name = namespace.full_name(txn, current)
        if self._has_changed(began, current) or namespace.protector(txn, current):
            raise Conflict(f"{name}, which the run removed, has changed meanwhile")
        if current.is_table:
            current = history.capture(txn, current)
            self._versions[name] = None
        lifecycle.mark_dropped(txn, current, removed=removed)

    def _place(self, began: Item | None, ended: Item) -> ItemId:
        """Give the shared item the name that the run left it with."""
        txn = self._txn
        if began and began.dropped is None and (began.parent, began.name) == (ended.parent, ended.name):
            return self._current(began).id
        parent = items.get(txn, self._twins.get(ended.parent, ended.parent))
        if parent is None or parent.dropped is not None:
            raise Conflict(f"the schema or database of {ended.name} has been dropped meanwhile")
        if began and began.dropped is None:
            return lifecycle.move(txn, self._current(began), parent, ended.name).id
        if twin := items.child(txn, parent.id, ended.name):
            if ended.is_table and not self._merging:
                raise Conflict(f"{namespace.full_name(txn, twin)} has been made by somebody else meanwhile")
            if twin.id != ended.id:
                merge.rights(namespace.full_name(txn, twin), None, ended.attributes, twin.attributes)
            self._twins[ended.id] = twin.id
            return twin.id
        if began:
            back = lifecycle.revive(txn, self._current(began), parent, ended.name)
            return items.update(txn, back, made_by=txn.seq, unfinished=None).id
        new = Item(ended.id, parent.id, ended.name, ended.depth, ended.attributes, txn.now, made_by=txn.seq)
        return items.save(txn, None, new).id

    def _fill(self, began: Item | None, ended: Item, current: Item) -> None:
        txn = self._txn
        name = namespace.full_name(txn, current)
        if namespace.has_namesake(txn, current):
            raise Conflict(f"{name} has been made by somebody else meanwhile")
        if began and not merge.same_rights(began.attributes, ended.attributes):
            attributes = merge.rights(name, began.attributes, ended.attributes, current.attributes)
            current = namespace.set_attributes(txn, current, attributes)
        if not _wrote(txn, began, ended):
            return
        start = began or replace(ended, head=None)
        head = ended.head
        if current.read_only or self._has_changed(start, current):
            if current.read_only or not self._merging:
                raise Conflict(f"{name} has changed meanwhile")
            current = history.capture(txn, current)
            head = merge.trees(txn, name, start.head, ended.head, current.head)
        self._checks.admit(name, current.metadata, start.head, ended.head)
        self._versions[name] = history.replace_head(
            txn, current, head, current.metadata, "run", self._message
        ).version
