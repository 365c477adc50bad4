"""What many commands take: the volume, `--json` and `--as-of`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import clonefs
from clonefs.cli.output import note
from clonefs.tables import addressing, config, mounts
from clonefs.tables.names import Instant, Name
from clonefs.tables.times import format_instant

_VOLUME = "clonefs.volume"


def _remember_volume(ctx: click.Context, _: click.Parameter, directory: Path | None) -> None:
    if directory is not None:
        ctx.meta[_VOLUME] = directory


volume_option = click.option(
    "--volume",
    metavar="DIR",
    type=click.Path(path_type=Path),
    expose_value=False,
    callback=_remember_volume,
    help="The volume's directory. Else that of a path argument, $CLONEFS_VOLUME, or your default one.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
as_of_option = click.option(
    "--as-of", metavar="WHEN", help="'2026-03-31 23:59:59' (UTC unless it has an offset), or '2h ago'."
)


def command(name: str, *examples: str, **settings: Any) -> Callable[[Callable[..., object]], click.Command]:
    """A command that takes `--volume`, and whose help ends with examples of its arguments."""
    epilog = "\b\nExample:\n" + "\n".join(f"  clonefs {name} {example}".rstrip() for example in examples)
    return lambda function: volume_option(click.command(name, epilog=epilog, **settings)(function))


def volume_directory(*names: str | None) -> Path:
    """The directory that `--volume` names, else that of the first name that is a path in a mount."""
    chosen: Path | None = click.get_current_context().meta.get(_VOLUME)
    paths = [name for name in names if name and addressing.is_path(name)]
    located = (mounts.locate(path) for path in paths if not path.startswith(addressing.SCHEME))
    return chosen or next((found[0].volume for found in located if found), None) or config.default_directory()


def open_volume(*names: str | None) -> clonefs.Volume:
    return click.get_current_context().with_resource(clonefs.open(volume_directory(*names)))


def fixed_name(volume: clonefs.Volume, text: str | None, as_of: str | None = None) -> Name:
    """Resolve a name, and say which instant it was taken for."""
    name = volume.resolve(text, as_of)
    if isinstance(name.when, Instant):
        note(f"as of {format_instant(name.when.time)}")
    return name
