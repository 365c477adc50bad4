"""`status`: where the data lives, who uses it, and what has gone wrong lately."""

from collections import deque
from contextlib import suppress

from clonefs.catalog import items, leases, objects
from clonefs.catalog.items import ROOT
from clonefs.catalog.leases import LeaseRow
from clonefs.catalog.transaction import Snapshot
from clonefs.errors import ClonefsError, StoreError, Superseded
from clonefs.files import workspace
from clonefs.files.cache import cache_usage
from clonefs.tables import history, mounts, namespace, retention
from clonefs.tables.engine import Engine
from clonefs.tables.reports import MountReport, Status, Waiting
from clonefs.tables.times import SECOND, to_datetime

LOG_FILE = "mount.log"
_RECENT_ERRORS = 5


def report(engine: Engine) -> Status:
    engine.settle()
    mounted = [lease for lease in engine.read(leases.everyone) if lease.holder.mount_point]
    mount_reports = [_mount_report(engine, lease) for lease in mounted]
    warnings = store_warnings(engine)
    with engine.catalog.snapshot() as snap:
        volume = snap.volume
        try:
            engine.catalog.require_writable(volume)
        except Superseded as error:
            warnings.append(str(error))
        uploads, upload_bytes = objects.count_and_bytes(snap, "uploading")
        return Status(
            volume=str(engine.directory),
            store=engine.store.url,
            endpoint=engine.config.endpoint,
            catalog=engine.catalog.database.location,
            retention_seconds=retention.of(snap, namespace.by_id(snap, ROOT)) // SECOND,
            mounts=mount_reports,
            uploads=uploads,
            upload_bytes=upload_bytes,
            orphaned_objects=objects.count_and_bytes(snap, "orphaned")[0],
            journal_backlog=volume.queued_record - volume.stored_record,
            cache_bytes=sum(map(cache_usage, engine.cache_directories())),
            last_gc=None if volume.last_gc is None else to_datetime(volume.last_gc),
            waiting=[
                Waiting(namespace.full_name(snap, table), history.WHY_UNFINISHED[table.unfinished])
                for table in items.unsettled(snap)
                if table.unfinished
            ],
            kept_files=[str(path) for path in workspace.kept_files(engine.staging)],
            errors=_recent_errors(engine),
            warnings=warnings,
        )


def store_warnings(engine: Engine) -> list[str]:
    try:
        versioned = engine.store.keeps_deleted()
    except StoreError as error:
        return [str(error)]
    if not versioned:
        return []
    return [
        f"{engine.store.url} has bucket versioning, which keeps (and bills) what `gc` and `purge` delete."
        " Add a lifecycle rule that expires noncurrent versions."
    ]


def open_paths(snap: Snapshot, reply: mounts.Reply) -> list[str]:
    paths = []
    for table, path in reply.writing:
        with suppress(ClonefsError):
            paths.append("/".join((*namespace.parts_of(snap, namespace.by_id(snap, table)), *path)))
    return paths


def _mount_report(engine: Engine, lease: LeaseRow) -> MountReport:
    holder = lease.holder
    reply = mounts.ask(holder.control, "status") if holder.control and mounts.is_local(lease) else None
    writing = engine.read(lambda snap: open_paths(snap, reply)) if reply else []
    return MountReport(
        holder.mount_point or "", holder.hostname, holder.pid, holder.read_only, holder.private, writing
    )


def _recent_errors(engine: Engine) -> list[str]:
    with suppress(FileNotFoundError), (engine.directory / LOG_FILE).open(errors="replace") as log:
        return list(deque((line.rstrip() for line in log if " ERROR " in line[:40]), _RECENT_ERRORS))
    return []
