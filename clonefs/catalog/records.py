"""Journal records: the changed rows of a transaction, queued in the catalog until they are in the store."""

from collections.abc import Iterator

import zstandard
from msgspec import DecodeError, Struct, msgpack

from clonefs.catalog.connection import Connection, Row, rows_for, run_for
from clonefs.catalog.transaction import Snapshot, Transaction, VolumeRow
from clonefs.errors import CatalogUnavailable, Damaged

FORMAT = 1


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
    changed: dict[str, list[int]] = {}
    rows: dict[str, list[Row]] = {}


class _Header(Struct):
    format: int


def encode(record: Record) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(msgpack.encode(record))


def decode(body: bytes | memoryview, where: str) -> Record:
    try:
        packed = zstandard.ZstdDecompressor().decompressobj().decompress(body)
        if (found := msgpack.decode(packed, type=_Header).format) > FORMAT:
            raise CatalogUnavailable(f"{where} has format {found}, from a newer release. Upgrade clonefs.")
        return msgpack.decode(packed, type=Record)
    except (zstandard.ZstdError, DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{where} is damaged: {error}.") from error


def capture(db: Connection, volume: VolumeRow, token: int, changed: dict[str, list[int]]) -> Record:
    """The volume's newest record number, with the present rows of these ids."""
    rows = {
        table.name: rows_for(
            db,
            f"SELECT {table.columns} FROM {table.name} WHERE {table.where} AND {table.key} IN ({{ids}})",
            changed[table.follows],
        )
        for table in TABLES
        if table.follows in changed
    }
    return Record(
        FORMAT, volume.id, volume.queued_record, token, volume.seq, volume.time, volume.next_id, changed, rows
    )


def queue(txn: Transaction, token: int) -> None:
    if changed := {table: sorted(ids) for table, ids in txn.journaled.items() if ids}:
        txn.volume.queued_record += 1
        record = capture(txn.db, txn.volume, token, changed)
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
        while ids := [
            row[0]
            for row in snap.db.rows(
                f"SELECT id FROM {table.name} WHERE {table.where} AND id > ? ORDER BY id LIMIT ?",
                (after, 250 if table.name == "nodes" else 4000),
            )
        ]:
            yield capture(snap.db, snap.volume, 0, {table.name: ids})
            after = ids[-1]


def replay(db: Connection, record: Record) -> None:
    for table in TABLES:
        changed = record.changed.get(table.follows, ())
        run_for(db, f"DELETE FROM {table.name} WHERE {table.where} AND {table.key} IN ({{ids}})", changed)
        marks = ", ".join("?" * (table.columns.count(",") + 1))
        db.run_many(
            f"INSERT INTO {table.name} ({table.columns}) VALUES ({marks})", record.rows.get(table.name, ())
        )
