"""Objects as rows: `uploading`, then `live`, then `doomed`, then gone.

An upload whose lease ended, or a key found with no row, is `orphaned`: it may be someone's last copy.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct, msgpack

from clonefs.catalog.connection import BYTES_PER_BATCH, Row, batched_by_size, rows_for, run_for
from clonefs.catalog.entry import Attributes, Entry
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import Content, Foreign, LeaseId, ObjectId, SchemaId, StoredObject
from clonefs.errors import Collected, LeaseEnded

DATA_FOLDER = "data"
OUR_KEY = re.compile(rf"{DATA_FOLDER}/[0-9a-f]{{2}}/[0-9a-f]{{30}}")
_decode_content = msgpack.Decoder(Content).decode


class Doomed(Struct, frozen=True):
    id: ObjectId
    key: str
    size: int
    foreign: bool
    #: It never became live, so parts of an upload may be left as well.
    unfinished: bool


def new_key() -> str:
    name = secrets.token_hex(16)
    return f"{DATA_FOLDER}/{name[:2]}/{name[2:]}"


def entry_for(name: str, attributes: Attributes, stored: StoredObject | None) -> Entry:
    """A file's entry, which repeats what listings and totals need of its object."""
    if stored is None:
        return Entry(name, attributes)
    content = stored.content
    return Entry(
        name,
        attributes,
        object=stored.id,
        size=content.size,
        format=content.format,
        rows=content.rows,
        schema=content.schema,
        foreign=stored.foreign is not None,
    )


def load(snap: Snapshot, ids: Iterable[ObjectId]) -> dict[ObjectId, StoredObject]:
    wanted = set(ids)
    rows = rows_for(
        snap.db,
        "SELECT id, key, source, body FROM objects JOIN contents USING (id)"
        " WHERE state <> 'doomed' AND id IN ({ids})",
        wanted,
    )
    if len(rows) != len(wanted):
        raise Collected("the file's data has been collected. Open it again.")
    return {
        row_id: StoredObject(
            row_id, key, _decode_content(body), source and msgpack.decode(source, type=Foreign)
        )
        for row_id, key, source, body in rows
    }


def urls(snap: Snapshot, store: str, ids: Iterable[ObjectId]) -> dict[ObjectId, str]:
    """Where these objects lie, if they still have rows. `store` is the volume's own."""
    rows = rows_for(snap.db, "SELECT id, key, source FROM objects WHERE id IN ({ids})", ids)
    return {
        row_id: f"{msgpack.decode(source, type=Foreign).url if source else store}/{key}"
        for row_id, key, source in rows
    }


def twins(snap: Snapshot, digests: Iterable[bytes]) -> dict[bytes, StoredObject]:
    """Live, undamaged objects of ours with these bytes. Foreign ones have no digest."""
    rows = rows_for(
        snap.db,
        "SELECT digest, MIN(id) FROM objects WHERE state = 'live' AND damaged = 0 AND digest IN ({ids})"
        " GROUP BY digest",
        set(digests),
    )
    found = load(snap, (row[1] for row in rows))
    return {digest: found[row_id] for digest, row_id in rows}


def begin_uploads(txn: Transaction, lease: LeaseId, contents: Sequence[Content]) -> list[StoredObject]:
    """Rows for objects about to be put, so that no key is ever in the store unaccounted for."""
    if not txn.db.rows("SELECT 1 FROM leases WHERE id = ?", (lease,)):
        raise _lease_ended()
    new = [StoredObject(ObjectId(txn.new_id()), new_key(), content) for content in contents]
    _insert(txn, new, "uploading", lease)
    return new


def finish_uploads(txn: Transaction, lease: LeaseId, ids: Iterable[ObjectId]) -> None:
    """Make objects that are whole in the store live. The caller refers to them in this transaction."""
    wanted = set(ids)
    finished = rows_for(
        txn.db,
        "UPDATE objects SET state = 'live', lease = NULL, released = ?"
        " WHERE state = 'uploading' AND lease = ? AND id IN ({ids}) RETURNING id",
        wanted,
        txn.seq,
        lease,
    )
    if len(finished) != len(wanted):
        raise _lease_ended()


def give_up_uploads(txn: Transaction, ids: Iterable[ObjectId]) -> None:
    # Not doomed at once: a request that timed out may still arrive, after the delete.
    run_for(
        txn.db,
        "UPDATE objects SET state = 'orphaned', lease = NULL, orphaned = ?"
        " WHERE state = 'uploading' AND id IN ({ids})",
        ids,
        txn.now,
    )


def add_orphans(txn: Transaction, sizes: Mapping[str, int]) -> None:
    """Rows for keys of ours that have none, so that they are collected after one retention period."""
    txn.db.run_many(
        "INSERT INTO objects (id, key, state, size, orphaned) VALUES (?, ?, 'orphaned', ?, ?)",
        [(txn.new_id(), key, size, txn.now) for key, size in sizes.items()],
    )


def orphan_unreferenced(txn: Transaction) -> None:
    """Give every object of ours that nothing points at the grace of an orphan."""
    rows = txn.db.rows(
        "UPDATE objects SET state = 'orphaned', orphaned = ?, digest = NULL"
        " WHERE refs = 0 AND state = 'live' AND source IS NULL RETURNING id",
        (txn.now,),
    )
    txn.journal("objects", *(row[0] for row in rows))


def add_foreign(txn: Transaction, found: Sequence[tuple[str, Content, Foreign]]) -> list[StoredObject]:
    """Live rows for keys that are not ours. The caller refers to them in this transaction."""
    new = [StoredObject(ObjectId(txn.new_id()), *parts) for parts in found]
    _insert(txn, new, "live", None)
    return new


def add_found(txn: Transaction, contents: Mapping[str, Content]) -> list[StoredObject]:
    """Live rows for keys of ours that have none. The caller refers to them in this transaction."""
    new = [StoredObject(ObjectId(txn.new_id()), key, content) for key, content in contents.items()]
    _insert(txn, new, "live", None)
    return new


def forget_unreferenced(txn: Transaction) -> None:
    """Delete the rows of our live objects that nothing points at, and leave their keys in the store."""
    rows = txn.db.rows(
        "DELETE FROM objects WHERE refs = 0 AND state = 'live' AND source IS NULL RETURNING id"
    )
    run_for(txn.db, "DELETE FROM contents WHERE id IN ({ids})", (row[0] for row in rows))
    txn.journal("objects", *(row[0] for row in rows))


def _insert(txn: Transaction, new: Sequence[StoredObject], state: str, lease: LeaseId | None) -> None:
    txn.db.run_many(
        "INSERT INTO objects (id, key, state, size, digest, source, lease, released)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (
                stored.id,
                stored.key,
                state,
                stored.content.size,
                stored.content.digest or None,
                stored.foreign and msgpack.encode(stored.foreign),
                lease,
                txn.seq,
            )
            for stored in new
        ],
    )
    # Apart from the counts, which change far more often and would rewrite the checksums each time.
    txn.db.run_many(
        "INSERT INTO contents (id, body) VALUES (?, ?)",
        [(stored.id, msgpack.encode(stored.content)) for stored in new],
    )


def _lease_ended() -> LeaseEnded:
    return LeaseEnded("this process was paused or cut off for longer than its lease. Try again.")


def add_schemas(txn: Transaction, schemas: Mapping[SchemaId, bytes]) -> None:
    known = {row[0] for row in rows_for(txn.db, "SELECT id FROM schemas WHERE id IN ({ids})", schemas)}
    new = [(schema, body) for schema, body in schemas.items() if schema not in known]
    txn.db.run_many("INSERT INTO schemas (id, body) VALUES (?, ?)", new)
    txn.journal("schemas", *(schema for schema, _ in new))


def load_schemas(snap: Snapshot, ids: Sequence[SchemaId]) -> dict[SchemaId, bytes]:
    """Serialized Arrow schemas, in the order asked for."""
    found: dict[SchemaId, bytes] = dict(
        rows_for(snap.db, "SELECT id, body FROM schemas WHERE id IN ({ids})", ids)
    )
    return {schema: found[schema] for schema in ids}


def stream_contents(snap: Snapshot) -> Iterator[list[Row]]:
    """Every row of `contents`, in batches that fit in memory however large the files are."""
    sizes: list[tuple[int, int]]
    for sizes in snap.db.stream("SELECT id, length(body) FROM contents"):
        for ids in batched_by_size(sizes, BYTES_PER_BATCH):
            yield rows_for(snap.db, "SELECT id, body FROM contents WHERE id IN ({ids})", ids)


def without_schema(snap: Snapshot) -> dict[SchemaId, list[StoredObject]]:
    """For each schema that has no row, a few of the objects that have it."""
    known = {row[0] for row in snap.db.rows("SELECT id FROM schemas")}
    having: dict[SchemaId, list[ObjectId]] = {}
    for rows in stream_contents(snap):
        for row_id, body in rows:
            if (schema := _decode_content(body).schema) and schema not in known:
                having.setdefault(schema, []).append(row_id)
    return {schema: list(load(snap, ids[-10:]).values()) for schema, ids in having.items()}


def mark_damaged(txn: Transaction, ids: Iterable[ObjectId], damaged: bool = True) -> None:
    """Keep new files from sharing these objects."""
    rows = rows_for(
        txn.db,
        "UPDATE objects SET damaged = ? WHERE damaged <> ? AND id IN ({ids}) RETURNING id, journaled",
        ids,
        int(damaged),
        int(damaged),
    )
    txn.journal("objects", *(row_id for row_id, journaled in rows if journaled))


def doom(txn: Transaction, seen_by_all: int, orphaned_before: int, limit: int) -> int:
    """Doom up to `limit` objects that nobody can reach, and say how many."""
    rows = txn.db.rows(
        "SELECT id FROM objects WHERE refs = 0 AND state = 'live' AND released <= ?"
        " AND NOT EXISTS (SELECT 1 FROM pins WHERE pins.id = objects.id)"
        # Deleting is for good, so a damaged count alone must not be enough.
        " AND NOT EXISTS (SELECT 1 FROM entries WHERE object = objects.id) LIMIT ?",
        (seen_by_all, limit),
    ) or txn.db.rows(
        "SELECT id FROM objects WHERE state = 'orphaned' AND orphaned <= ? LIMIT ?", (orphaned_before, limit)
    )
    ids = [row[0] for row in rows]
    run_for(
        txn.db, "UPDATE objects SET state = 'doomed', journaled = 1, digest = NULL WHERE id IN ({ids})", ids
    )
    run_for(txn.db, "DELETE FROM contents WHERE id IN ({ids})", ids)
    txn.journal("objects", *ids)
    return len(ids)


def doomed(snap: Snapshot, after: int, limit: int) -> list[Doomed]:
    rows = snap.db.rows(
        "SELECT id, key, size, source, orphaned FROM objects WHERE state = 'doomed' AND id > ?"
        " ORDER BY id LIMIT ?",
        (after, limit),
    )
    return [
        Doomed(row_id, key, size, source is not None, orphaned is not None)
        for row_id, key, size, source, orphaned in rows
    ]


def undoomed(snap: Snapshot, ids: Iterable[ObjectId]) -> set[ObjectId]:
    """Those whose keys the collector has yet to look at."""
    rows = rows_for(snap.db, "SELECT id FROM objects WHERE state <> 'doomed' AND id IN ({ids})", ids)
    return {row[0] for row in rows}


def forget(txn: Transaction, ids: Iterable[ObjectId]) -> set[ObjectId]:
    """Delete the rows of doomed objects that have left the store, and return those that were still here."""
    rows = rows_for(txn.db, "DELETE FROM objects WHERE state = 'doomed' AND id IN ({ids}) RETURNING id", ids)
    txn.journal("objects", *(row[0] for row in rows))
    return {row[0] for row in rows}


def orphans(snap: Snapshot) -> list[tuple[str, int, int]]:
    """The key and size of each orphan, and since when it is one."""
    return snap.db.rows(
        "SELECT key, size, orphaned FROM objects WHERE state = 'orphaned' ORDER BY orphaned, key"
    )


def count_and_bytes(snap: Snapshot, state: str) -> tuple[int, int]:
    """How many objects are `uploading`, `orphaned` or `doomed`, and their size."""
    assert state in ("uploading", "orphaned", "doomed")
    [(count, size)] = snap.db.rows(f"SELECT COUNT(*), SUM(size) FROM objects WHERE state = '{state}'")
    return count, int(size or 0)
