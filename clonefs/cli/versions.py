"""`commit`, `restore` and `tag`."""

import click

from clonefs.cli.options import as_of_option, command, fixed_name, json_option, open_volume
from clonefs.cli.output import counted, print_json, print_result, print_table
from clonefs.tables.reports import Restored


@command("commit", "prod.silver.orders -m 'March is complete'")
@click.argument("table")
@click.option("-m", "--message", default="", metavar="TEXT", help="Shown by `clonefs log`.")
@json_option
def commit(table: str, message: str, as_json: bool) -> None:
    """Make a table's head a version now."""
    version = open_volume(table).commit(table, message)
    print_result(as_json, version, f"Committed {version.table}@v{version.version}.")


@command("restore", "prod.silver.orders@v3", "prod.silver --as-of '2h ago'", "--before 1042 --dry-run")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@as_of_option
@click.option(
    "--before",
    type=int,
    metavar="TRANSACTION",
    help="Undo one run, publish, restore, rename or drop. `clonefs log` shows the number.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@json_option
def restore(
    names: tuple[str, ...], as_of: str | None, before: int | None, dry_run: bool, as_json: bool
) -> None:
    """Give tables new versions equal to old ones, all at once."""
    volume = open_volume(*names)
    wanted = [fixed_name(volume, name, as_of) for name in names]
    report = volume.restore(*wanted, before=before, dry_run=dry_run)
    if as_json:
        print_json(report)
        return
    print_table(
        ["TABLE", "ACTION", "TO", "ADDED", "REMOVED", "CHANGED"],
        map(_row, report.tables),
        numeric=("ADDED", "REMOVED", "CHANGED"),
    )
    undo = f"`clonefs restore --before {report.transaction}` undoes this."
    click.echo("Nothing was changed." if dry_run else undo)


def _row(one: Restored) -> tuple[object, ...]:
    action = f"rename from {one.renamed_from}" if one.renamed_from else one.action
    counts = (one.files_added, one.files_removed, one.files_changed)
    version = f"v{one.source}" if one.source else None
    return (one.table, action, version, *(count if one.action == "restore" else None for count in counts))


@command("tag", "prod.silver.orders@v3 q1-close", "prod.silver.orders q1-close --delete")
@click.argument("name")
@click.argument("label", metavar="TAG")
@as_of_option
@click.option("--delete", is_flag=True, help="Remove the tag.")
@json_option
def tag(name: str, label: str, as_of: str | None, delete: bool, as_json: bool) -> None:
    """Name a version, and keep it past retention."""
    volume = open_volume(name)
    count = volume.tag(fixed_name(volume, name, as_of), label, delete=delete)
    tables = counted(count, "table")
    said = f"Removed the tag {label} from {tables}." if delete else f"Tagged {tables} as {label}."
    print_result(as_json, {"tag": label, "tables": count}, said)
