"""After a salvage: what the journal has lost of an object is read again from the object itself."""

import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from clonefs.catalog import btree, objects
from clonefs.catalog.connection import batched
from clonefs.catalog.transaction import Transaction
from clonefs.errors import Damaged, KeyMissing
from clonefs.files.content import Inspection, inspect_file, inspect_remote, schemas_of
from clonefs.files.workspace import Workspace
from clonefs.store.locate import open_store
from clonefs.tables import history, namespace
from clonefs.tables.engine import Engine, Progress
from clonefs.tables.repair import salvage
from clonefs.tables.repair.salvage import Loss

_READS_AT_ONCE = 4
_FILES_PER_TRANSACTION = 256


def restore_schemas(engine: Engine) -> None:
    """A schema is journaled once, however many later tables have it."""
    for schema, having in engine.read(objects.without_schema).items():
        for stored in having:
            revision = stored.foreign.revision if stored.foreign else None
            read = partial(engine.store_of(stored).get, stored.key, revision=revision)
            with suppress(KeyMissing, Damaged):
                if body := inspect_remote(stored.content.size, read).schema:
                    engine.write(partial(objects.add_schemas, schemas={schema: body}))
                    break


def keep_strays(engine: Engine, strays: dict[str, int], database: str, progress: Progress) -> list[Loss]:
    """Put keys that have no row into a table, where no retention ends them."""
    if not strays:
        return []

    def inspect(scratch: Path, key: str) -> Inspection:
        open_store(str(scratch)).copy(engine.store, key, key, strays[key])
        found = inspect_file(scratch / key)
        (scratch / key).unlink()
        return found

    def name(found: dict[str, Inspection], txn: Transaction) -> None:
        file = replace(salvage.private_directory(txn), mode=stat.S_IFREG | 0o600)
        objects.add_schemas(txn, schemas_of(found.values()))
        added = objects.add_found(txn, {key: one.content for key, one in found.items()})
        entries = [objects.entry_for("".join(one.key.split("/")[1:]), file, one) for one in added]
        # A version each time: in a draft, an interruption would leave them to the collector.
        table = namespace.find(txn, parts)
        head = btree.apply(txn, table.head, {entry.name: entry for entry in entries})
        history.replace_head(txn, table, head, table.metadata, "salvage")

    parts = (database, salvage.UNNAMED, "files")
    table = engine.write(lambda txn: salvage.add_table(txn, parts, None))
    done, total = 0, sum(strays.values())
    with Workspace(engine.staging) as scratch, ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        for keys in batched(strays, _FILES_PER_TRANSACTION):
            found = dict(zip(keys, pool.map(partial(inspect, scratch), keys), strict=True))
            engine.write(partial(name, found))
            progress(done := done + sum(strays[key] for key in keys), total)
    return [Loss(table, f"these files ({len(strays):,}) are whole, but their names are lost.")]
