"""Large tables, made quickly, for measurements."""

import stat
from functools import partial
from pathlib import Path

from blake3 import blake3
from msgspec.structs import replace

from clonefs import Volume
from clonefs.catalog import btree, objects
from clonefs.catalog.connection import batched
from clonefs.catalog.transaction import SHARED, Transaction
from clonefs.catalog.values import Content, Format, ItemId, StoredObject
from clonefs.files.blocks import checksum_blocks
from clonefs.tables import history, namespace
from clonefs.tables.draft import Drafts

_FILES_PER_TRANSACTION = 5000


def bytes_of(table: str, number: int) -> bytes:
    return f"{table} {number}".encode()


def path_of(number: int, per_directory: int | None = None) -> tuple[str, ...]:
    name = f"part-{number:09}.parquet"
    return (f"bucket={number // per_directory:06}", name) if per_directory else (name,)


def fill(
    volume: Volume, table: str, files: int, *, per_directory: int | None = None, stored: bool = False
) -> None:
    """Make a table of distinct files, which the catalog takes for Parquet of one row each.

    Only with `stored`, on a directory store, do their bytes exist; otherwise `fsck` finds them missing.
    """
    engine, parts = volume.engine, tuple(table.split(".", 2))

    def add(draft: ItemId, numbers: list[int], txn: Transaction) -> list[StoredObject]:
        lease = engine.lease.current()
        new = objects.begin_uploads(txn, lease, [_content(bytes_of(table, number)) for number in numbers])
        objects.finish_uploads(txn, lease, (made.id for made in new))
        directory = namespace.new_directory(txn, namespace.find(txn.in_view(SHARED), ()).attributes)
        attributes = replace(directory, mode=stat.S_IFREG | 0o644)
        paths = [path_of(number, per_directory) for number in numbers]
        entries = {
            path: objects.entry_for(path[-1], attributes, made) for path, made in zip(paths, new, strict=True)
        }
        drafts.edit(txn, draft, entries, directory)
        return new

    def land(txn: Transaction) -> None:
        root = drafts.root(txn, draft)
        item = namespace.new_item(txn, namespace.make_parents(txn, parts), parts[-1])
        history.begin(txn, replace(item, head=root, totals=btree.totals(txn, root)), "import")

    with Drafts(engine) as drafts:
        [draft] = drafts.start(None)
        for numbers in batched(range(files), _FILES_PER_TRANSACTION):
            new = drafts.write(partial(add, draft, numbers))
            for number, made in zip(numbers, new, strict=True) if stored else ():
                # Not through the store, which would sync each one.
                path = Path(engine.store.url, made.key)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(bytes_of(table, number))
        engine.command(land)


def _content(data: bytes) -> Content:
    return Content(len(data), blake3(data).digest(), checksum_blocks(data), Format.PARQUET, 1)
