"""`clone`, `cp` and `publish`."""

from contextlib import nullcontext

import click

from clonefs.cli.options import as_of_option, command, fixed_name, json_option, open_volume
from clonefs.cli.output import note, print_json, print_result, progress_bar
from clonefs.tables.engine import no_progress
from clonefs.tables.reports import Landed


@command(
    "clone",
    "prod.silver.orders dev.me.orders",
    "prod.silver dev.before --as-of '2h ago' --expires 7d",
    "prod archive --to-volume ./eu-archive --replace",
)
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@as_of_option
@click.option("--replace", is_flag=True, help="If DST exists, make this its next version.")
@click.option("--read-only", is_flag=True, help="Make a snapshot.")
@click.option("--expires", metavar="WHEN", help="Drop the clone after this duration, or at this instant.")
@click.option("--owner", metavar="USER", help="Who owns the clone. Default: you.")
@click.option("--deep", is_flag=True, help="Copy the data, so that the clone shares nothing with SRC.")
@click.option("--to-volume", metavar="DIR", type=click.Path(), help="Copy into another volume.")
@json_option
def clone(
    source: str,
    destination: str,
    as_of: str | None,
    replace: bool,
    read_only: bool,
    expires: str | None,
    owner: str | None,
    deep: bool,
    to_volume: str | None,
    as_json: bool,
) -> None:
    """Clone a table, schema or database, now or as of the past."""
    volume = open_volume(source, None if to_volume else destination)
    name = fixed_name(volume, source, as_of)
    with progress_bar("copying") if deep or to_volume else nullcontext(no_progress) as progress:
        made = volume.clone(
            name,
            destination,
            replace=replace,
            read_only=read_only,
            expires=expires,
            owner=owner,
            deep=deep,
            to_volume=to_volume,
            progress=progress,
        )
    if as_json:
        print_json(made.describe())
    else:
        click.echo(f"Cloned {name} to {made.name}.")
    for text in made.notes:
        note(text)


class _Copy(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # As in GNU cp, a bare `--reflink` never takes the next word as its value.
        return super().parse_args(ctx, ["--reflink=always" if arg == "--reflink" else arg for arg in args])


@command(
    "cp",
    "-r --reflink=always lake/prod/silver/orders lake/dev/me/",
    "-r clonefs://prod/silver/orders@v3/day=2026-03-01 clonefs://dev/me/orders/",
    cls=_Copy,
)
@click.argument("sources", metavar="SRC...", nargs=-1, required=True, type=click.Path(readable=False))
@click.argument("destination", metavar="DST", type=click.Path(readable=False))
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy directories.")
@click.option("-a", "--archive", is_flag=True, help="As -r, and keep owners, modes and times.")
@click.option("-T", "--no-target-directory", is_flag=True, help="DST is the copy, even if it is a directory.")
@click.option(
    "--reflink",
    type=click.Choice(["always", "auto", "never"]),
    expose_value=False,
    help="Equal files always share their data. For a copy that shares none, see `clone --deep`.",
)
def cp(
    sources: tuple[str, ...], destination: str, recursive: bool, archive: bool, no_target_directory: bool
) -> None:
    """Copy tables, partitions or files in one step, moving no data.

    A path lies in a mount, or is written as clonefs://database/schema/table/...
    """
    volume = open_volume(*(f"{path}/" for path in (*sources, destination)))
    for text in volume.cp(
        sources, destination, recursive=recursive, archive=archive, no_target_directory=no_target_directory
    ):
        note(text)


@command("publish", "dev.silver -m 'March corrections'")
@click.argument("name", metavar="CLONE")
@click.option("--merge", is_flag=True, help="If the base has changed too, combine both sides file by file.")
@click.option("-m", "--message", default="", metavar="TEXT", help="Shown by `clonefs log`.")
@json_option
def publish(name: str, merge: bool, message: str, as_json: bool) -> None:
    """Put a clone's changes into its base, all at once."""
    landed = open_volume(name).publish(name, merge=merge, message=message)
    said = f"Published {summary(landed)}." if landed.versions else "There is nothing to publish."
    print_result(as_json, landed, said)


def summary(landed: Landed) -> str:
    # Drops come last, or what follows one would read as dropped too.
    tables = [f"{name}@v{version}" for name, version in landed.versions.items() if version is not None]
    tables += [f"the drop of {name}" for name, version in landed.versions.items() if version is None]
    more = f" and {len(tables) - 10} more" if len(tables) > 10 else ""
    return f"{', '.join(tables[:10])}{more} in transaction {landed.transaction}"
