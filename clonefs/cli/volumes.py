"""`init`, `status` and `gc`."""

import click

import clonefs
from clonefs.cli.options import command, json_option, open_volume, volume_directory
from clonefs.cli.output import counted, moment, note, print_fields, print_json, progress_bar, size
from clonefs.errors import StoreError
from clonefs.tables.reports import MountReport
from clonefs.tables.times import SECOND, format_duration


@command("init", "--volume lake --store s3://acme-data/lake", "--volume lake --catalog postgresql://db/lake")
@click.option(
    "--store", metavar="DIR|s3://B/P", help="Where the data goes. Default: inside the volume's directory."
)
@click.option("--endpoint", metavar="URL", help="An S3 server other than Amazon's.")
@click.option("--catalog", metavar="URL", help="A PostgreSQL database, for several hosts. Default: SQLite.")
@click.option("--retention", metavar="DURATION", help="How far back tables can be read. Default: 7d.")
@json_option
def init(
    store: str | None, endpoint: str | None, catalog: str | None, retention: str | None, as_json: bool
) -> None:
    """Make a volume, or join one that the catalog already holds."""
    directory = volume_directory()
    with clonefs.init(
        directory, store=store, endpoint=endpoint, catalog=catalog, retention=retention
    ) as volume:
        report = volume.status()
    if as_json:
        print_json(report)
    else:
        click.echo(f"The volume {report.volume} is ready. Its data lives in {report.store}.")
    for warning in report.warnings:
        note(warning)


@command("status", "--json")
@click.argument("mount_point", required=False, type=click.Path(readable=False))
@json_option
def status(mount_point: str | None, as_json: bool) -> None:
    """Show where the data lives, who uses it, and what went wrong lately."""
    report = open_volume(mount_point and f"{mount_point}/").status()
    if as_json:
        print_json(report)
        return
    uploads = f"{counted(report.uploads, 'file')}, {size(report.upload_bytes)}" if report.uploads else "none"
    print_fields(
        [
            ("volume", report.volume),
            ("store", report.store),
            ("endpoint", report.endpoint),
            ("catalog", report.catalog),
            ("retention", format_duration(report.retention_seconds * SECOND)),
            *(("mount", _mount(mount)) for mount in report.mounts),
            *(("writing", path) for mount in report.mounts for path in mount.open_for_writing),
            ("uploads", uploads),
            ("orphaned", counted(report.orphaned_objects, "object") if report.orphaned_objects else None),
            (
                "journal",
                f"{counted(report.journal_backlog, 'record')} to store" if report.journal_backlog else None,
            ),
            ("cache", size(report.cache_bytes)),
            ("last gc", moment(report.last_gc) or "never"),
            *(("partial", f"{waiting.table}: {waiting.reason}") for waiting in report.waiting),
            *(("not stored", path) for path in report.kept_files),
            *(("error", error) for error in report.errors),
            *(("warning", warning) for warning in report.warnings),
        ]
    )


def _mount(mount: MountReport) -> str:
    kind = ", for a run" if mount.private else ", read-only" if mount.read_only else ""
    return f"{mount.path} on {mount.host} (pid {mount.pid}{kind})"


@command("gc", "--dry-run")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option(
    "--orphans", is_flag=True, help="Also delete unfinished uploads, which are otherwise kept for a while."
)
@json_option
def gc(dry_run: bool, orphans: bool, as_json: bool) -> None:
    """End what retention no longer holds, and delete what nothing refers to."""
    with progress_bar("deleting") as progress:
        report = open_volume().gc(dry_run=dry_run, orphans=orphans, progress=progress)
    if as_json:
        print_json(report)
    else:
        click.echo(
            f"{'Would end' if dry_run else 'Ended'} {counted(report.versions_expired, 'version')} and"
            f" {'delete' if dry_run else 'deleted'} {counted(report.objects_deleted, 'object')}"
            f" ({size(report.bytes_freed)})."
        )
    if report.objects_orphaned:
        note(
            f"{counted(report.objects_orphaned, 'unfinished upload')} will be kept for one retention period."
        )
    if report.objects_failed:
        raise StoreError(
            f"the store kept {counted(report.objects_failed, 'object')} ({report.errors[0]}). Run `clonefs"
            " gc` again."
        )
