"""Reading the journal back: its newest checkpoint and the records after it, checked and kept on disk."""

import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import zstandard
from msgspec.structs import replace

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

    def __init__(self, store: Store, volume: str, scratch: Path, *, salvage: bool = False) -> None:
        """With `salvage` it passes over damage. An empty `volume` is taken from the first record."""
        self._store, self._volume, self._salvage = store, volume, salvage
        self._copy = scratch / "journal"
        self._copy.touch()
        self._readable = Record(records.FORMAT, volume, 0, 0, 0, 0, 0, 0, "", "")
        self._checkpoint = self._number = 0
        #: What could not be read.
        self.damage: list[str] = []
        #: When the store last saw the journal change.
        self.modified_ns = 0

    @property
    def newest(self) -> Record:
        """The last record that could be read, with the number of the last that there is."""
        return replace(self._readable, number=self._number)

    def catch_up(self, progress: Progress = no_progress) -> None:
        """Fetch whatever the copy lacks."""
        checkpoints = numbered(self._store, CHECKPOINTS, self._number)
        while True:
            if checkpoints:
                self._start_from(checkpoints[max(checkpoints)], max(checkpoints))
            self._fetch_records(progress)
            # A newer checkpoint may just have replaced what we were reading.
            if not (self.damage and (checkpoints := numbered(self._store, CHECKPOINTS, self._checkpoint))):
                break
        if not self._number:
            self.damage = [f"{self._store.url}/{RECORDS} is empty."]
        if self.damage and not self._salvage:
            raise Damaged(self.damage[0])

    def __iter__(self) -> Iterator[Record]:
        with self._copy.open("rb") as copy:
            while header := copy.read(FRAME.size):
                yield records.decode(copy.read(*FRAME.unpack(header)), str(self._copy))

    def _start_from(self, checkpoint: Listed, number: int) -> None:
        self._checkpoint = self._number = number
        self.modified_ns = checkpoint.modified_ns
        fetched = self._copy.with_name("checkpoint")
        is_whole = False
        with self._copy.open("wb") as copy, suppress(Damaged, KeyMissing):
            open_store(str(fetched.parent)).copy(self._store, checkpoint.key, fetched.name, checkpoint.size)
            with fetched.open("rb") as file:
                is_whole = self._keep_pieces(file, checkpoint, copy)
            fetched.unlink()
        self.damage = [] if is_whole else [f"{self._store.url}/{checkpoint.key} is damaged: it is not whole."]

    def _keep_pieces(self, file: BinaryIO, checkpoint: Listed, copy: BinaryIO) -> bool:
        """Keep every piece that can be read, and say whether that is all of them."""
        is_whole, end = True, checkpoint.size - FRAME.size
        while (start := file.tell()) < end:
            [length] = FRAME.unpack(file.read(FRAME.size))
            try:
                self._keep(file.read(length) if length <= end - start else b"", checkpoint.key, copy)
            except Damaged:
                is_whole = False
                # Its length may be what is wrong, so the next piece is found by how it starts.
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    following = content.find(zstandard.FRAME_HEADER, start + FRAME.size + 1)
                file.seek(end if following < 0 else following - FRAME.size)
        return is_whole and end > 0 and file.read() == FRAME.pack(0)

    def _fetch_records(self, progress: Progress) -> None:
        def fetch(number: int) -> bytes | memoryview | None:
            with suppress(KeyMissing):
                return self._store.get(record_key(number))
            return None

        listed = numbered(self._store, RECORDS, self._number)
        done, total = 0, sum(found.size for found in listed.values())
        last = max(listed, default=self._number)
        if emptied := {number for number, found in listed.items() if not found.size}:
            where = f"{self._store.url}/{record_key(max(emptied))}"
            self.damage.append(f"{where} is empty ({len(emptied):,} are), and no checkpoint holds it.")
        wanted = (number for number in range(self._number + 1, last + 1) if number not in emptied)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool, self._copy.open("ab") as copy:
            for numbers in batched(wanted, 2 * _REQUESTS_AT_ONCE):
                if self.damage and not self._salvage:
                    break
                for number, body in zip(numbers, pool.map(fetch, numbers), strict=True):
                    try:
                        done += self._keep(body, record_key(number), copy)
                    except Damaged as error:
                        self.damage.append(str(error))
                progress(done, total)
        self._number = last
        self.modified_ns = max([self.modified_ns, *(found.modified_ns for found in listed.values())])

    def _keep(self, body: bytes | memoryview | None, key: str, copy: BinaryIO) -> int:
        where = f"{self._store.url}/{key}"
        if body is None:
            raise Damaged(f"{where} does not exist.")
        record = records.decode(body, where)
        self._volume = self._volume or record.volume
        if (record.volume, record.number) != (self._volume, int(key.rpartition("/")[2])):
            raise Damaged(f"{where} is damaged: it is record {record.number} of the volume {record.volume}.")
        self._readable = record
        copy.write(FRAME.pack(len(body)) + body)
        return len(body)
