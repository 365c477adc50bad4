"""`fsck`, `recover` and `migrate`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

import clonefs
from clonefs.cli.options import command, json_option, open_volume, volume_directory
from clonefs.cli.output import counted, moment, note, print_json, printable, progress_bar, size
from clonefs.errors import Damaged

if TYPE_CHECKING:
    from clonefs.tables.repair.fsck import Problem
    from clonefs.tables.repair.holders import Holder
    from clonefs.tables.repair.recovery import Recovery

_SHOWN_ORPHANS = 20


@command("fsck", "", "--deep --repair")
@click.option("--deep", is_flag=True, help="Also read every byte, and the journal.")
@click.option("--repair", is_flag=True, help="Mend what can be mended. Deletes no data.")
@json_option
def fsck(deep: bool, repair: bool, as_json: bool) -> None:
    """Recount every reference, and check the store against the catalog."""
    with progress_bar("reading") as progress:
        report = open_volume().fsck(deep=deep, repair=repair, progress=progress)
    if as_json:
        print_json(report)
    else:
        _print_problems(report.repaired, "repaired: ")
        _print_problems(report.problems, "")
        if report.orphans:
            click.echo(f"{counted(len(report.orphans), 'orphan')} will be collected. --json lists them.")
        read = f" and read {size(report.bytes_read)}" if deep else ""
        left = f"{counted(len(report.problems), 'problem')}" if report.problems else "no problems"
        click.echo(f"Checked {counted(report.objects_checked, 'object')}{read}: {left}.")
    if report.problems:
        raise Damaged(f"found {counted(len(report.problems), 'problem')}. {_next_step(report.problems)}")


def _print_problems(problems: "Sequence[Problem]", prefix: str) -> None:
    for problem in problems:
        click.echo(printable(f"{prefix}{problem.kind}: {problem.message}"))
        for holder in problem.affects:
            click.echo(printable(f"  {holder.table} ({_states(holder)}): {holder.path}"))


def _states(holder: "Holder") -> str:
    versions = [f"v{number}" for number in holder.versions]
    return ", ".join(["dropped"] * holder.dropped + ["head"] * holder.head + versions)


def _next_step(problems: "Sequence[Problem]") -> str:
    if any(problem.kind == "catalog" for problem in problems):
        return "Rebuild the volume in a new directory, with `clonefs recover --take-over`."
    if any(problem.affects for problem in problems):
        return "If you have a copy of a file, import it into any table; then run `clonefs fsck --repair`."
    return "Run `clonefs fsck --repair`."


@command("recover", "--volume lake --store s3://acme-data/lake", "--volume restored-lake --take-over")
@click.option("--store", metavar="DIR|s3://B/P", help="Default: the one that the volume's directory names.")
@click.option("--endpoint", metavar="URL", help="An S3 server other than Amazon's.")
@click.option("--catalog", metavar="URL", help="A PostgreSQL database to rebuild into. Default: SQLite.")
@click.option("--take-over", is_flag=True, help="Go on though another catalog may be in use. It only reads.")
@click.option("--salvage", is_flag=True, help="Go on past damage to the journal, and list what it took.")
@json_option
def recover(
    store: str | None,
    endpoint: str | None,
    catalog: str | None,
    take_over: bool,
    salvage: bool,
    as_json: bool,
) -> None:
    """Rebuild a volume from its store alone, or make a copied volume the live one."""
    with progress_bar("reading the journal") as progress:
        report = clonefs.recover(
            volume_directory(),
            store=store,
            endpoint=endpoint,
            catalog=catalog,
            take_over=take_over,
            salvage=salvage,
            progress=progress,
        )
    if as_json:
        print_json(report)
    else:
        _print_recovery(report)
    if report.damage and report.rebuilt:
        note(
            "whatever else the damaged part changed is undone, such as a table's last version, a drop or a"
            " setting. Check recent changes and permissions before you rely on them."
        )
    if report.objects_missing:
        note(f"the store lacks {counted(report.objects_missing, 'object')}. `clonefs fsck` names the files.")


def _print_recovery(report: "Recovery") -> None:
    for damage in report.damage:
        click.echo(printable(f"Passed over: {damage}"))
    for loss in report.losses:
        click.echo(printable(f"{loss.name}: {loss.message}"))
        for path in loss.paths:
            click.echo(printable(f"  without {path}"))
    held = f"{counted(report.tables, 'table')} and {counted(report.versions, 'version')}"
    if report.rebuilt:
        click.echo(f"Recovered {held} into {report.volume}, as of {moment(report.as_of)}.")
    else:
        click.echo(f"The catalog {report.catalog} was up to date, and is now the live one, with {held}.")
    if report.set_aside:
        click.echo(f"The catalog that was there is kept as {report.set_aside}.")
    if report.orphans:
        click.echo(
            f"No version holds {counted(len(report.orphans), 'object')}"
            f" ({size(sum(orphan.bytes for orphan in report.orphans))}). Each is one file's bytes; copy"
            f" any that you need before {moment(report.orphans[0].kept_until)}:"
        )
    for orphan in report.orphans[:_SHOWN_ORPHANS]:
        click.echo(f"  {orphan.url} ({size(orphan.bytes)})")
    if len(report.orphans) > _SHOWN_ORPHANS:
        click.echo("  ... and others: `clonefs fsck --json` lists them all.")


@command("migrate", "--catalog postgresql://db.example.com/lake")
@click.option(
    "--catalog", metavar="URL", required=True, help="An empty PostgreSQL database, or `sqlite` to come back."
)
@json_option
def migrate(catalog: str, as_json: bool) -> None:
    """Move the catalog, and retire the old one."""
    old = open_volume()
    with old.migrate(catalog) as volume:
        report = volume.status()
    if as_json:
        print_json(report)
    elif report.catalog == old.engine.catalog.database.location:
        click.echo(f"The catalog is already {report.catalog}.")
    else:
        click.echo(f"The catalog is now {report.catalog}. The old one only reads, and may be deleted.")
