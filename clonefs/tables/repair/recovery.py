"""`recover`: a catalog rebuilt from the journal, or a copy of one made the live one."""

import os
import secrets
import tempfile
import time
from contextlib import closing, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import Struct, json
from msgspec.structs import replace

from clonefs.catalog import counts, items, leases, nodes, objects, records, versions
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.connection import Database
from clonefs.catalog.items import Item
from clonefs.catalog.records import Record
from clonefs.catalog.transaction import Clock, Snapshot, Transaction, VolumeRow
from clonefs.errors import (
    AlreadyExists,
    ClonefsError,
    Damaged,
    InvalidInput,
    KeyTaken,
    NotFound,
    Refused,
    Superseded,
)
from clonefs.files.workspace import Workspace
from clonefs.store.interface import Store
from clonefs.store.probe import require_conditional_writes
from clonefs.tables import config, creation, mounts, retention
from clonefs.tables.config import LOCAL_STORE, SQLITE_CATALOG, STAGING, Config
from clonefs.tables.engine import Engine, Progress
from clonefs.tables.journal import Journal, record_key
from clonefs.tables.repair import survey
from clonefs.tables.repair.playback import Playback
from clonefs.tables.repair.salvage import Loss, mend
from clonefs.tables.repair.survey import Orphan
from clonefs.tables.times import SECOND, format_instant, to_datetime

#: The other catalog may have handed out ids since its last record, but not this many.
ID_GAP = 1 << 40
#: A table that is being written gets a version, and so a record, twice as often.
_SILENCE_OF_THE_DEAD = 600 * SECOND


class Recovery(Struct, frozen=True):
    volume: str
    store: str
    catalog: str
    #: False if the catalog that was there proved up to date, and was kept with its heads.
    rebuilt: bool
    #: Where the catalog that was there has gone.
    set_aside: str | None
    #: The time of the journal's last record.
    as_of: datetime
    tables: int
    versions: int
    #: Objects that a version holds and the store lacks.
    objects_missing: int
    #: What no version holds: files closed since their table's last version, and uncollected garbage.
    orphans: list[Orphan]
    #: After a salvage: what could not be read of the journal, and what is known to follow from that.
    damage: list[str]
    losses: list[Loss]


def run(
    directory: Path,
    store_url: str | None,
    endpoint: str | None,
    catalog_url: str | None,
    *,
    take_over: bool,
    salvage: bool,
    progress: Progress,
) -> Recovery:
    """What is not given comes from the directory's own `clonefs.toml`."""
    made, store = _settings(directory, store_url, endpoint, catalog_url, salvage=salvage)
    database = config.database_at(directory, made.catalog)
    in_place = any((directory / name).exists() for name in (config.FILE_NAME, SQLITE_CATALOG))
    rebuilt, set_aside, losses = False, None, []
    with nullcontext() if in_place else creation.new_directory(directory, made.catalog):
        old = _catalog_in_the_way(database, made, take_over=take_over)
        require_conditional_writes(store)
        with Workspace(directory / STAGING) as scratch:
            playback = Playback(store, made.id, scratch, salvage=salvage)
            _read_journal(playback, progress)
            salvaged = f"salvaged_{playback.newest.number}"
            # A store that lacks records of this catalog is a replica that lags, and may lack data too.
            may_be_current = old is not None and old.stored_record <= playback.newest.number
            if not (may_be_current and _adopt(database, store, made, scratch)):
                if not take_over:
                    _require_abandoned(playback, store, database)
                fence = _stop_other_catalogs(playback, store, database, take_over=take_over)
                if old or not database.is_sound():
                    set_aside = database.set_aside(f"replaced-{datetime.now(UTC):%Y%m%dT%H%M%S%f}")
                database.create()
                keys = {one.key for one in store.list(objects.DATA_FOLDER)} if playback.damage else set()
                with closing(Catalog(database, Clock())) as catalog:
                    rebuild = partial(_rebuild, playback, fence, salvaged, keys)
                    rebuilt, losses = True, catalog.create(made.id, store.url, made.endpoint, rebuild)
        config.save(directory, made)
    with closing(Engine(directory)) as engine:
        engine.journal.flush()
        found = survey.take(engine.catalog, store)
        # Or a new file with the same bytes would share the missing object, and never be stored.
        engine.catalog.write(lambda txn: objects.mark_damaged(txn, found.amiss))
        if playback.damage:
            losses += _finish_salvage(engine, found.strays, salvaged, progress)
        else:
            engine.catalog.write(lambda txn: objects.add_orphans(txn, found.strays))
        tables, kept = engine.read(_holdings)
        return Recovery(
            volume=str(directory),
            store=store.url,
            catalog=database.location,
            rebuilt=rebuilt,
            set_aside=set_aside,
            as_of=to_datetime(playback.newest.time),
            tables=tables,
            versions=kept,
            objects_missing=len(found.amiss),
            orphans=engine.read(partial(survey.orphans, store)),
            damage=playback.damage,
            losses=losses,
        )


def _finish_salvage(engine: Engine, strays: dict[str, int], salvaged: str, progress: Progress) -> list[Loss]:
    from clonefs.tables.repair import rereading

    rereading.restore_schemas(engine)
    losses = rereading.keep_strays(engine, strays, salvaged, progress)
    # Last, so that a salvage that is interrupted still finds the damage when it is run again.
    engine.journal.checkpoint()
    return losses


def _settings(
    directory: Path, store_url: str | None, endpoint: str | None, catalog_url: str | None, *, salvage: bool
) -> tuple[Config, Store]:
    old = config.load(directory) if (directory / config.FILE_NAME).exists() else None
    where = creation.checked_store_url(store_url, endpoint) or (old and old.store)
    if not where:
        raise InvalidInput(f"there is no volume at {directory} to say where its store is. Add --store.")
    if where == str(directory / LOCAL_STORE):
        where = LOCAL_STORE
    if old and where == old.store:
        endpoint = endpoint or old.endpoint
    store = config.store_at(directory, where, endpoint)
    marked = _marked_volume(store)
    if not (volume := marked or (salvage and _volume_of_journal(store))):
        raise NotFound(
            f"{store.url} is no volume's store: it has no {config.MARKER} that can be read. Check --store and"
            f" --endpoint; by default a volume's store is the folder `{LOCAL_STORE}` in its directory."
            + ("" if salvage else " If only that key is lost, add --salvage.")
        )
    if old and old.id != volume:
        raise AlreadyExists(f"there is another volume at {directory}. Name a new directory with --volume.")
    if not marked:
        store.put(config.MARKER, json.encode(creation.Marker(volume)))
    if mounted := next((mount for mount in mounts.mounted() if mount.volume == directory), None):
        raise Refused(f"{directory} is mounted. Run `clonefs umount {mounted.point}` first.")
    setting = old.catalog if old and catalog_url is None else creation.catalog_setting(catalog_url)
    return Config(volume, where, setting, endpoint), store


def _marked_volume(store: Store) -> str | None:
    with suppress(Damaged):
        if marker := creation.read_marker(store):
            return marker.volume
    return None


def _volume_of_journal(store: Store) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        (playback := Playback(store, "", Path(scratch), salvage=True)).catch_up()
    return playback.newest.volume


def _catalog_in_the_way(database: Database, made: Config, *, take_over: bool) -> VolumeRow | None:
    """The row of the catalog that the destination already has, if that can be read."""
    if not database.is_sound():
        return None
    database.create()
    with closing(Catalog(database, Clock())) as catalog:
        if not catalog.exists():
            return None
        volume = catalog.read(lambda snap: snap.volume)
    if volume.id != made.id:
        raise AlreadyExists(f"{database.location} is the catalog of another volume. Use another place.")
    if not take_over and not volume.superseded:
        raise AlreadyExists(
            f"{database.location} already holds this volume's catalog. If it is a copy or a backup that is to"
            " be the only one from now on, add --take-over."
        )
    return volume


def _read_journal(playback: Playback, progress: Progress) -> None:
    try:
        playback.catch_up(progress)
    except Damaged as error:
        raise Damaged(
            f"{error} Nothing was changed. Put that key back from a replica or an earlier version of it, or"
            " run `clonefs fsck --repair` on a catalog that still works. Failing both, add --salvage to get"
            " back all the rest."
        ) from error


def _adopt(database: Database, store: Store, made: Config, scratch: Path) -> bool:
    """Make a copy the live catalog if it has missed no record: then nothing it refers to is deleted."""

    def claim(txn: Transaction) -> None:
        txn.volume.next_id += ID_GAP
        txn.claim_journal()

    def settle_in(txn: Transaction) -> None:
        if txn.volume.identity != catalog.identity:
            leases.end(txn, [lease.id for lease in leases.everyone(txn)])
        txn.volume.identity = catalog.identity
        txn.volume.store, txn.volume.endpoint = store.url, made.endpoint

    with closing(Catalog(database, Clock(), copyable=True)) as catalog, suppress(Superseded):
        catalog.upgrade()
        catalog.write(claim)
        Journal(catalog, store, scratch).flush()
        catalog.write(settle_in)
        return True
    return False


def _require_abandoned(playback: Playback, store: Store, database: Database) -> None:
    newest = playback.newest
    if newest.host == os.uname().nodename and not config.is_postgres(newest.catalog):
        in_use = _still_writes(Path(newest.catalog).parent, store)
    else:
        is_recent = time.time_ns() - playback.modified_ns < _SILENCE_OF_THE_DEAD
        in_use = is_recent and not (
            config.is_postgres(newest.catalog) and newest.catalog == database.location
        )
    if in_use:
        raise _still_written(newest, store)


def _still_writes(directory: Path, store: Store) -> bool:
    """Whether a volume on this host has this store, and a SQLite catalog that works."""
    with suppress(ClonefsError):
        theirs = config.load(directory)
        database = config.database_at(directory, SQLITE_CATALOG)
        same = config.store_at(directory, theirs.store, theirs.endpoint).url
        if os.path.realpath(same) == os.path.realpath(store.url) and database.is_sound():
            with closing(Catalog(database, Clock())) as catalog:
                return not catalog.read(lambda snap: snap.volume.superseded)
    return False


def _still_written(newest: Record, store: Store) -> Refused:
    return Refused(
        f"the journal in {store.url} is still being written: the catalog {newest.catalog} added to it from"
        f" {newest.host} at {format_instant(newest.time)}. Recovering makes that catalog read-only for good."
        " If you mean that, add --take-over."
    )


def _stop_other_catalogs(playback: Playback, store: Store, database: Database, *, take_over: bool) -> Record:
    """Append an empty record, which any other catalog meets before it can delete anything."""
    while True:
        last = playback.newest
        fence = replace(last, number=last.number + 1, next_id=last.next_id + ID_GAP, changed={}, rows={})
        fence = replace(
            fence, token=secrets.randbits(63), host=os.uname().nodename, catalog=database.location
        )
        key, body = record_key(fence.number), records.encode(fence)
        try:
            store.create(key, body)
        except KeyTaken:
            if store.get(key) != body:
                if not take_over:
                    raise _still_written(last, store) from None
                playback.catch_up()
                continue
        return fence


def _rebuild(
    playback: Playback, fence: Record, salvaged: str, keys: set[str], txn: Transaction
) -> list[Loss]:
    for record in playback:
        records.replay(txn.db, record)
    volume = txn.volume
    volume.seq, volume.time, volume.next_id = (
        fence.seq + 1,
        max(volume.time, fence.time + 1000),
        fence.next_id,
    )
    volume.queued_record = volume.stored_record = fence.number
    volume.checkpoint_record = fence.folded
    for item in items.everything(txn):
        # A replayed row has no head, whatever its body says.
        items.save(txn, bare := item.headless(), bare)
    losses = mend(txn, salvaged, keys) if playback.damage else []
    for item in items.everything(txn):
        _set_head(txn, item)
    for table in counts.TRUE_COUNT:
        counts.recount(txn, table)
    # Trees that were sealed for a reader or an import, and never became a version, may hold a last copy.
    while garbage := nodes.garbage(txn, txn.seq, 1000):
        nodes.free(txn, garbage)
    if playback.damage:
        objects.forget_unreferenced(txn)
    else:
        objects.orphan_unreferenced(txn)
    return losses


def _set_head(txn: Transaction, item: Item) -> None:
    """Fill in what the journal leaves out of an item and its versions."""
    if item.dropped is None and (newest := versions.get(txn, item.id, item.version)):
        items.update(txn, item, head=newest.root, totals=newest.totals)
    if item.is_table:
        versions.reschedule(txn, item.id, retention.of(txn, item), set(item.tags.values()))


def _holdings(snap: Snapshot) -> tuple[int, int]:
    tables = sum(item.is_table and item.dropped is None for item in items.everything(snap))
    [(kept,)] = snap.db.rows(
        "SELECT COUNT(*) FROM versions WHERE expires IS NULL OR expires > ?", (snap.now,)
    )
    return tables, kept
