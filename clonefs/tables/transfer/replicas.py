"""Verified copies of objects, which a later attempt finds again if this one is killed.

Until a tree refers to it, a copy is an upload, and its row has a hash of its origin where the digest
belongs. So no file is deduplicated against it, and if its lease ends it is kept for a retention period,
as any orphan is. Its content has a digest only once it has been read back.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Self

from blake3 import blake3
from msgspec import msgpack
from msgspec.structs import replace

from clonefs.catalog import objects
from clonefs.catalog.connection import rows_for, run_for
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import Content, ObjectId, StoredObject
from clonefs.errors import ClonefsError, Damaged, KeyMissing, StoreError
from clonefs.files.blocks import checksum_blocks
from clonefs.tables.engine import Engine

_COPIES_AT_ONCE = 24
_BATCHES_AT_ONCE = 3


def origin_of(source: Engine, original: StoredObject) -> bytes:
    return blake3(msgpack.encode((source.config.id, original.key, original.foreign))).digest()


class Replicas:
    def __init__(self, source: Engine, target: Engine, progress: Callable[[int], None]) -> None:
        """`progress` is told the size of each object that is done."""
        self._source, self._target = source, target
        self._progress = progress
        self._lease = target.lease.current()
        self._pool = ThreadPoolExecutor(_COPIES_AT_ONCE, "deep-clone")
        self._under_way: deque[list[Future[StoredObject]]] = deque()
        self._unadopted: set[ObjectId] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._pool.shutdown(wait=not isinstance(error, KeyboardInterrupt), cancel_futures=True)
        if self._unadopted:
            with suppress(ClonefsError):
                self._target.write(lambda txn: objects.give_up_uploads(txn, self._unadopted))

    def start(self, originals: Sequence[StoredObject]) -> list[ObjectId]:
        """Begin to copy these, and return the ids that their copies have."""
        if not originals:
            return []
        while len(self._under_way) >= _BATCHES_AT_ONCE:
            self._finish_oldest()
        claimed = self._target.write(partial(self._claim, originals))
        self._unadopted.update(copy.id for copy, _ in claimed)
        self._under_way.append(
            [
                self._pool.submit(self._fill, original, copy, resumed)
                for original, (copy, resumed) in zip(originals, claimed, strict=True)
            ]
        )
        return [copy.id for copy, _ in claimed]

    def finish(self) -> None:
        """Wait until every copy is whole and verified."""
        while self._under_way:
            self._finish_oldest()

    def adopt(self, txn: Transaction, wanted: Iterable[ObjectId]) -> dict[ObjectId, StoredObject]:
        """Load objects of the target, and make the copies among them live. The caller refers to them."""
        found = objects.load(txn, wanted)
        waiting = rows_for(
            txn.db, "SELECT id FROM objects WHERE state <> 'live' AND id IN ({ids})", found.keys()
        )
        objects.finish_uploads(txn, self._lease, [row[0] for row in waiting])
        txn.db.run_many(
            "UPDATE objects SET digest = ?, damaged = 0 WHERE id = ?",
            [(found[copy].content.digest, copy) for (copy,) in waiting],
        )
        return found

    def all_adopted(self) -> None:
        self._unadopted.clear()

    def _claim(self, originals: Sequence[StoredObject], txn: Transaction) -> list[tuple[StoredObject, bool]]:
        """A row for each copy, and whether an earlier attempt left it."""
        origins = [origin_of(self._source, original) for original in originals]
        left: dict[bytes, ObjectId] = dict(
            rows_for(
                txn.db,
                "SELECT digest, id FROM objects WHERE (state = 'orphaned' OR state = 'uploading'"
                " AND lease IN (SELECT id FROM leases WHERE expires <= ? AND id <> ?)) AND digest IN ({ids})",
                origins,
                txn.now,
                self._lease,
            )
        )
        run_for(
            txn.db,
            "UPDATE objects SET state = 'uploading', lease = ?, orphaned = NULL WHERE id IN ({ids})",
            left.values(),
            self._lease,
        )
        taken = objects.load(txn, left.values())
        # Popped, as two rows of a table imported in place twice can have one origin.
        earlier = [left.pop(origin, None) for origin in origins]
        fresh = [position for position, copy in enumerate(earlier) if copy is None]
        unverified = [replace(originals[at].content, digest=b"", checksums=b"") for at in fresh]
        new = objects.begin_uploads(txn, self._lease, unverified)
        txn.db.run_many(
            "UPDATE objects SET digest = ? WHERE id = ?",
            [(origins[at], copy.id) for at, copy in zip(fresh, new, strict=True)],
        )
        unused = iter(new)
        return [(taken[copy], True) if copy else (next(unused), False) for copy in earlier]

    def _fill(self, original: StoredObject, copy: StoredObject, resumed: bool) -> StoredObject:
        present = resumed and self._is_in_store(copy)
        if present and copy.content.digest:
            return copy
        if resumed and not present:
            # Once this copy is live, the collector no longer looks for what the earlier one left.
            with suppress(StoreError):
                self._target.store.abort_uploads(copy.key)
        unverified = replace(copy, content=replace(copy.content, digest=b"", checksums=b""))
        expected = original.content
        if not expected.digest:
            expected = _with_hashes(expected, self._source.reader.stream(original))
        for attempt in range(3 if present else 2):
            if attempt or not present:
                self._copy(original, copy.key)
            if _with_hashes(expected, self._target.reader.stream(unverified)) == expected:
                return replace(copy, content=expected)
        self._require_sound(original)
        raise StoreError(
            f"the copy of {self._source.url_of(original)} at {self._target.url_of(copy)} reads back as other"
            " bytes, twice, so nothing was cloned. Check that store."
        )

    def _is_in_store(self, copy: StoredObject) -> bool:
        try:
            return self._target.store.stat(copy.key).size == copy.content.size
        except KeyMissing:
            return False

    def _copy(self, original: StoredObject, key: str) -> None:
        revision = original.foreign.revision if original.foreign else None
        try:
            self._target.store.copy(
                self._source.store_of(original), original.key, key, original.content.size, revision
            )
        except (KeyMissing, Damaged):
            self._require_sound(original)
            raise

    def _require_sound(self, original: StoredObject) -> None:
        """The reader says what is wrong with an object, and marks it as damaged."""
        deque(self._source.reader.stream(original), maxlen=0)

    def _finish_oldest(self) -> None:
        verified = []
        for future in self._under_way.popleft():
            verified.append(copy := future.result())
            self._progress(copy.content.size)
        bodies = [(msgpack.encode(copy.content), copy.id) for copy in verified]
        self._target.write(lambda txn: txn.db.run_many("UPDATE contents SET body = ? WHERE id = ?", bodies))


def _with_hashes(content: Content, pieces: Iterable[memoryview]) -> Content:
    digest, checksums = blake3(), bytearray()
    for piece in pieces:
        digest.update(piece)
        checksums += checksum_blocks(piece)
    return replace(content, digest=digest.digest(), checksums=bytes(checksums))
