"""`import` and `export`."""

import click

from clonefs.cli.options import as_of_option, command, fixed_name, json_option, open_volume
from clonefs.cli.output import counted, note, print_result, progress_bar, size

_endpoint_option = click.option("--endpoint", metavar="URL", help="The S3 server. Default: the volume's own.")


@command("import", "./orders prod.silver.orders", "s3://old-lake/silver prod.silver --in-place")
@click.argument("source", metavar="SRC", type=click.Path(readable=False))
@click.argument("name")
@click.option("--in-place", is_flag=True, help="Refer to the S3 objects where they lie, and copy nothing.")
@click.option("--replace", is_flag=True, help="Refresh an existing table, moving only what differs.")
@_endpoint_option
@json_option
def import_(
    source: str, name: str, in_place: bool, replace: bool, endpoint: str | None, as_json: bool
) -> None:
    """Make a table of a directory or file, or a schema of its subdirectories."""
    volume = open_volume(name)
    with progress_bar("importing") as progress:
        report = volume.import_(
            source, name, in_place=in_place, replace=replace, endpoint=endpoint, progress=progress
        )
    tables = report.tables[0] if len(report.tables) == 1 else counted(len(report.tables), "table")
    moved = f"{counted(report.files, 'file')}, {size(report.bytes)} ({size(report.bytes_moved)} copied)"
    print_result(as_json, report, f"Imported {tables}: {moved}.")
    if report.skipped:
        note(f"left out, as they are no tables: {', '.join(report.skipped[:20])}")
    if in_place:
        note(
            f"the files stay in {source}, so these tables and their history depend on nobody changing or"
            " deleting them there. `clonefs clone --deep` makes a table that does not."
        )


@command("export", "prod.silver.orders@v3 ./orders")
@click.argument("table")
@click.argument("destination", metavar="DEST", type=click.Path(readable=False))
@as_of_option
@_endpoint_option
@json_option
def export(table: str, destination: str, as_of: str | None, endpoint: str | None, as_json: bool) -> None:
    """Write a table's files to a new local directory or s3:// prefix."""
    volume = open_volume(table)
    name = fixed_name(volume, table, as_of)
    with progress_bar("exporting") as progress:
        report = volume.export(name, destination, endpoint=endpoint, progress=progress)
    moved = f"{counted(report.files, 'file')}, {size(report.bytes)}"
    print_result(as_json, report, f"Exported {moved}, to {destination}.")
    if report.skipped:
        note(f"left out, as they are no regular files: {', '.join(report.skipped[:20])}")
