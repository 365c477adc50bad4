"""Journal records: the changed rows of a transaction, queued in the catalog until they are in the store."""

import os
from collections.abc import Iterator

import zstandard
from msgspec import DecodeError, Struct, msgpack

from clonefs.catalog.connection import Connection, Row, batched_by_size, insert, rows_for, run_for
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.errors import CatalogUnavailable, Damaged

FORMAT = 1
_NODES_PER_PIECE, _ROWS_PER_PIECE = 250, 4000
# Rows of large objects are large too: they hold a checksum for every block.
_OBJECT_BYTES_PER_PIECE = 32 << 30


class JournaledTable(Struct, frozen=True):
    """The columns of one SQL table that the journal carries, the first being its key. Never counts."""

    name: str
    columns: str
    #: The table whose changed ids say which of these rows go into a record.
    follows: str
    where: str = "1 = 1"

    @property
    def key(self) -> str:
        return self.columns.partition(",")[0]


TABLES = (
    JournaledTable("nodes", "id, level, sealed", "nodes", "sealed = 1"),
    JournaledTable("entries", "node, name, child, object, body", "nodes"),
    JournaledTable(
        "objects",
        "id, key, state, size, digest, source, damaged, journaled, orphaned",
        "objects",
        "journaled = 1",
    ),
    JournaledTable("contents", "id, body", "objects"),
    JournaledTable("schemas", "id, body", "schemas"),
    JournaledTable("items", "id, parent, name, dropped, body", "items", "view = 0"),
    JournaledTable("versions", "id, item, number, time, whole, txn, root, ended, body", "versions"),
)


class Record(Struct, frozen=True):
    """Replaying it deletes the rows of the ids in `changed`, then inserts `rows`."""

    format: int
    volume: str
    number: int
    #: Random, so that two catalogs that do the same thing still write different bytes.
    token: int
    seq: int
    time: int
    next_id: int
    #: The newest checkpoint behind which every record had been emptied.
    folded: int
    #: The host that wrote it, and where that host's catalog is.
    host: str
    catalog: str
    changed: dict[str, list[int]] = {}
    rows: dict[str, list[Row]] = {}


class _Header(Struct):
    format: int


def encode(record: Record) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(msgpack.encode(record))


def decode(body: bytes | memoryview, where: str) -> Record:
    try:
        packed = (frame := zstandard.ZstdDecompressor().decompressobj()).decompress(body)
        # The checksum comes last, and zstd takes its absence for input that is yet to come.
        if not frame.eof or frame.unused_data:
            raise Damaged(f"{where} is damaged: it is not whole.")
        if (found := msgpack.decode(packed, type=_Header).format) > FORMAT:
            raise CatalogUnavailable(f"{where} has format {found}, from a newer release. Upgrade clonefs.")
        return msgpack.decode(packed, type=Record)
    except (zstandard.ZstdError, DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"{where} is damaged: {error}.") from error


def capture(snap: Snapshot, token: int, changed: dict[str, list[int]]) -> Record:
    """The volume's newest record number, with the present rows of these ids."""
    rows = {
        table.name: rows_for(
            snap.db,
            f"SELECT {table.columns} FROM {table.name} WHERE {table.where} AND {table.key} IN ({{ids}})",
            changed[table.follows],
        )
        for table in TABLES
        if table.follows in changed
    }
    volume = snap.volume
    counters = (volume.seq, volume.time, volume.next_id, volume.checkpoint_record)
    origin = (os.uname().nodename, snap.location)
    return Record(FORMAT, volume.id, volume.queued_record, token, *counters, *origin, changed, rows)


def queue(txn: Transaction, token: int) -> None:
    if not (changed := {table: sorted(ids) for table, ids in txn.journaled.items()}):
        return
    # The checksums of some terabytes would not fit in one value of either database, so those go ahead.
    query = "SELECT id, size FROM objects JOIN contents USING (id) WHERE id IN ({ids})"
    sizes: list[tuple[int, int]] = rows_for(txn.db, query, changed.get("objects", ()))
    ahead = list(batched_by_size(sizes, _OBJECT_BYTES_PER_PIECE))[:-1]
    if ahead:
        changed["objects"] = sorted(txn.journaled["objects"].difference(*ahead))
    for piece in [*({"objects": ids} for ids in ahead), changed]:
        txn.volume.queued_record += 1
        record = capture(txn, token, piece)
        txn.db.run("INSERT INTO records (number, body) VALUES (?, ?)", (record.number, encode(record)))


def queued(snap: Snapshot, limit: int) -> list[tuple[int, bytes]]:
    """The oldest records that are not known to be in the store."""
    return snap.db.rows("SELECT number, body FROM records ORDER BY number LIMIT ?", (limit,))


def mark_stored(txn: Transaction, number: int) -> None:
    txn.volume.stored_record = max(txn.volume.stored_record, number)
    txn.db.run("DELETE FROM records WHERE number <= ?", (number,))


def capture_all(snap: Snapshot) -> Iterator[Record]:
    """Every journaled row, in pieces of bounded size: what replaying all the records so far gives."""
    for table in TABLES:
        if table.name != table.follows:
            continue
        after = 0
        while ids := _next_piece(snap, table, after):
            yield capture(snap, 0, {table.name: ids})
            after = ids[-1]


def _next_piece(snap: Snapshot, table: JournaledTable, after: int) -> list[int]:
    rows = snap.db.rows(
        f"SELECT id, {'size' if table.name == 'objects' else 0} FROM {table.name}"
        f" WHERE {table.where} AND id > ? ORDER BY id LIMIT ?",
        (after, _NODES_PER_PIECE if table.name == "nodes" else _ROWS_PER_PIECE),
    )
    return next(batched_by_size(rows, _OBJECT_BYTES_PER_PIECE), [])


def replay(db: Connection, record: Record) -> None:
    for table in TABLES:
        changed = record.changed.get(table.follows, ())
        run_for(db, f"DELETE FROM {table.name} WHERE {table.where} AND {table.key} IN ({{ids}})", changed)
        insert(db, f"{table.name} ({table.columns})", record.rows.get(table.name, ()))
