"""`migrate`: freeze the catalog, copy it, point the volume at the copy. Running it again finishes it."""

from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from clonefs.catalog import leases, migrations, objects
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.connection import Database, insert
from clonefs.catalog.transaction import Snapshot, Transaction, VolumeRow
from clonefs.errors import AlreadyExists, ClonefsError, InvalidInput, Refused
from clonefs.tables import config, creation
from clonefs.tables.engine import Engine
from clonefs.tables.journal import Journal

#: Stands for a URL, to mean a SQLite file in the volume's directory.
SQLITE = "sqlite"
_PLACE = ("identity", "superseded", "store", "endpoint")


def run(engine: Engine, url: str) -> None:
    if url != SQLITE and not config.is_postgres(url):
        raise InvalidInput(f"a catalog is given as postgresql://user@host/database, or as `{SQLITE}`.")
    setting = creation.catalog_setting(None if url == SQLITE else url)
    database = config.database_at(engine.directory, setting)
    if database.location == engine.catalog.database.location:
        # All that an interrupted move can have left to do.
        engine.journal.require_current()
        return
    notice = (
        f"the catalog {engine.catalog.database.location} has moved to {database.location}, and only reads."
        f" Run `clonefs migrate --catalog {setting if config.is_postgres(setting) else SQLITE}` to follow it."
    )
    resuming = engine.read(lambda snap: snap.volume.superseded) == notice
    if not resuming:
        engine.journal.require_current()
        engine.settle()
        engine.read(_require_unmounted)
    database.create()
    if not _has_copy(engine, database, resuming=resuming):
        if not resuming:
            engine.write(partial(_freeze, notice))
        _copy_or_thaw(engine, database, thaw=not resuming)
    config.save(engine.directory, replace(engine.config, catalog=setting))
    with closing(Catalog(database, engine.catalog.clock)) as catalog:
        Journal(catalog, engine.store, engine.staging).flush()


def _require_unmounted(snap: Snapshot) -> None:
    for lease in leases.everyone(snap):
        if lease.holder.mount_point and lease.expires > snap.now:
            raise Refused(
                f"the volume is mounted at {lease.holder.mount_point} on {lease.holder.hostname}."
                " Unmount it everywhere, then migrate."
            )


def _volume_in(engine: Engine, database: Database) -> VolumeRow | None:
    with closing(Catalog(database, engine.catalog.clock)) as catalog:
        return catalog.read(lambda snap: snap.volume) if catalog.exists() else None


def _has_copy(engine: Engine, database: Database, *, resuming: bool) -> bool:
    """Whether this move has filled the destination. What an earlier move retired there is set aside."""
    if (there := _volume_in(engine, database)) is None:
        return False
    if there.id == engine.config.id and resuming and there.seq > engine.catalog.newest_seq():
        return True
    if there.id != engine.config.id or not there.superseded:
        raise AlreadyExists(f"{database.location} already holds a catalog. Use an empty database.")
    database.set_aside(f"retired-{datetime.now(UTC):%Y%m%dT%H%M%S%f}")
    database.create()
    return False


def _freeze(notice: str, txn: Transaction) -> None:
    _require_unmounted(txn)
    txn.volume.superseded = notice


def _copy_or_thaw(engine: Engine, database: Database, *, thaw: bool) -> None:
    def writable_again(txn: Transaction) -> None:
        txn.volume.superseded = None

    try:
        with closing(Catalog(database, engine.catalog.clock)) as catalog, engine.catalog.snapshot() as old:
            catalog.create(engine.config.id, engine.store.url, engine.config.endpoint, partial(_copy, old))
    except BaseException:
        # Only once it is certain that the copy was not committed: two catalogs must never both write.
        with suppress(ClonefsError), closing(Catalog(database, engine.catalog.clock)) as catalog:
            with catalog.exclusive() as db:
                copied = db.has_catalog()
            if thaw and not copied:
                engine.catalog.write(writable_again, bookkeeping=True)
        raise


def _copy(old: Snapshot, txn: Transaction) -> None:
    for table in migrations.TABLES:
        for rows in () if table in ("volume", "contents") else old.db.stream(f"SELECT * FROM {table}"):
            insert(txn.db, table, rows)
    for rows in objects.stream_contents(old):
        insert(txn.db, "contents", rows)
    for column in VolumeRow.__struct_fields__:
        if column not in _PLACE:
            setattr(txn.volume, column, getattr(old.volume, column))
    txn.volume.seq += 1
    leases.end(txn, [lease.id for lease in leases.everyone(txn)])
    # A backup of the old catalog does not know that it has been retired.
    txn.claim_journal()
