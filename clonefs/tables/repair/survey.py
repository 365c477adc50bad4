"""The store's data keys beside the catalog's rows. Writers and collectors may be at work meanwhile."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import islice

from msgspec import Struct

from clonefs.catalog import objects
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.connection import batched, rows_for
from clonefs.catalog.items import ROOT
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import ObjectId
from clonefs.errors import KeyMissing, StoreError
from clonefs.store.interface import Store
from clonefs.tables import namespace, retention
from clonefs.tables.times import to_datetime

# Each round costs a scan of the objects, and holds its keys in memory.
_KEYS_PER_ROUND = 250_000
_AFTER_EVERY_KEY = "~"


class Survey(Struct):
    #: Objects of ours that something points at.
    referenced: int = 0
    #: Those of them whose key is not as recorded, with its size in the store if it is there.
    amiss: dict[ObjectId, int | None] = {}
    #: Keys of our own form that have no row, with their sizes.
    strays: dict[str, int] = {}


class Orphan(Struct, frozen=True, gc=False):
    """Bytes that no file has, and that may be someone's last copy."""

    url: str
    bytes: int
    kept_until: datetime


def orphans(store: Store, snap: Snapshot) -> list[Orphan]:
    """The soonest to go come first."""
    kept = retention.of(snap, namespace.by_id(snap, ROOT))
    return [
        Orphan(f"{store.url}/{key}", size, to_datetime(since + kept))
        for key, size, since in objects.orphans(snap)
    ]


def take(catalog: Catalog, store: Store) -> Survey:
    found = Survey()
    listing = (one for one in store.list(objects.DATA_FOLDER) if objects.OUR_KEY.fullmatch(one.key))
    after = ""
    while after != _AFTER_EVERY_KEY:
        listed = {one.key: one.size for one in islice(listing, _KEYS_PER_ROUND)}
        if listed and min(listed) <= after:
            # Its row belongs to an earlier round, so the key would pass for a stray and be collected.
            raise StoreError(f"{store.url} does not list its keys in order, as S3 does. Use another store.")
        last = max(listed) if len(listed) == _KEYS_PER_ROUND else _AFTER_EVERY_KEY
        suspects: list[tuple[ObjectId, str, int]] = []
        # After the listing: a row comes before its key, so a listed key with no row will never get one.
        with catalog.snapshot() as snap:
            for rows in snap.db.stream(
                "SELECT id, key, size, refs FROM objects WHERE source IS NULL AND key > ? AND key <= ?",
                (after, last),
            ):
                for stored, key, size, refs in rows:
                    found.referenced += refs > 0
                    if listed.pop(key, None) != size and refs > 0:
                        suspects.append((stored, key, size))
        # Each may only have been put, or collected, since its page was listed.
        sizes = _sizes(store, [key for _, key, _ in suspects])
        wrong = {stored: now for (stored, _, size), now in zip(suspects, sizes, strict=True) if now != size}
        found.amiss |= {stored: wrong[stored] for stored in still_live(catalog, wrong)}
        present = zip(listed, _sizes(store, list(listed)), strict=True)
        found.strays |= {key: size for key, size in present if size is not None}
        after = last
    return found


def still_live(catalog: Catalog, ids: Iterable[ObjectId]) -> list[ObjectId]:
    query, wanted = "SELECT id FROM objects WHERE state = 'live' AND id IN ({ids})", list(ids)
    return sorted(row[0] for row in catalog.read(lambda snap: rows_for(snap.db, query, wanted)))


def _sizes(store: Store, keys: Sequence[str]) -> Iterator[int | None]:
    def size(key: str) -> int | None:
        try:
            return store.stat(key).size
        except KeyMissing:
            return None

    if "://" not in store.url:
        yield from map(size, keys)
        return
    with ThreadPoolExecutor(16) as pool:
        for batch in batched(keys, 1000):
            yield from pool.map(size, batch)
