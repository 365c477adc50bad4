"""The public API. Each method is one command; the rules live in `clonefs.tables`."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from msgspec import Struct

from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Clock, Snapshot, Transaction
from clonefs.errors import InvalidInput
from clonefs.store.interface import Store
from clonefs.tables import (
    addressing,
    clone,
    config,
    history,
    inspection,
    lifecycle,
    namespace,
    permissions,
    reading,
    reports,
    restore,
    settings,
    times,
)
from clonefs.tables.addressing import AsOf, Named
from clonefs.tables.engine import Engine, Progress, no_progress
from clonefs.tables.names import Name

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.dataset as ds

    from clonefs.tables.cost import Usage
    from clonefs.tables.purging.purge import Purge
    from clonefs.tables.repair.fsck import Checkup
    from clonefs.tables.repair.recovery import Recovery
    from clonefs.tables.rows.constraints import Verdict

T = TypeVar("T")
StrPath = str | os.PathLike[str]


def _directory(directory: StrPath | None) -> Path:
    return (config.default_directory() if directory is None else Path(directory).expanduser()).resolve()


def open(directory: StrPath | None = None) -> "Volume":
    """The volume in `directory`, else in `$CLONEFS_VOLUME`, else the user's default one."""
    return Volume(_directory(directory))


def init(
    directory: StrPath | None = None,
    *,
    store: StrPath | None = None,
    endpoint: str | None = None,
    catalog: str | None = None,
    retention: str | timedelta | None = None,
) -> "Volume":
    """Make a volume, or join the one that a PostgreSQL catalog already holds."""
    from clonefs.tables import creation

    kept = None if retention is None else times.parse_duration(retention)
    creation.init(_directory(directory), None if store is None else os.fspath(store), endpoint, catalog, kept)
    volume = open(directory)
    volume.engine.journal.flush()
    return volume


def recover(
    directory: StrPath | None = None,
    *,
    store: StrPath | None = None,
    endpoint: str | None = None,
    catalog: str | None = None,
    take_over: bool = False,
    salvage: bool = False,
    progress: Progress = no_progress,
) -> "Recovery":
    """Rebuild a volume from its store alone: `store`, or else the one that `directory` already names.

    With `salvage`, go on past damage to the journal, and report what it took.
    """
    from clonefs.tables.repair import recovery

    url = None if store is None else os.fspath(store)
    return recovery.run(
        _directory(directory), url, endpoint, catalog, take_over=take_over, salvage=salvage, progress=progress
    )


class Volume:
    """An open volume. Thread-safe. A name is `db.schema.table`, a prefix of it, or a path in a mount."""

    def __init__(self, directory: Path, *, clock: Clock | None = None, store: Store | None = None) -> None:
        self.engine = Engine(directory, clock, store)
        self._close = weakref.finalize(self, self.engine.close)

    def __repr__(self) -> str:
        return f"<clonefs volume {self.directory}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End this handle's lease, and with it every dataset that it gave out."""
        self._close()

    @property
    def directory(self) -> Path:
        return self.engine.directory

    @property
    def clock(self) -> Clock:
        """This handle's clock, which a test can move on."""
        return self.engine.catalog.clock

    def resolve(self, name: Named | None, as_of: AsOf = None) -> Name:
        """A name with its `@…` or `as_of` fixed, so that `2h ago` means one instant from here on."""
        return addressing.resolve(self.engine, name, as_of)

    def _parts(self, name: Named | None) -> Parts:
        return addressing.present(self.resolve(name))

    def _readable(self, name: Named | None, as_of: AsOf = None) -> Name:
        resolved = self.resolve(name, as_of)
        self.engine.catch_up()
        reading.prepare(self.engine, resolved)
        return resolved

    def _read(self, work: Callable[[Snapshot, Name], T], name: Named | None, as_of: AsOf = None) -> T:
        resolved = self._readable(name, as_of)
        return self.engine.read(lambda snap: work(snap, resolved))

    # Looking

    def table(self, name: Named, as_of: AsOf = None) -> "Table":
        return Table(self, str(self._read(reading.state_of, name, as_of).name))

    def ls(
        self, name: Named | None = None, as_of: AsOf = None, *, dropped: bool = False
    ) -> list[reports.Listing]:
        return self._read(partial(inspection.list_tables, dropped=dropped), name, as_of)

    def describe(self, name: Named | None, as_of: AsOf = None) -> reports.Description:
        return self._read(inspection.describe, name, as_of)

    def files(self, table: Named, as_of: AsOf = None) -> list[reports.FileReport]:
        return self._read(partial(inspection.files, self.engine), table, as_of)

    def log(
        self, name: Named | None = None, as_of: AsOf = None, *, limit: int | None = None
    ) -> list[reports.VersionReport]:
        return self._read(partial(inspection.log, limit=limit), name, as_of)

    def diff(self, first: Named, second: Named) -> reports.Diff:
        other = self._readable(second)
        return self._read(lambda snap, name: inspection.diff(snap, name, other), first)

    def diff_rows(self, first: Named, second: Named) -> "pa.RecordBatchReader":
        """The rows that only one side has, with `-` or `+` in the first column."""
        from clonefs.tables.rows import row_diff

        return row_diff.run(self.engine, self._readable(first), self._readable(second))

    def check(self, table: Named, as_of: AsOf = None) -> "Verdict":
        """Verify every constraint of a table, keys included, against its rows."""
        from clonefs.tables.rows import constraints

        return constraints.check(self.engine, self._readable(table, as_of))

    def du(self, name: Named | None = None, *, price_per_gb: float | None = None) -> "Usage":
        from clonefs.tables import cost

        self.engine.catch_up()
        return cost.report(self.engine, self._parts(name), price_per_gb)

    def status(self) -> reports.Status:
        from clonefs.tables import status

        return status.report(self.engine)

    # Bringing in and taking out

    def import_(
        self,
        source: StrPath,
        name: Named,
        *,
        in_place: bool = False,
        replace: bool = False,
        endpoint: str | None = None,
        progress: Progress = no_progress,
    ) -> reports.Transfer:
        """`endpoint` is that of an `s3://` source, by default the volume's own."""
        from clonefs.tables.transfer import importing, sources

        url, parts = sources.normal_url(source), self._parts(name)
        endpoint = endpoint or self.engine.config.endpoint
        self.engine.catch_up()
        return importing.run(
            self.engine,
            url,
            parts,
            endpoint=endpoint,
            in_place=in_place,
            replacing=replace,
            progress=progress,
        )

    def export(
        self,
        table: Named,
        destination: StrPath,
        as_of: AsOf = None,
        *,
        endpoint: str | None = None,
        progress: Progress = no_progress,
    ) -> reports.Transfer:
        from clonefs.tables.transfer import exporting, sources

        url, endpoint = sources.normal_url(destination), endpoint or self.engine.config.endpoint
        return exporting.run(
            self.engine, self._readable(table, as_of), url, endpoint=endpoint, progress=progress
        )

    # Cloning

    def clone(
        self,
        source: Named,
        destination: Named,
        as_of: AsOf = None,
        *,
        replace: bool = False,
        read_only: bool = False,
        expires: str | datetime | timedelta | None = None,
        owner: str | int | None = None,
        deep: bool = False,
        to_volume: "Volume | StrPath | None" = None,
        progress: Progress = no_progress,
    ) -> "Table":
        """Clone a table, schema or database. See `Table.notes` for what the clone does not hold."""
        from clonefs.tables import clone_commands

        target = (
            self if to_volume is None else to_volume if isinstance(to_volume, Volume) else open(to_volume)
        )
        name, parts = self.resolve(source, as_of), target._parts(destination)
        options = clone.Options(
            replace, read_only, expires, None if owner is None else permissions.user_id(owner)
        )
        deep = deep or to_volume is not None
        notes = clone_commands.run_clone(
            self.engine, target.engine, name, parts, options, deep=deep, progress=progress
        )
        return Table(target, ".".join(parts), tuple(notes))

    def cp(
        self,
        sources: StrPath | Sequence[StrPath],
        destination: StrPath,
        *,
        recursive: bool = False,
        archive: bool = False,
        no_target_directory: bool = False,
    ) -> list[str]:
        """Copy `clonefs://` paths or those in a mount, sharing their data. Returns a clone's notes."""
        from clonefs.tables import clone_commands

        return clone_commands.run_cp(
            self.engine,
            [sources] if isinstance(sources, str | os.PathLike) else sources,
            destination,
            recursive=recursive,
            archive=archive,
            into=not no_target_directory,
        )

    def publish(self, name: Named, *, merge: bool = False, message: str = "") -> reports.Landed:
        from clonefs.tables import publish

        return publish.run(
            self.engine, self._parts(name), merging=merge, message=settings.check_text(message, "message")
        )

    # History

    def commit(self, table: Named, message: str = "") -> reports.VersionReport:
        """Make the head a whole version now."""
        parts, message = self._parts(table), settings.check_text(message, "message")

        def work(txn: Transaction) -> reports.VersionReport:
            item = history.commit(txn, namespace.find_table(txn, parts), "commit", message)
            return inspection.version_report(".".join(parts), item, history.resolve(txn, item, "latest"))

        return self.engine.command(work)

    def restore(
        self, *names: Named, as_of: AsOf = None, before: int | None = None, dry_run: bool = False
    ) -> reports.Restoration:
        """Give tables new versions equal to old ones, at once. `before` undoes one transaction."""
        if before is None and not names:
            raise InvalidInput("name the tables to restore, or a transaction with --before.")
        if before is not None and not 0 < before < 1 << 63:
            raise InvalidInput(f"{before} is not the number of a transaction. See `clonefs log`.")
        wanted = [self.resolve(name, as_of) for name in names]
        if before is not None and (as_of is not None or any(name.when for name in wanted)):
            raise InvalidInput("--before already says which versions are meant. Leave out @… and --as-of.")

        def work(txn: Transaction) -> reports.Restoration:
            if before is None:
                restored = restore.to_versions(txn, wanted)
            else:
                restored = restore.undo(txn, before, [name.parts for name in wanted])
            return reports.Restoration(None if dry_run else txn.seq, restored)

        return self.engine.rehearse(work) if dry_run else self.engine.command(work)

    def tag(self, name: Named, tag: str, as_of: AsOf = None, *, delete: bool = False) -> int:
        """Says how many tables gained or lost the tag."""
        if delete:
            parts = addressing.present(self.resolve(name, as_of))
            return self.engine.command(lambda txn: settings.delete_tag(txn, namespace.find(txn, parts), tag))
        tagged = self.resolve(name, as_of)
        return self.engine.command(
            lambda txn: settings.add_tag(txn, namespace.find(txn, tagged.parts), tagged.when, tag)
        )

    # Names and settings

    def _transaction_of(self, work: Callable[[Transaction], object]) -> int:
        return self.engine.command(lambda txn: (work(txn), txn.seq)[1])

    def rename(self, name: Named, new_name: Named) -> int:
        """Returns the transaction, which `restore(before=…)` undoes. So do `swap` and `drop`."""
        old, new = self._parts(name), self._parts(new_name)
        return self._transaction_of(lambda txn: lifecycle.rename(txn, old, new))

    def swap(self, first: Named, second: Named) -> int:
        one, other = self._parts(first), self._parts(second)
        return self._transaction_of(
            lambda txn: lifecycle.swap(txn, namespace.find(txn, one), namespace.find(txn, other))
        )

    def drop(self, name: Named, *, recursive: bool = False) -> int:
        parts = self._parts(name)
        return self._transaction_of(
            lambda txn: lifecycle.drop(txn, namespace.find(txn, parts), recursive=recursive)
        )

    def undrop(self, name: Named, new_name: Named | None = None) -> "Table":
        old, new = self._parts(name), None if new_name is None else self._parts(new_name)
        self.engine.command(lambda txn: lifecycle.undrop(txn, old, new))
        return Table(self, ".".join(new or old))

    def set(
        self,
        name: Named | None,
        values: Mapping[str, settings.Value] | None = None,
        /,
        **more: settings.Value,
    ) -> None:
        """Change settings and properties, all or none. The name `None` is the volume itself."""
        parts, changes = self._parts(name), {**(values or {}), **more}
        self.engine.command(lambda txn: settings.apply(txn, namespace.find(txn, parts), changes))

    # Upkeep

    def gc(
        self, *, dry_run: bool = False, orphans: bool = False, progress: Progress = no_progress
    ) -> reports.Collection:
        """With `orphans`, unfinished uploads go at once, and not after one retention period."""
        from clonefs.tables import collector

        self.engine.settle()
        if dry_run:
            return collector.predict(self.engine, orphans=orphans)
        return collector.collect(self.engine, progress, orphans=orphans)

    def purge(
        self,
        name: Named,
        *,
        history: bool = False,
        where: str | None = None,
        dry_run: bool = False,
        confirm: "Callable[[Purge], bool] | None" = None,
    ) -> "Purge":
        """End old versions, or the rows that match `where`, for good. `confirm` sees the plan first."""
        from clonefs.tables.purging import purge

        self.engine.catch_up()
        return purge.run(
            self.engine, self._parts(name), history=history, where=where, dry_run=dry_run, confirm=confirm
        )

    def fsck(
        self, *, deep: bool = False, repair: bool = False, progress: Progress = no_progress
    ) -> "Checkup":
        from clonefs.tables.repair import fsck

        return fsck.run(self.engine, deep=deep, repair=repair, progress=progress)

    def migrate(self, catalog: str) -> "Volume":
        """Move the catalog, and return the volume opened on the new one. This handle is closed."""
        from clonefs.tables.repair import migration

        migration.run(self.engine, catalog)
        self.close()
        return open(self.directory)

    def sql(self, statements: str, *, database: str | None = None) -> "pa.Table":
        """Run statements in order, each atomically, and return the rows of the last."""
        from clonefs.sql.session import Session

        return Session(self, database).run(statements)


class Table(Struct, frozen=True):
    """A name in a volume: a table's head or one of its versions, or a cloned schema or database."""

    volume: Volume
    name: str
    #: What a clone that was just made may lack: files still open for writing, a job half done.
    notes: tuple[str, ...] = ()

    def describe(self) -> reports.Description:
        return self.volume.describe(self.name)

    def files(self) -> list[reports.FileReport]:
        return self.volume.files(self.name)

    def log(self) -> list[reports.VersionReport]:
        return self.volume.log(self.name)

    def to_pyarrow_dataset(self) -> "ds.Dataset":
        """The table as it is now, read lazily. It keeps these files for as long as it lives."""
        from clonefs.tables.rows import dataset

        opened = reading.open_table(self.volume.engine, self.volume._readable(self.name))
        return dataset.of_table(opened, keep_alive=self.volume)
