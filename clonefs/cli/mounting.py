"""`mount`, `umount` and `run`: the commands that need FUSE."""

import sys
from pathlib import Path

import click

import clonefs
from clonefs.cli.cloning import summary
from clonefs.cli.options import command, open_volume, volume_directory
from clonefs.cli.output import note
from clonefs.errors import Refused
from clonefs.tables import config

_SMALLEST_CACHE = 16 << 20


def _require_linux() -> None:
    if sys.platform != "linux":
        raise Refused("mounting needs Linux. Here, read and write through clonefs:// paths or `clonefs sql`.")


def _parse_size(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    import humanfriendly

    try:
        size = None if text is None else humanfriendly.parse_size(text)
    except humanfriendly.InvalidSize:
        raise click.BadParameter(f"{text!r} is not a size. Write it as 500MB or 20GiB.") from None
    if size is not None and size < _SMALLEST_CACHE:
        raise click.BadParameter(f"{text} is less than the smallest cache, 16MiB.")
    return size


@command("mount", "./lake", "/mnt/lake --volume /var/lib/lake --allow-other --cache-size 100GB")
@click.argument("point", metavar="DIR", type=click.UNPROCESSED)
@click.option("--foreground", is_flag=True, help="Serve from this process, and log to standard error too.")
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.option("--allow-other", is_flag=True, help="Let other users in, as owners, modes and ACLs allow.")
@click.option(
    "--cache-dir", metavar="DIR", type=click.Path(path_type=Path), help="Default: in the volume's directory."
)
@click.option("--cache-size", metavar="SIZE", callback=_parse_size, help="Default: 10GiB.")
def mount(
    point: str,
    foreground: bool,
    read_only: bool,
    allow_other: bool,
    cache_dir: Path | None,
    cache_size: int | None,
) -> None:
    """Show the volume's tables as directories, at DIR/database/schema/table."""
    _require_linux()
    from clonefs_mount import launch
    from clonefs_mount.settings import Settings

    launch.require_fuse()
    directory = volume_directory().resolve()
    is_new = (
        directory == config.user_default_directory().resolve() and not (directory / config.FILE_NAME).exists()
    )
    store = None if is_new else config.load(directory).store
    real = launch.prepare_point(Path(point), directory, cache_dir)
    if is_new:
        clonefs.init(directory).close()
    where = store if store and "://" in store else directory / (store or config.LOCAL_STORE)
    cache = str(cache_dir.resolve()) if cache_dir else None
    settings = Settings(str(directory), str(real), read_only, allow_other, cache, cache_size)

    def say(_: object) -> None:
        click.echo(f"Mounted the volume {directory} on {real}. Its data lives in {where}.")

    if foreground:
        from clonefs_mount import daemon

        daemon.serve(settings, say, foreground=True)
    else:
        say(launch.start(settings))


@command("umount", "./lake")
@click.argument("point", metavar="DIR", type=click.UNPROCESSED)
def umount(point: str) -> None:
    """Unmount, once everything is in the store."""
    _require_linux()
    from clonefs_mount import launch

    launch.unmount(Path(point))


@command(
    "run",
    "-m 'nightly load' -- python etl.py",
    "-- spark-submit job.py {root}/prod/silver/orders",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", metavar="-- CMD...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("-m", "--message", default="", metavar="TEXT", help="Shown by `clonefs log`.")
@click.option(
    "--merge", is_flag=True, help="If a table has changed meanwhile, combine both sides file by file."
)
@click.option("--keep", is_flag=True, help="If CMD fails, keep the tables that it wrote, as clones.")
def run(words: tuple[str, ...], message: str, merge: bool, keep: bool) -> None:
    """Run a command whose writes to any tables land together when it succeeds, or not at all.

    CMD gets a private mount. It lies over the volume's mounts on this host, is at $CLONEFS_ROOT, and
    replaces {root} in the arguments.
    """
    _require_linux()
    from clonefs_mount.run import run as run_isolated

    outcome = run_isolated(open_volume(*words, ".").engine, words, message=message, merge=merge, keep=keep)
    if outcome.landed and outcome.landed.versions:
        note(f"committed {summary(outcome.landed)}.")
    if outcome.status:
        kept = f" Its tables are kept as {', '.join(outcome.kept)}." if outcome.kept else ""
        note(f"the command exited with {outcome.status}, so nothing landed.{kept}")
        sys.exit(outcome.status)
