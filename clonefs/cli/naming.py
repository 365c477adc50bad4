"""`rename`, `swap`, `drop`, `undrop` and `set`."""

import click

from clonefs.cli.options import command, json_option, open_volume
from clonefs.cli.output import print_json, print_result


@command("rename", "dev.me.orders dev.me.orders_old")
@click.argument("name", metavar="A")
@click.argument("new_name", metavar="B")
@json_option
def rename(name: str, new_name: str, as_json: bool) -> None:
    """Rename a table, schema or database, with its history."""
    transaction = open_volume(name, new_name).rename(name, new_name)
    print_result(as_json, {"transaction": transaction}, f"Renamed {name} to {new_name}.")


@command("swap", "prod.silver.orders staging.silver.orders")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@json_option
def swap(first: str, second: str, as_json: bool) -> None:
    """Exchange the names of two tables, schemas or databases."""
    transaction = open_volume(first, second).swap(first, second)
    print_result(as_json, {"transaction": transaction}, f"Swapped {first} and {second}.")


@command("drop", "dev.me.orders", "-r dev.me")
@click.argument("name")
@click.option("-r", "--recursive", is_flag=True, help="Drop a schema or database with all that it holds.")
@json_option
def drop(name: str, recursive: bool, as_json: bool) -> None:
    """Drop a table. Its clones stay, and `undrop` brings it back within retention."""
    print_result(
        as_json, {"transaction": open_volume(name).drop(name, recursive=recursive)}, f"Dropped {name}."
    )


@command("undrop", "dev.me.orders --as dev.me.orders_old")
@click.argument("name")
@click.option("--as", "new_name", metavar="NEW", help="Bring it back under another name.")
@json_option
def undrop(name: str, new_name: str | None, as_json: bool) -> None:
    """Bring back a dropped table, schema or database."""
    back = open_volume(name, new_name).undrop(name, new_name)
    if as_json:
        print_json(back.describe())
    else:
        click.echo(f"Brought back {back.name}.")


@command("set", "prod.silver retention=30d protected=true", "dev.me.orders expires=", "retention=14d")
@click.argument("words", metavar="[NAME] KEY=VALUE...", nargs=-1, required=True)
@json_option
def set_(words: tuple[str, ...], as_json: bool) -> None:
    """Set retention, expires, protected, comment, owner, or any property.

    With no NAME it sets the volume's own defaults. An empty VALUE takes a setting away.
    """
    first_key, is_pair, _ = words[0].partition("=")
    name, pairs = (None, words) if is_pair and not {".", "/"} & set(first_key) else (words[0], words[1:])
    if not pairs or any("=" not in pair for pair in pairs):
        raise click.UsageError("give each setting as KEY=VALUE, as in retention=30d.")
    volume = open_volume(name)
    volume.set(name, dict(pair.partition("=")[::2] for pair in pairs))
    if as_json:
        print_json(volume.describe(name))
