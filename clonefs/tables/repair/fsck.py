"""`fsck`: recount every reference, and check the journal and the store against the catalog."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Literal

from blake3 import blake3
from msgspec import Struct

from clonefs.catalog import counts, objects
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ObjectId, StoredObject
from clonefs.errors import Damaged, NotFound, StoreError, Superseded
from clonefs.files.workspace import Workspace
from clonefs.tables import config, creation
from clonefs.tables.engine import Engine, Progress
from clonefs.tables.journal import CHECKPOINTS, RECORDS, numbered, record_key
from clonefs.tables.repair import invariants, survey
from clonefs.tables.repair.holders import Holder, Holders
from clonefs.tables.repair.playback import Playback

Kind = Literal["catalog", "count", "journal", "missing", "damaged", "unreadable", "stray"]
_READS_AT_ONCE = 16
_OBJECTS_PER_BATCH = 256


class Problem(Struct, frozen=True):
    kind: Kind
    message: str
    #: The key in question.
    url: str | None = None
    #: Every file that cannot be read because of it.
    affects: list[Holder] = []


class Checkup(Struct, frozen=True):
    #: What is still wrong.
    problems: list[Problem] = []
    repaired: list[Problem] = []
    objects_checked: int = 0
    bytes_read: int = 0
    orphans: list[survey.Orphan] = []


class _Fault(Struct, frozen=True):
    kind: Kind
    cause: str


def run(engine: Engine, *, deep: bool, repair: bool, progress: Progress) -> Checkup:
    repaired: list[Problem] = []
    problems: list[Problem] = []
    (repaired if repair else problems).extend(_check_marker(engine, repair=repair))
    if repair:
        engine.journal.require_current()
    broken = engine.read(invariants.violations)
    if deep and not engine.catalog.database.is_sound():
        broken.append(f"the file {engine.catalog.database.location} is corrupt")
    problems += [
        Problem("catalog", f"{what}. Rebuild the catalog with `clonefs recover`.") for what in broken
    ]
    # A key that a broken catalog has no row for may be in use, and its checkpoint would ruin the journal.
    repair = repair and not broken
    mendable = _check_counts(engine, repair=repair) + _check_journal(engine, deep=deep, repair=repair)
    found = survey.take(engine.catalog, engine.store)
    mendable += _strays(engine, found.strays, repair=repair)
    faults = {stored: _size_fault(size) for stored, size in found.amiss.items()}
    read, bytes_read = (0, 0) if broken else _read_objects(engine, faults, deep=deep, progress=progress)
    mended = _mend(engine, faults) if repair else set()
    if lasting := {stored for stored, fault in faults.items() if fault.kind != "unreadable"} - mended:
        with suppress(Superseded):
            engine.catalog.write(lambda txn: objects.mark_damaged(txn, lasting))
    for stored, problem in engine.read(partial(_object_problems, engine, faults)).items():
        (repaired if stored in mended else problems).append(problem)
    (repaired if repair else problems).extend(mendable)
    if repair:
        engine.announce()
    orphans = engine.read(partial(survey.orphans, engine.store))
    return Checkup(problems, repaired, max(read, found.referenced), bytes_read, orphans)


def _check_marker(engine: Engine, *, repair: bool) -> list[Problem]:
    """Refuses a store that is not this volume's, in which every object would seem to be missing."""
    store, marker = engine.store, creation.read_marker(engine.store)
    if marker and marker.volume == engine.config.id:
        return []
    if marker or not next(store.list(RECORDS), None):
        raise NotFound(
            f"{store.url} is not this volume's store. Check that its disk is mounted, and what"
            f" {engine.directory / config.FILE_NAME} says."
        )
    if repair:
        creation.write_marker(store, engine.config.id)
    return [Problem("journal", f"{store.url}/{config.MARKER} is missing. `recover` would fail.")]


def _check_counts(engine: Engine, *, repair: bool) -> list[Problem]:
    def recount(txn: Transaction) -> None:
        for table in counts.TRUE_COUNT:
            counts.recount(txn, table, [row.row for row in wrong if row.table == table])

    if (wrong := engine.read(invariants.miscounts)) and repair:
        engine.write(recount)
    return [
        Problem("count", f"{row.table[:-1]} {row.row} counts {row.recorded} references, and has {row.found}.")
        for row in wrong
    ]


def _check_journal(engine: Engine, *, deep: bool, repair: bool) -> list[Problem]:
    volume = engine.read(lambda snap: snap.volume)
    if volume.superseded:
        return [Problem("journal", volume.superseded)]
    # In this order, since a checkpoint is stored before the records behind it are emptied.
    listed = numbered(engine.store, RECORDS, volume.checkpoint_record)
    folded = max(numbered(engine.store, CHECKPOINTS), default=0)
    if max([folded, *listed]) > engine.read(lambda snap: snap.volume.queued_record):
        cause = f"another catalog has written the journal in {engine.store.url}, so this one is out of date."
        return [Problem("journal", cause)]
    try:
        for number in range(folded + 1, volume.stored_record + 1):
            if number not in listed or not listed[number].size:
                raise Damaged(f"{engine.store.url}/{record_key(number)} is lost, and no checkpoint holds it.")
        if deep:
            with Workspace(engine.staging) as scratch:
                Playback(engine.store, engine.config.id, scratch).catch_up()
    except Damaged as error:
        if repair:
            engine.write(Transaction.claim_journal)
            engine.journal.checkpoint()
        return [Problem("journal", f"{error} `recover` would fail.")]
    return []


def _strays(engine: Engine, strays: dict[str, int], *, repair: bool) -> list[Problem]:
    if strays and repair:
        engine.write(lambda txn: objects.add_orphans(txn, strays))
    fate = " It is kept for one retention period, then collected." if repair else ""
    urls = {f"{engine.store.url}/{key}": size for key, size in strays.items()}
    return [
        Problem("stray", f"{url} ({size:,} bytes) is not in the catalog.{fate}", url)
        for url, size in urls.items()
    ]


def _size_fault(size: int | None) -> _Fault:
    return _Fault("missing", "is missing") if size is None else _Fault("damaged", "has the wrong size")


def _read_objects(
    engine: Engine, faults: dict[ObjectId, _Fault], *, deep: bool, progress: Progress
) -> tuple[int, int]:
    """Add to `faults` what reading shows: of every object, or of those that a read has complained of."""
    which = "state = 'live' AND refs > 0" + ("" if deep else " AND damaged = 1 AND source IS NULL")
    [(total,)] = engine.read(lambda snap: snap.db.rows(f"SELECT SUM(size) FROM objects WHERE {which}"))
    count = done = 0
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        for batch in _batches(engine, which) if total else ():
            batch = [stored for stored in batch if stored.id not in faults]
            found = {}
            for stored, fault in zip(batch, pool.map(partial(_verify, engine), batch), strict=True):
                if fault:
                    found[stored.id] = fault
                count, done = count + 1, done + stored.content.size
                progress(done, max(done, int(total)))
            # The others were collected while we read them.
            faults |= {stored: found[stored] for stored in survey.still_live(engine.catalog, found)}
    return count, done


def _batches(engine: Engine, which: str) -> Iterator[list[StoredObject]]:
    def following(after: int, snap: Snapshot) -> list[StoredObject]:
        query = f"SELECT id FROM objects WHERE {which} AND id > ? ORDER BY id LIMIT {_OBJECTS_PER_BATCH}"
        return list(objects.load(snap, [row[0] for row in snap.db.rows(query, (after,))]).values())

    after = 0
    while batch := engine.read(partial(following, after)):
        yield batch
        after = max(stored.id for stored in batch)


def _verify(engine: Engine, stored: StoredObject) -> _Fault | None:
    digest = blake3()
    try:
        for piece in engine.reader.stream(stored):
            digest.update(piece)
    except Damaged:
        changed = "was imported in place, and has since been changed or deleted"
        return _Fault("damaged", changed if stored.foreign else "fails its checksums")
    except StoreError as error:
        if stored.foreign is None:
            raise
        return _Fault("unreadable", f"cannot be read: {str(error).rstrip('.')}")
    if stored.content.digest not in (b"", digest.digest()):
        return _Fault("damaged", "does not have its hash")
    return None


def _mend(engine: Engine, faults: dict[ObjectId, _Fault]) -> set[ObjectId]:
    """Put back the bytes of each object that has a healthy twin, and clear marks that no longer hold."""
    mended = set()
    for wanted in faults:
        with engine.lease.looking():
            stored, twins = engine.read(partial(_with_twins, wanted))
            twin = next((twin for twin in twins if twin.id not in faults and not _verify(engine, twin)), None)
            if stored and twin:
                engine.store.copy(engine.store, twin.key, stored.key, stored.content.size)
                if not _verify(engine, stored):
                    mended.add(wanted)
    marked = "SELECT id FROM objects WHERE damaged = 1 AND source IS NULL AND refs > 0"
    healthy = {row[0] for row in engine.read(lambda snap: snap.db.rows(marked))} - (faults.keys() - mended)
    engine.write(lambda txn: objects.mark_damaged(txn, healthy, damaged=False))
    return mended


def _with_twins(wanted: ObjectId, snap: Snapshot) -> tuple[StoredObject | None, list[StoredObject]]:
    rows = snap.db.rows(
        "SELECT twin.id FROM objects AS one JOIN objects AS twin ON twin.digest = one.digest"
        " WHERE one.id = ? AND one.state = 'live' AND one.refs > 0 AND twin.state = 'live'",
        (wanted,),
    )
    equal = objects.load(snap, [row[0] for row in rows])
    return equal.pop(wanted, None), list(equal.values())


def _object_problems(
    engine: Engine, faults: dict[ObjectId, _Fault], snap: Snapshot
) -> dict[ObjectId, Problem]:
    """Damage to an object that only waits for the collector is nobody's problem."""
    if not faults:
        return {}
    holders, problems = Holders(snap), {}
    for stored, url in objects.urls(snap, engine.store.url, faults).items():
        if affects := holders.of(stored):
            problems[stored] = Problem(faults[stored].kind, f"{url} {faults[stored].cause}.", url, affects)
    return problems
