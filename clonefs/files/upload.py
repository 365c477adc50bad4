"""From local files to objects: the row, then the bytes, then the name."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from msgspec import Struct

from clonefs.catalog import objects
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import LeaseId, SchemaId, StoredObject
from clonefs.errors import ClonefsError, Collected, LeaseEnded
from clonefs.files.content import Inspection, inspect_file, schemas_of
from clonefs.files.shape import SMALL_FILE
from clonefs.store.interface import Store

T = TypeVar("T")
_ATTEMPTS = 3


class _Reads(Protocol):
    def __call__(self, work: Callable[[Snapshot], T], /) -> T: ...


class _Writes(Protocol):
    def __call__(self, work: Callable[[Transaction], T], /) -> T: ...


class Uploads(Struct, frozen=True):
    """Files whose bytes are whole in the store, and that nothing refers to yet."""

    lease: LeaseId
    #: One for each file, in order; `None` for an empty one.
    stored: list[StoredObject | None]
    #: Those that were put, and not found already there.
    new: list[StoredObject]
    schemas: dict[SchemaId, bytes]

    def adopt(self, txn: Transaction) -> list[StoredObject | None]:
        """The objects to refer to, in this same transaction."""
        objects.add_schemas(txn, self.schemas)
        if not self.new:
            return self.stored
        # An equal file may have landed during the upload. Ours is then garbage from the start.
        twins = objects.twins(txn, (stored.content.digest for stored in self.new))
        objects.finish_uploads(txn, self.lease, (stored.id for stored in self.new))
        return [stored and twins.get(stored.content.digest, stored) for stored in self.stored]


class Uploader:
    def __init__(
        self,
        store: Store,
        read: _Reads,
        write: _Writes,
        lease: Callable[[], LeaseId],
        renew: Callable[[], None],
    ) -> None:
        self._store = store
        self._read, self._write = read, write
        self._lease, self._renew = lease, renew

    def store(self, paths: Sequence[Path], commit: Callable[[Uploads], T], pool: Executor | None = None) -> T:
        """Put the files that the store lacks, then `commit`, which adopts them in a transaction of its own.

        The files must not change meanwhile. `commit` is called again if a shared object was collected first.
        """
        inspections = _inspect_all(paths, pool)
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._attempt(paths, inspections, commit, pool)
            except (Collected, LeaseEnded):
                self._renew()
        return self._attempt(paths, inspections, commit, pool)

    def _attempt(
        self,
        paths: Sequence[Path],
        inspections: list[Inspection],
        commit: Callable[[Uploads], T],
        pool: Executor | None,
    ) -> T:
        lease = self._lease()
        contents = [inspection.content for inspection in inspections]
        distinct = {
            content.digest: (path, content)
            for path, content in zip(paths, contents, strict=True)
            if content.size
        }
        by_digest = self._read(lambda snap: objects.twins(snap, distinct)) if distinct else {}
        missing = [content for digest, (_, content) in distinct.items() if digest not in by_digest]
        new = self._write(lambda txn: objects.begin_uploads(txn, lease, missing)) if missing else []
        by_digest.update((stored.content.digest, stored) for stored in new)
        schemas = schemas_of(inspections)
        try:
            put = pool.map if pool else map
            list(put(lambda stored: self._store.put(stored.key, distinct[stored.content.digest][0]), new))
            return commit(
                Uploads(lease, [by_digest.get(content.digest) for content in contents], new, schemas)
            )
        except LeaseEnded:
            # The collector may already have deleted these keys, before we put them, and forgotten them.
            with suppress(ClonefsError):
                kept = self._read(lambda snap: objects.undoomed(snap, (stored.id for stored in new)))
                self._store.delete([stored.key for stored in new if stored.id not in kept])
            raise
        except Exception:
            self._give_up(new)
            raise

    def _give_up(self, new: Iterable[StoredObject]) -> None:
        if ids := [stored.id for stored in new]:
            with suppress(ClonefsError):
                self._write(lambda txn: objects.give_up_uploads(txn, ids))


def _inspect_all(paths: Sequence[Path], pool: Executor | None) -> list[Inspection]:
    # A small file is nearly all work for the interpreter, which threads would only fight over.
    large = {path: pool.submit(inspect_file, path) for path in paths if pool and _is_large(path)}
    return [large[path].result() if path in large else inspect_file(path) for path in paths]


def _is_large(path: Path) -> bool:
    return path.stat().st_size > SMALL_FILE
