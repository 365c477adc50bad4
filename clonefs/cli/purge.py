"""`purge`."""

from itertools import groupby

import click

from clonefs.cli.options import command, json_option, open_volume
from clonefs.cli.output import counted, note, number, print_json, printable, size
from clonefs.errors import Refused
from clonefs.tables.purging.plan import Purge


@command(
    "purge",
    'prod.silver.orders --where "customer_id = 42" --dry-run',
    "prod.silver --history --yes",
)
@click.argument("name")
@click.option(
    "--history", is_flag=True, help="End NAME's old versions, tagged or not, and its dropped tables."
)
@click.option(
    "--where",
    metavar="PREDICATE",
    help="End the matching rows, in NAME and every related table, with every version that holds one.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@json_option
def purge(name: str, history: bool, where: str | None, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Erase history or rows for good, whatever the retention.

    It exits 1, with a list, if a copy survives or may.
    """
    if history == (where is not None):
        raise click.UsageError("give either --history or --where.")

    def confirm(plan: Purge) -> bool:
        _show(plan, to_stderr=as_json)
        if yes or not plan.tables:
            return True
        _show_survivors(plan, "would survive")
        try:
            return click.confirm("This cannot be undone. Purge?", err=True)
        except click.Abort:
            click.echo(err=True)
            return False

    report = open_volume(name).purge(name, history=history, where=where, dry_run=dry_run, confirm=confirm)
    if as_json:
        print_json(report)
    elif dry_run:
        _show(report, to_stderr=False)
    elif report.done:
        click.echo(f"Purged {_summary(report)}.")
    if dry_run:
        _show_survivors(report, "would survive")
    elif not report.done:
        raise Refused("nothing was purged. Answer y, or add --yes.")
    elif report.survivors:
        _show_survivors(report, "survives")
        click.get_current_context().exit(1)


def _show(plan: Purge, *, to_stderr: bool) -> None:
    for table in plan.tables:
        losses = [
            f"{number(table.rows)} of its rows" if table.rows else "",
            _ranges(table.versions),
            f"the tag{'s' * (len(table.tags) > 1)} {', '.join(table.tags)}" if table.tags else "",
        ]
        label = f"{table.name} (dropped)" if table.dropped else table.name
        click.echo(printable(f"{label}: {'; '.join(filter(None, losses)) or 'its name'}"), err=to_stderr)
    click.echo(f"To purge: {_summary(plan)}.", err=to_stderr)
    if plan.shared_with:
        note(f"files of these versions stay in {', '.join(plan.shared_with)}, which also hold them.")


def _summary(report: Purge) -> str:
    tables = counted(len(report.tables), "table")
    return f"{counted(report.versions_ended, 'version')} of {tables}, {size(report.bytes_ended)}"


def _show_survivors(report: Purge, verb: str) -> None:
    for survivor in report.survivors:
        note(f"{verb}: {printable(survivor.message)}")


def _ranges(versions: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(versions), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"v{run[0]}-v{run[-1]}" if len(run) > 1 else f"v{run[0]}" for run in runs)
