"""Reading the journal back: its newest checkpoint and the records after it, checked and kept on disk."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from clonefs.catalog import records
from clonefs.catalog.connection import batched
from clonefs.catalog.records import Record
from clonefs.errors import Damaged, KeyMissing
from clonefs.store.interface import Listed, Store
from clonefs.store.locate import open_store
from clonefs.tables.engine import Progress, no_progress
from clonefs.tables.journal import CHECKPOINTS, FRAME, RECORDS, numbered, record_key

_REQUESTS_AT_ONCE = 32


class Playback:
    """A local copy of the journal, so that no transaction that replays it waits for the store."""

    def __init__(self, store: Store, volume: str, scratch: Path) -> None:
        self._store, self._volume = store, volume
        self._checkpoint, self._records = scratch / "checkpoint", scratch / "records"
        self._newest: Record | None = None
        self._records.touch()
        #: When the store last saw the journal change.
        self.modified_ns = 0

    @property
    def newest(self) -> Record:
        if self._newest is None:
            raise Damaged(f"{self._store.url}/{RECORDS} is empty.")
        return self._newest

    def catch_up(self, progress: Progress = no_progress) -> None:
        """Fetch whatever the copy lacks."""
        while True:
            checkpoints = numbered(self._store, CHECKPOINTS, self._number)
            try:
                if checkpoints:
                    self._start_from(checkpoints[max(checkpoints)], max(checkpoints))
                self._fetch_records(progress)
                return
            except (Damaged, KeyMissing) as error:
                # Unless a newer checkpoint has just replaced what we were reading, it is lost.
                if not numbered(self._store, CHECKPOINTS, max(checkpoints, default=self._number)):
                    raise Damaged(str(error)) from error

    def __iter__(self) -> Iterator[Record]:
        for path in (self._checkpoint, self._records):
            if path.exists():
                yield from (records.decode(body, str(path)) for body in _frames(path))

    @property
    def _number(self) -> int:
        return self._newest.number if self._newest else 0

    def _start_from(self, checkpoint: Listed, number: int) -> None:
        self._records.write_bytes(b"")
        scratch = open_store(str(self._checkpoint.parent))
        scratch.copy(self._store, checkpoint.key, self._checkpoint.name, checkpoint.size)
        whole = checkpoint.size - FRAME.size
        for body in _frames(self._checkpoint):
            self._newest = self._checked(body, checkpoint.key, number)
            whole -= FRAME.size + len(body)
        if whole or not _ends_properly(self._checkpoint) or self._number != number:
            raise Damaged(f"{self._store.url}/{checkpoint.key} is damaged: it is not whole.")
        self.modified_ns = checkpoint.modified_ns

    def _fetch_records(self, progress: Progress) -> None:
        listed = numbered(self._store, RECORDS, self._number)
        done, total = 0, sum(found.size for found in listed.values())
        wanted = range(self._number + 1, max(listed, default=0) + 1)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool, self._records.open("ab") as file:
            for numbers in batched(wanted, 2 * _REQUESTS_AT_ONCE):
                keys = [record_key(number) for number in numbers]
                for number, key, body in zip(numbers, keys, pool.map(self._store.get, keys), strict=True):
                    self._newest = self._checked(body, key, number)
                    file.write(FRAME.pack(len(body)) + body)
                    done += len(body)
                progress(done, total)
        self.modified_ns = max([self.modified_ns, *(found.modified_ns for found in listed.values())])

    def _checked(self, body: bytes | memoryview, key: str, number: int) -> Record:
        where = f"{self._store.url}/{key}"
        record = records.decode(body, where)
        if (record.volume, record.number) != (self._volume, number):
            raise Damaged(f"{where} is damaged: it is record {record.number} of the volume {record.volume}.")
        return record


def _ends_properly(checkpoint: Path) -> bool:
    with checkpoint.open("rb") as file:
        file.seek(-FRAME.size, os.SEEK_END)
        return file.read() == FRAME.pack(0)


def _frames(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    with path.open("rb") as file:
        for header in iter(partial(file.read, FRAME.size), b""):
            length = FRAME.unpack(header)[0] if len(header) == FRAME.size else 0
            if not 0 < length <= size - file.tell():
                return
            yield file.read(length)
