"""The entry point: which module has each command, and what each failure does to the exit status."""

import os
import signal
import sys
from importlib import import_module

import click

from clonefs.cli.options import volume_option
from clonefs.errors import ClonefsError, Conflict

_COMMANDS = {
    "mounting": ("mount", "umount", "run"),
    "volumes": ("init", "status", "gc"),
    "transfer": ("import", "export"),
    "cloning": ("clone", "cp", "publish"),
    "listing": ("ls", "describe", "files", "log", "diff"),
    "versions": ("commit", "restore", "tag"),
    "naming": ("rename", "swap", "drop", "undrop", "set"),
    "cost": ("du",),
    "purge": ("purge",),
    "sql": ("sql", "check"),
    "repair": ("fsck", "recover", "migrate"),
}
_MODULE_OF = {command: module for module, commands in _COMMANDS.items() for command in commands}
FAILED, CONFLICT = 1, 3


class _Commands(click.Group):
    """Loads only the command that was asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF:
            return None
        members = vars(import_module(f"clonefs.cli.{_MODULE_OF[cmd_name]}")).values()
        return next(found for found in members if isinstance(found, click.Command) and found.name == cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            # Here, as click would make it a silent failure with the status 1.
            os._exit(128 + signal.SIGPIPE)
        return result

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULE_OF and not ctx.resilient_parsing:
            from difflib import get_close_matches

            if close := get_close_matches(args[0], _MODULE_OF, n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  clonefs mount lake\n  clonefs import ./orders prod.silver.orders\n"
    "  clonefs clone prod.silver.orders dev.me.orders",
)
@click.version_option(package_name="clonefs", message="clonefs %(version)s")
@volume_option
def cli() -> None:
    """Zero-copy clones, time travel and atomic jobs for Parquet files on S3.

    A NAME is database.schema.table, a prefix of it, or a path in a mount. Where the past is meant it ends
    in @v3, @latest, @TAG or @2026-03-31.
    """


def main() -> None:
    # As Ctrl-C does, so that a command that is told to end cleans up after itself.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = cli.main(prog_name="clonefs", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = _failed("interrupted.", 128 + signal.SIGINT)
        # Not by way of `sys.exit`, which would wait for every thread that is still moving bytes.
        os._exit(status)
    except ClonefsError as error:
        status = _failed(str(error), CONFLICT if isinstance(error, Conflict) else FAILED)
    except OSError as error:
        status = _failed(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.", FAILED)
    sys.exit(status)


def _failed(message: str, status: int) -> int:
    click.echo(f"clonefs: {' '.join(message.splitlines())}", err=True)
    return status
