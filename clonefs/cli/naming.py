"""`rename`, `swap`, `drop`, `undrop` and `set`."""

import click

from clonefs.cli.options import command, open_volume


@command("rename", "dev.me.orders dev.me.orders_old")
@click.argument("name", metavar="A")
@click.argument("new_name", metavar="B")
def rename(name: str, new_name: str) -> None:
    """Rename a table, schema or database, with its history."""
    open_volume(name, new_name).rename(name, new_name)
    click.echo(f"Renamed {name} to {new_name}.")


@command("swap", "prod.silver.orders staging.silver.orders")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
def swap(first: str, second: str) -> None:
    """Exchange the names of two tables, schemas or databases."""
    open_volume(first, second).swap(first, second)
    click.echo(f"Swapped {first} and {second}.")


@command("drop", "dev.me.orders", "-r dev.me")
@click.argument("name")
@click.option("-r", "--recursive", is_flag=True, help="Drop a schema or database with all that it holds.")
def drop(name: str, recursive: bool) -> None:
    """Drop a table. Its clones stay, and `undrop` brings it back within retention."""
    open_volume(name).drop(name, recursive=recursive)
    click.echo(f"Dropped {name}.")


@command("undrop", "dev.me.orders --as dev.me.orders_old")
@click.argument("name")
@click.option("--as", "new_name", metavar="NEW", help="Bring it back under another name.")
def undrop(name: str, new_name: str | None) -> None:
    """Bring back a dropped table, schema or database."""
    click.echo(f"Brought back {open_volume(name).undrop(name, new_name).name}.")


@command("set", "prod.silver retention=30d protected=true", "dev.me.orders expires=", "retention=14d")
@click.argument("words", metavar="[NAME] KEY=VALUE...", nargs=-1, required=True)
def set_(words: tuple[str, ...]) -> None:
    """Set retention, expires, protected, comment, owner, or any property.

    With no NAME it sets the volume's own defaults. An empty VALUE takes a setting away.
    """
    first_key, is_pair, _ = words[0].partition("=")
    name, pairs = (None, words) if is_pair and not {".", "/"} & set(first_key) else (words[0], words[1:])
    if not pairs or any("=" not in pair for pair in pairs):
        raise click.UsageError("give each setting as KEY=VALUE, as in retention=30d.")
    open_volume(name).set(name, dict(pair.partition("=")[::2] for pair in pairs))
