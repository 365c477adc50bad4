"""Results go to standard output; notes and progress to standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import click
from msgspec import json

from clonefs.tables.engine import Progress, no_progress


def print_json(report: object) -> None:
    click.echo(json.format(json.encode(report), indent=2))


def print_result(as_json: bool, result: object, sentence: str) -> None:
    if as_json:
        print_json(result)
    else:
        click.echo(sentence)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Sequence[str] = ()
) -> None:
    """The columns named in `numeric` are aligned to the right. `None` is left blank."""
    from tabulate import tabulate

    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    alignment = (
        ["right" if header in numeric else "left" for header in headers] if cells and headers else None
    )
    click.echo(tabulate(cells, headers, "plain", disable_numparse=True, colalign=alignment))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """One line for each field that has a value."""
    print_table((), [(label, value) for label, value in fields if value not in (None, "")])


def note(text: str) -> None:
    click.echo(f"clonefs: {text}", err=True)


def printable(text: str) -> str:
    """Users' text must not break a line or drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: int) -> str:
    import humanfriendly

    return humanfriendly.format_size(count)


def number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(time: datetime | None) -> str | None:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC" if time else None


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """A bar of bytes, on a terminal only."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich import console, progress

    columns = (
        *progress.Progress.get_default_columns(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
