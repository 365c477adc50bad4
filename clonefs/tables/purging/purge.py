"""`purge`: end old versions, or chosen rows and every version that holds one, for good."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from clonefs.catalog import items, objects, versions
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, ObjectId, StoredObject
from clonefs.errors import Conflict, InvalidInput
from clonefs.tables import collector, history, lifecycle, namespace, reach, retention, selection
from clonefs.tables.engine import Engine
from clonefs.tables.purging import erasure
from clonefs.tables.purging.plan import Ending, Purge, PurgedTable, Survivor, listed, protected

__all__ = ["Purge", "run"]

Confirm = Callable[[Purge], bool]
#: Versions and clones made during one round hold the rows again, and the next round finds them.
_ROUNDS = 6


def run(
    engine: Engine, parts: Parts, *, history: bool, where: str | None, dry_run: bool, confirm: Confirm | None
) -> Purge:
    if history == (where is not None):
        raise InvalidInput("say what to purge: either --history, or --where and a condition.")
    engine.read(partial(_require_purgeable, parts))

    def agreed(plan: Purge) -> bool:
        return not dry_run and (confirm is None or confirm(plan))

    with engine.lease.looking():
        if where is None:
            report, ended = _purge_history(engine, parts, agreed)
        else:
            report, ended = _purge_rows(engine, parts, where, agreed)
    if not report.done:
        return report
    left = erasure.erase(engine, ended, rows=where is not None)
    return replace(report, survivors=report.survivors + left)


def _require_purgeable(parts: Parts, snap: Snapshot) -> None:
    if not parts:
        raise InvalidInput("name the database, schema or table to purge.")
    if not namespace.dropped_as(snap, parts) or namespace.search(snap, parts):
        namespace.require_unprotected(snap, namespace.find(snap, parts), "purge")


def _capture_heads(engine: Engine) -> None:
    """So that whatever a head holds, a version does too."""
    if engine.read(items.unsettled):
        engine.write(lambda txn: [history.capture(txn, table) for table in items.unsettled(txn)])


def _purge_history(engine: Engine, parts: Parts, agreed: Confirm) -> tuple[Purge, list[StoredObject]]:
    def land(txn: Transaction) -> None:
        for ending in endings:
            _end_versions(txn, ending)
        for name, item in reversed(reach.all_items(txn)):
            is_container = name[: len(parts)] == parts and not item.is_table
            if is_container and item.dropped is not None and not _leads_to_tables(txn, item):
                collector.end_dropped(txn, item)

    _capture_heads(engine)
    with engine.catalog.snapshot() as snap:
        endings, survivors = _old_versions(snap, parts)
        freed, sharers = _freed_by(snap, endings)
        ended = list(objects.load(snap, freed).values())
        shared_with = sorted(".".join(name) for name, item in reach.kept_tables(snap) if item.id in sharers)
    plan = _report(map(Ending.report, endings), ended, survivors + erasure.foreseen(engine, ended))
    plan = replace(plan, shared_with=shared_with)
    if not agreed(plan):
        return plan, []
    engine.write(land)
    return replace(plan, done=True), ended


def _leads_to_tables(snap: Snapshot, schema: Item) -> bool:
    """Whether a database's tag finds, through this schema, tables that have moved out of it."""
    tags = (tag for tag in schema.tags if lifecycle.tagged_with(snap, schema, tag))
    return any(selection.with_tag(snap, [schema], tag)[0].tables() for tag in tags)


def _old_versions(snap: Snapshot, parts: Parts) -> tuple[list[Ending], list[Survivor]]:
    endings, survivors = [], []
    for name, item in reach.all_items(snap):
        if name[: len(parts)] != parts or not item.is_table:
            continue
        current = {item.version, item.whole_version} if item.dropped is None else set()
        old = [version for version in versions.everything(snap, item.id) if version.number not in current]
        if (old or item.dropped is not None) and namespace.protector(snap, item):
            survivors.append(protected(".".join(name)))
        elif old or item.dropped is not None:
            endings.append(Ending(name, item, old))
        if len(current - {0}) > 1:
            message = (
                f"{'.'.join(name)} keeps v{item.whole_version}, its last whole version, as its head is"
                " partial. If the head is as you want it, run `clonefs commit`, and purge again."
            )
            survivors.append(Survivor("partial", message))
    return endings, survivors


def _freed_by(snap: Snapshot, endings: list[Ending]) -> tuple[set[ObjectId], set[ItemId]]:
    """The objects that only the ending versions hold, and the other tables that hold some of the rest."""
    ending = {version.id: version.root for one in endings for version in one.versions}
    heads = [one.item.head for one in endings]
    holders = reach.holders(snap, reach.below(snap, ending.values(), heads), ending)
    own = {one.item.id for one in endings}
    sharers = {table for tables in set(holders.values()) if own.isdisjoint(tables) for table in tables}
    return {stored for stored, tables in holders.items() if not tables}, sharers


def _report(purged: Iterable[PurgedTable], ended: Iterable[StoredObject], survivors: list[Survivor]) -> Purge:
    tables = sorted(purged, key=lambda table: (table.name, table.dropped))
    size = sum(stored.content.size for stored in ended if not stored.foreign)
    return Purge(tables, sum(len(table.versions) for table in tables), size, survivors)


def _unchanged(txn: Transaction, ending: Ending) -> Item | None:
    """The table as it is now, unless it has been collected since the plan was made."""
    item = items.get(txn, ending.item.id)
    if item and (item.dropped != ending.item.dropped or namespace.protector(txn, item)):
        raise Conflict(
            f"{'.'.join(ending.parts)} was dropped, brought back or protected during the purge. Try again."
        )
    return item


def _end_versions(txn: Transaction, ending: Ending) -> None:
    if (item := _unchanged(txn, ending)) is None:
        return
    numbers = {version.number for version in ending.versions}
    if item.dropped is not None and (not numbers or numbers & {item.version, item.whole_version}):
        collector.end_dropped(txn, item)
        return
    versions.delete(txn, [version.id for version in ending.versions])
    tags = {tag: number for tag, number in item.tags.items() if number not in numbers}
    items.save(txn, item, retention.scheduled(txn, replace(item, tags=tags)))


def _purge_rows(
    engine: Engine, parts: Parts, where: str, agreed: Confirm
) -> tuple[Purge, list[StoredObject]]:
    from clonefs.tables.draft import Drafts
    from clonefs.tables.purging.new_heads import NewHeads
    from clonefs.tables.purging.search import RowSearch
    from clonefs.tables.rows.duck import Duck

    def land(txn: Transaction) -> None:
        heads.land(txn, [ending for ending in endings if _unchanged(txn, ending)])
        for ending in endings:
            _end_versions(txn, ending)

    tables: dict[ItemId, PurgedTable] = {}
    named: set[ItemId] | None = None
    ended: dict[ObjectId, StoredObject] = {}
    with Drafts(engine) as drafts, Duck(engine) as duck:
        search = RowSearch(duck, parts, where)
        for rounds_left in reversed(range(_ROUNDS)):
            _capture_heads(engine)
            endings, survivors = search.survey()
            with engine.catalog.snapshot() as snap:
                going = objects.load(snap, _freed_by(snap, endings)[0] | search.let_go_by(snap, endings))
            survivors += erasure.foreseen(engine, search.matched.values())
            # Nothing changes in a table that the user has not been shown.
            if named is None or not named.issuperset(ending.item.id for ending in endings):
                if not agreed(plan := _report(map(Ending.report, endings), going.values(), survivors)):
                    if not tables:
                        return plan, []
                    rounds_left = 0
                named = (named or set()) | {ending.item.id for ending in endings}
            if endings and not rounds_left:
                names = listed(".".join(ending.parts) for ending in endings)
                survivors.append(Survivor("busy", f"{names} gained such rows during the purge. Purge again."))
            if not endings or not rounds_left:
                break
            heads = NewHeads(search, drafts, endings)
            with suppress(Conflict):
                engine.write(land)
                ended |= going
                for ending in endings:
                    tables[ending.item.id] = _added(tables.get(ending.item.id), ending.report())
    return replace(_report(tables.values(), ended.values(), survivors), done=True), [*search.matched.values()]


def _added(earlier: PurgedTable | None, later: PurgedTable) -> PurgedTable:
    if earlier is None:
        return later
    numbers, tags = sorted(earlier.versions + later.versions), sorted(earlier.tags + later.tags)
    return replace(later, versions=numbers, tags=tags, rows=earlier.rows + later.rows)
