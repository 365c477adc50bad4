"""After a purge has ended its versions: remove every other copy within reach, and list those beyond it."""

import os
from collections.abc import Iterable
from functools import partial

from msgspec import msgpack

from clonefs.catalog import changelog, leases, objects
from clonefs.catalog.connection import run_for
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import StoredObject
from clonefs.files import workspace
from clonefs.files.cache import clear_cache
from clonefs.tables import collector, reach, status
from clonefs.tables.engine import Engine
from clonefs.tables.lease import this_machine
from clonefs.tables.purging.plan import Survivor, listed
from clonefs.tables.transfer import replicas


def foreseen(engine: Engine, ended: Iterable[StoredObject]) -> list[Survivor]:
    """The copies that no purge can remove."""
    survivors = [Survivor("bucket", warning) for warning in status.store_warnings(engine)]
    if urls := [engine.url_of(stored) for stored in ended if stored.foreign]:
        message = f"{listed(urls)}: imported in place, and never changed by clonefs. Erase the data there."
        survivors.append(Survivor("foreign", message))
    holders = [lease.holder for lease in engine.read(leases.everyone)]
    if hosts := {one.hostname for one in holders if one.machine != this_machine()}:
        survivors.append(
            Survivor("host", f"the cache on {listed(hosts)} may hold the data. Purge there too.")
        )
    return survivors


def erase(engine: Engine, ended: list[StoredObject], *, rows: bool) -> list[Survivor]:
    """With `rows`, whatever could not be searched counts as surviving."""
    seq = engine.write(partial(_forget_traces, engine, ended))
    engine.announce()
    collection = collector.collect(engine)
    engine.journal.checkpoint()
    engine.reader.forget(ended)
    # All of it: the cache also has blocks of objects that were collected long ago.
    for directory in engine.cache_directories():
        clear_cache(directory)
    # It names paths, and a partition's is a value.
    for log in engine.directory.glob(f"{status.LOG_FILE}*"):
        os.truncate(log, 0)
    survivors = [Survivor("bucket", f"the store kept {error}. Purge again.") for error in collection.errors]
    if held := engine.read(partial(_still_in_use, seq)):
        message = (
            f"{listed(map(engine.url_of, held))}: in no table, but still open in a reader or a `clonefs run`."
            " Once that has ended, purge again or run `clonefs gc`."
        )
        survivors.append(Survivor("open", message))
    if cause := engine.catalog.database.erase_deleted():
        message = f"the catalog's files could not be rewritten without the old paths: {cause}. Purge again."
        survivors.append(Survivor("catalog", message))
    return survivors + (_unsearched(engine, collection.objects_orphaned) if rows else [])


def _forget_traces(engine: Engine, ended: list[StoredObject], txn: Transaction) -> int:
    """Unfinished copies of the objects lose their grace, and the log of transactions its paths."""
    digests = {stored.content.digest for stored in ended} | {replicas.origin_of(engine, s) for s in ended}
    run_for(txn.db, "UPDATE objects SET orphaned = 0 WHERE state = 'orphaned' AND digest IN ({ids})", digests)
    blurred = []
    for seq, body in txn.db.rows("SELECT seq, touched FROM transactions"):
        touched = msgpack.decode(body, type=changelog.Touched)
        if any(path for paths in touched.values() for path in paths):
            blurred.append((msgpack.encode({item: {(), None} for item in touched}), seq))
    txn.db.run_many("UPDATE transactions SET touched = ? WHERE seq = ?", blurred)
    return txn.seq


def _still_in_use(seq: int, snap: Snapshot) -> list[StoredObject]:
    """What had left every table by `seq`, and the collector had to keep. An earlier purge's counts too."""
    roots = snap.db.rows(
        "SELECT id FROM nodes WHERE refs = 0 AND released <= ? UNION SELECT head FROM items"
        " WHERE view < 0 AND NOT EXISTS (SELECT 1 FROM versions WHERE root = head)",
        (seq,),
    )
    loose = snap.db.rows("SELECT id FROM objects WHERE refs = 0 AND state = 'live' AND released <= ?", (seq,))
    holders = reach.holders(snap, reach.below(snap, (row[0] for row in roots)) | {row[0] for row in loose})
    return list(objects.load(snap, (stored for stored, tables in holders.items() if not tables)).values())


def _unsearched(engine: Engine, orphans: int) -> list[Survivor]:
    messages = []
    replies = engine.ask_mounts("status")
    if paths := engine.read(
        lambda snap: [path for reply in replies for path in status.open_paths(snap, reply)]
    ):
        messages.append(f"{listed(paths)}: open for writing, and so not searched. Purge again once closed.")
    if kept := workspace.kept_files(engine.staging):
        messages.append(
            f"{listed(map(str, kept))}: could not be stored, and was not searched. Check by hand."
        )
    if orphans:
        messages.append(
            f"unfinished uploads ({orphans:,}) belong to no table, and were not searched."
            " `clonefs gc --orphans` deletes them."
        )
    return [Survivor("unchecked", message) for message in messages]
