"""The journal in the store: records in order, by conditional create, and checkpoints that fold them."""

import re
import struct
from pathlib import Path
from threading import Lock
from typing import NoReturn

from clonefs.catalog import records
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.connection import batched
from clonefs.catalog.transaction import Snapshot, Transaction, VolumeRow
from clonefs.errors import KeyMissing, KeyTaken, StoreError, Superseded
from clonefs.files.workspace import Workspace
from clonefs.forks import reset_in_child
from clonefs.store.interface import Listed, Store

RECORDS = "journal"
CHECKPOINTS = "checkpoints"
#: In a checkpoint, the length before each piece. A length of zero ends it.
FRAME = struct.Struct("<Q")
_FEWEST_RECORDS_PER_CHECKPOINT = 256
_EMPTIED_AT_ONCE = 2000


def record_key(number: int) -> str:
    return f"{RECORDS}/{number:020}"


def checkpoint_key(number: int) -> str:
    return f"{CHECKPOINTS}/{number:020}"


def numbered(store: Store, folder: str, after: int = 0) -> dict[int, Listed]:
    """The records or the checkpoints that the store has past a number, in order."""
    found = store.list(folder, f"{folder}/{after:020}")
    return {int(one.key[-20:]): one for one in found if re.fullmatch(rf"{folder}/[0-9]{{20}}", one.key)}


class Journal:
    def __init__(self, catalog: Catalog, store: Store, staging: Path) -> None:
        self._catalog = catalog
        self._store = store
        self._staging = staging
        self._start()
        reset_in_child(self, Journal._start)

    def _start(self) -> None:
        self._sending = Lock()

    def flush(self) -> None:
        """Return once every record queued so far, by anyone, is in the store."""
        volume = self._volume()
        if volume.stored_record >= volume.queued_record:
            return
        self._catalog.require_writable(volume)
        with self._sending:
            while batch := self._catalog.read(lambda snap: records.queued(snap, 16)):
                if not (batch := [record for record in batch if record[0] <= volume.queued_record]):
                    return
                for number, body in batch:
                    self._send(number, body)
                self._mark_stored(batch[-1][0])

    def require_current(self) -> None:
        """Stop this catalog, before it acknowledges anything, if another has written the journal further."""
        self._catalog.require_writable(self._volume())
        self.flush()
        following = self._volume().queued_record + 1
        try:
            self._store.get(record_key(following))
        except KeyMissing:
            return
        if self._volume().queued_record < following:
            self._stop(following)

    def _send(self, number: int, body: bytes) -> None:
        try:
            self._store.create(record_key(number), body)
        except KeyTaken:
            # Other bytes are still ours if another of our processes sent it and a checkpoint emptied it.
            if self._store.get(record_key(number)) != body and self._volume().stored_record < number:
                self._stop(number)

    def _mark_stored(self, number: int) -> None:
        self._catalog.write(lambda txn: records.mark_stored(txn, number), bookkeeping=True)

    def _stop(self, number: int) -> NoReturn:
        reason = (
            f"another catalog has written record {number} of the journal in {self._store.url}, so the catalog"
            f" {self._catalog.database.location} is an old backup or has been taken over, and now only reads."
            " Use the other one, or rebuild with `clonefs recover`."
        )

        def mark(txn: Transaction) -> None:
            txn.volume.superseded = txn.volume.superseded or reason

        self._catalog.write(mark, bookkeeping=True)
        raise Superseded(reason)

    def _volume(self) -> VolumeRow:
        return self._catalog.read(lambda snap: snap.volume)

    def wants_checkpoint(self) -> bool:
        return self._catalog.read(_has_outgrown_catalog)

    def checkpoint(self) -> None:
        """Store the journaled rows whole, then empty the records and delete the checkpoints behind."""
        with Workspace(self._staging) as scratch, (scratch / "checkpoint").open("wb") as file:
            with self._catalog.snapshot() as snap:
                volume = snap.volume
                self._catalog.require_writable(volume)
                if volume.checkpoint_record >= volume.queued_record:
                    return
                for piece in records.capture_all(snap):
                    body = records.encode(piece)
                    file.write(FRAME.pack(len(body)) + body)
            file.write(FRAME.pack(0))
            file.flush()
            # It may hold only what records in the store give: this catalog may yet prove to be a copy.
            self.flush()
            self._store.put(checkpoint_key(volume.queued_record), Path(file.name))
        # The keys stay, so that an old backup's conditional create still fails.
        behind = map(record_key, range(volume.checkpoint_record + 1, volume.queued_record + 1))
        for keys in batched(behind, _EMPTIED_AT_ONCE):
            self._store.empty(keys)
        newest = checkpoint_key(volume.queued_record)
        older = [checkpoint_key(number) for number in numbered(self._store, CHECKPOINTS)]
        for key, cause in self._store.delete([key for key in older if key < newest]).items():
            raise StoreError(f"cannot delete {self._store.url}/{key}: {cause}. Run `clonefs gc` again.")

        def mark(txn: Transaction) -> None:
            txn.volume.checkpoint_record = max(txn.volume.checkpoint_record, volume.queued_record)

        self._catalog.write(mark, bookkeeping=True)


def _has_outgrown_catalog(snap: Snapshot) -> bool:
    """A checkpoint costs as much as the catalog is large, so a larger catalog waits for more records."""
    surplus = snap.volume.queued_record - snap.volume.checkpoint_record - _FEWEST_RECORDS_PER_CHECKPOINT
    if surplus < 0:
        return False
    [(nodes,)] = snap.db.rows(
        "SELECT COUNT(*) FROM (SELECT 1 FROM nodes LIMIT ?) AS counted", (surplus * 8 + 1,)
    )
    return bool(nodes <= surplus * 8)
