"""The collector: it alone frees, only what nobody can reach, and its work follows the garbage."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from clonefs.catalog import changelog, items, leases, nodes, objects, versions
from clonefs.catalog.connection import rows_for
from clonefs.catalog.items import ROOT, Item
from clonefs.catalog.objects import Doomed
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.errors import StoreError
from clonefs.files import workspace
from clonefs.tables import lease, lifecycle, namespace, retention
from clonefs.tables.engine import Engine, Progress, no_progress
from clonefs.tables.reports import Collection
from clonefs.tables.times import DAY

_ROWS_PER_BATCH = 1000
_NODES_PER_BATCH = 200
_OBJECTS_PER_BATCH = 10_000
#: How long to wait for other holders to see what has just become garbage. It can wait for the next run.
_PATIENCE_SECONDS = 4 * lease.POLL_SECONDS + 0.5


def collect(engine: Engine, progress: Progress = no_progress, *, orphans: bool = False) -> Collection:
    """With `orphans`, bytes that belong to no table go now, and not after one retention period."""
    report = Collection()
    _repeat(engine, lambda txn: lifecycle.attend_to_due(txn, _ROWS_PER_BATCH))
    report.versions_expired = _repeat(engine, _expire_versions)
    while (expired := engine.write(_expire_dropped)) is not None:
        report.versions_expired += expired
    _wait_for_holders(engine)
    if engine.write(_end_silent_leases):
        _wait_for_holders(engine)
    _repeat(engine, _free_nodes)
    _repeat(engine, partial(_doom, orphans))
    doomed_bytes = engine.read(lambda snap: objects.count_and_bytes(snap, "doomed"))[1]
    after = 0
    while batch := engine.read(partial(objects.doomed, after=after, limit=_OBJECTS_PER_BATCH)):
        _delete(engine, batch, report)
        progress(report.bytes_freed, doomed_bytes)
        after = batch[-1].id
    engine.write(_finish)
    report.objects_orphaned = engine.read(lambda snap: objects.count_and_bytes(snap, "orphaned"))[0]
    workspace.sweep(engine.staging)
    engine.journal.flush()
    if engine.journal.wants_checkpoint():
        engine.journal.checkpoint()
    return report


def _repeat(engine: Engine, step: Callable[[Transaction], int]) -> int:
    total = 0
    while count := engine.write(step):
        total += count
    return total


def _expire_versions(txn: Transaction) -> int:
    expired = versions.expired(txn, _ROWS_PER_BATCH)
    versions.delete(txn, expired)
    return len(expired)


def _expire_dropped(txn: Transaction) -> int | None:
    """End dropped items past their retention that nothing needs. Says how many versions; `None` when done."""
    due = items.due(txn, _ROWS_PER_BATCH, dropped=True)
    ended = 0
    for item in sorted(due, key=lambda item: -item.depth):
        if lifecycle.is_part_of_tag(txn, item):
            items.update(txn, item, due=txn.now + DAY)
        elif lifecycle.awaits_publish(txn, item):
            versions.delete(txn, held := versions.ids_of(txn, item.id))
            items.update(txn, item, due=txn.now + DAY, tags={} if item.is_table else item.tags)
            ended += len(held)
        else:
            ended += end_dropped(txn, item)
    return ended if due else None


def end_dropped(txn: Transaction, item: Item) -> int:
    if children := items.children_ever(txn, item.id):
        # Their names and their retention lead through this row.
        items.update(txn, item, due=max(txn.now + 1, *(child.due or 0 for child in children)))
        return 0
    held = versions.ids_of(txn, item.id)
    versions.delete(txn, held)
    items.delete(txn, item)
    return len(held)


def _wait_for_holders(engine: Engine) -> None:
    newest = engine.catalog.newest_seq()
    engine.ask_mounts("refresh")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        engine.lease.catch_up()
        if not engine.read(lambda snap: _is_held_up(snap, newest)) or time.monotonic() > deadline:
            return
        time.sleep(0.02)


def _is_held_up(snap: Snapshot, newest: int) -> bool:
    behind = [holder for holder in leases.everyone(snap) if holder.seen < newest]
    if not behind:
        return False
    # After a host wakes from sleep every lease looks expired: those whose holders live get time to renew.
    if any(holder.expires <= snap.now for holder in behind):
        return True
    return any(
        snap.db.rows(f"SELECT 1 FROM {garbage} LIMIT 1")
        for garbage in ("nodes WHERE refs = 0", "objects WHERE refs = 0 AND state = 'live'")
    )


def _end_silent_leases(txn: Transaction) -> bool:
    silent = [row.id for row in leases.everyone(txn) if row.expires <= txn.now and row.id != txn.actor.lease]
    leases.end(txn, silent)
    return bool(silent)


def _free_nodes(txn: Transaction) -> int:
    """From the root down: freeing a node is what makes its children garbage."""
    seen, freed = leases.seen_by_all(txn), 0
    while freed < _NODES_PER_BATCH and (garbage := nodes.garbage(txn, seen, _NODES_PER_BATCH - freed)):
        nodes.free(txn, garbage)
        freed += len(garbage)
    return freed


def _orphaned_before(snap: Snapshot, at_once: bool) -> int:
    return snap.now if at_once else snap.now - retention.of(snap, namespace.by_id(snap, ROOT))


def _doom(orphans: bool, txn: Transaction) -> int:
    return objects.doom(txn, leases.seen_by_all(txn), _orphaned_before(txn, orphans), _OBJECTS_PER_BATCH)


def _delete(engine: Engine, batch: list[Doomed], report: Collection) -> None:
    # A catalog recovered from the journal would still call these live, and share them again.
    engine.journal.flush()
    ours = [doomed for doomed in batch if not doomed.foreign]
    for doomed in ours:
        if doomed.unfinished:
            with suppress(StoreError):
                engine.store.abort_uploads(doomed.key)
    failed = engine.store.delete([doomed.key for doomed in ours])
    gone = [doomed.id for doomed in batch if doomed.foreign or doomed.key not in failed]
    # Another collector may have got there first, and then it is that one's to report.
    forgotten = engine.write(lambda txn: objects.forget(txn, gone))
    freed = [doomed.size for doomed in ours if doomed.id in forgotten]
    report.objects_deleted += len(freed)
    report.bytes_freed += sum(freed)
    report.objects_failed += len(failed)
    report.errors = [*report.errors, *(f"{key}: {cause}" for key, cause in failed.items())][:10]


def _finish(txn: Transaction) -> None:
    changelog.trim(txn, leases.seen_by_all(txn))
    txn.volume.last_gc = txn.now


def predict(engine: Engine, *, orphans: bool = False) -> Collection:
    """What `collect` would do now, worked out on a snapshot."""
    engine.catch_up()
    engine.lease.catch_up()
    return engine.read(partial(_predict, orphans))


def _predict(at_once: bool, snap: Snapshot) -> Collection:
    db = snap.db
    silent = {row.id for row in leases.everyone(snap) if row.expires <= snap.now}
    pinned = {pin for pin, holder in db.rows("SELECT id, lease FROM pins") if holder not in silent}
    due = items.due(snap, 1 << 62, dropped=True)
    dropped = [item.id for item in due if not lifecycle.is_part_of_tag(snap, item)]
    expired: dict[int, int | None] = dict(
        db.rows("SELECT id, root FROM versions WHERE expires <= ?", (snap.now,))
    )
    expired |= dict(rows_for(db, "SELECT id, root FROM versions WHERE item IN ({ids})", dropped))
    heads = rows_for(
        db, "SELECT head FROM items WHERE view IN ({ids})", [*silent, *(-view for view in silent)]
    )
    lost: Counter[int] = Counter(root for root in (*expired.values(), *(row[0] for row in heads)) if root)
    level = {*lost, *(row[0] for row in db.rows("SELECT id FROM nodes WHERE refs = 0"))}
    candidates = {row[0] for row in db.rows("SELECT id FROM objects WHERE refs = 0 AND state = 'live'")}
    while level:
        counts = rows_for(db, "SELECT id, refs FROM nodes WHERE id IN ({ids})", level - pinned)
        freed = [node for node, refs in counts if refs == lost[node]]
        below = rows_for(db, "SELECT child, object FROM entries WHERE node IN ({ids})", freed)
        lost.update(child or stored for child, stored in below)
        level = {child for child, _ in below if child}
        candidates.update(stored for _, stored in below if stored)
    rows = rows_for(
        db, "SELECT id, refs, size FROM objects WHERE source IS NULL AND id IN ({ids})", candidates - pinned
    )
    sizes = [size for stored, refs, size in rows if refs == lost[stored]]
    sizes += [row[0] for row in db.rows("SELECT size FROM objects WHERE state = 'doomed' AND source IS NULL")]
    orphans = db.rows("SELECT size, orphaned FROM objects WHERE state = 'orphaned'")
    uploads = rows_for(db, "SELECT size FROM objects WHERE state = 'uploading' AND lease IN ({ids})", silent)
    orphans += [(size, snap.now) for (size,) in uploads]
    ripe = [size for size, since in orphans if since <= _orphaned_before(snap, at_once)]
    return Collection(
        len(expired), len(sizes) + len(ripe), sum(sizes) + sum(ripe), 0, len(orphans) - len(ripe)
    )
