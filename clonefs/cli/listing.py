"""`ls`, `describe`, `files`, `log` and `diff`."""

from collections.abc import Iterator

import click
from msgspec import to_builtins

from clonefs.cli.options import as_of_option, command, fixed_name, json_option, open_volume
from clonefs.cli.output import moment, number, print_fields, print_json, print_table, printable, size
from clonefs.tables.reports import Diff, Listing, Origin
from clonefs.tables.times import SECOND, format_duration

_NUMERIC = ("FILES", "SIZE", "ROWS", "VERSION", "TRANSACTION")


def _origin(base: Origin | None) -> str | None:
    if base is None:
        return None
    return f"{base.name}@v{base.version}" if base.version else base.name


@command("ls", "prod.silver", "--tree", "prod --as-of '2h ago'")
@click.argument("name", required=False)
@click.option("--dropped", is_flag=True, help="List the tables that `undrop` can bring back.")
@click.option("--tree", is_flag=True, help="Draw who was cloned from whom.")
@as_of_option
@json_option
def ls(name: str | None, dropped: bool, tree: bool, as_of: str | None, as_json: bool) -> None:
    """List tables."""
    volume = open_volume(name)
    tables = volume.ls(fixed_name(volume, name, as_of), dropped=dropped)
    if as_json:
        print_json(tables)
        return
    lines = _family_tree(tables) if tree else ((table.name, table) for table in tables)
    print_table(
        [
            "NAME",
            "KIND",
            "BASE",
            "FILES",
            "SIZE",
            "ROWS",
            "DROPPED" if dropped or any(t.dropped for t in tables) else "",
        ],
        (
            (
                label,
                t.kind,
                _origin(t.base),
                number(t.files),
                size(t.bytes),
                number(t.rows),
                moment(t.dropped),
            )
            for label, t in lines
        ),
        numeric=_NUMERIC,
    )


def _family_tree(tables: list[Listing]) -> Iterator[tuple[str, Listing]]:
    clones: dict[str | None, list[Listing]] = {}
    for table in tables:
        clones.setdefault(table.parent, []).append(table)
    shown: set[int] = set()
    # After the roots, the rest: tables that replaced each other are each other's base.
    stack = [("", "", table) for table in reversed(clones.get(None, []) + tables)]
    while stack:
        prefix, below, table = stack.pop()
        if id(table) not in shown:
            shown.add(id(table))
            yield prefix + table.name, table
            for position, child in enumerate(reversed(clones.pop(table.name, []))):
                branch, trunk = ("├─ ", "│  ") if position else ("└─ ", "·  ")
                stack.append((below + branch, below + trunk, child))


@command("describe", "prod.silver.orders@v3")
@click.argument("name")
@as_of_option
@json_option
def describe(name: str, as_of: str | None, as_json: bool) -> None:
    """Show a table's size, settings and columns."""
    volume = open_volume(name)
    found = volume.describe(fixed_name(volume, name, as_of))
    if as_json:
        print_json(found)
        return
    print_fields(
        [
            ("name", found.name),
            ("kind", found.kind),
            ("format", None if found.format == "Parquet" else found.format),
            ("version", f"{found.version}, and changes since" if found.changed else found.version or None),
            ("base", found.base and f"{_origin(found.base)}, cloned {moment(found.base.time)}"),
            ("files", number(found.files)),
            ("size", size(found.bytes)),
            ("in place", size(found.foreign_bytes) if found.foreign_bytes else None),
            ("rows", number(found.rows)),
            ("partitioned by", ", ".join(found.partition_columns)),
            ("owner", found.owner),
            ("retention", format_duration(found.retention_seconds * SECOND)),
            ("protected", "yes" if found.protected else None),
            ("expires", moment(found.expires)),
            ("comment", found.comment),
            *(("tag", f"{tag} = v{version}" if version else tag) for tag, version in found.tags.items()),
            *(("property", f"{key} = {value}") for key, value in found.properties.items()),
            *(
                (
                    "constraint",
                    f"{rule.name}: {rule.kind.replace('_', ' ')}"
                    f" ({rule.expression or ', '.join(rule.columns)})",
                )
                for rule in found.constraints
            ),
        ]
    )
    if found.columns:
        click.echo()
        print_table(
            ["COLUMN", "TYPE", "NULL", "COMMENT"],
            ((c.name, c.type, "yes" if c.nullable else "no", c.comment) for c in found.columns),
        )


@command("files", "prod.silver.orders --json")
@click.argument("name", metavar="TABLE")
@as_of_option
@json_option
def files(name: str, as_of: str | None, as_json: bool) -> None:
    """List a table's files; with --json, also where each lies in the store."""
    volume = open_volume(name)
    found = volume.files(fixed_name(volume, name, as_of))
    if as_json:
        print_json(found)
    else:
        rows = ((file.path, number(file.bytes), number(file.rows) if file.data else None) for file in found)
        print_table(["PATH", "SIZE", "ROWS"], rows, numeric=_NUMERIC)


@command("log", "prod.silver.orders -n 10")
@click.argument("name", required=False)
@as_of_option
@click.option("-n", "--limit", type=click.IntRange(0, 1 << 31), metavar="N", help="Show only the newest N.")
@json_option
def log(name: str | None, as_of: str | None, limit: int | None, as_json: bool) -> None:
    """Show the versions that are kept, newest first."""
    volume = open_volume(name)
    versions = volume.log(fixed_name(volume, name, as_of), limit=limit)
    if as_json:
        print_json(versions)
        return
    print_table(
        [
            "TABLE",
            "VERSION",
            "TIME",
            "KIND",
            "OPERATION",
            "AUTHOR",
            "TRANSACTION",
            "FILES",
            "SIZE",
            "ROWS",
            "MESSAGE",
        ],
        (
            (
                *(v.table, v.version, moment(v.time), v.kind, v.operation, v.author, v.transaction),
                *(number(v.files), size(v.bytes), number(v.rows)),
                " ".join([*(f"[{tag}]" for tag in v.tags), v.message]),
            )
            for v in versions
        ),
        numeric=_NUMERIC,
    )


@command("diff", "prod.silver.orders dev.me.orders", "prod.silver.orders@v3 prod.silver.orders --rows")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--as-of", metavar="WHEN", help="Take A, but not B, as of this instant.")
@click.option("--rows", is_flag=True, help="Also show the rows that only one side has.")
@json_option
def diff(first: str, second: str, as_of: str | None, rows: bool, as_json: bool) -> None:
    """Compare any two versions of any tables."""
    volume = open_volume(first, second)
    names = fixed_name(volume, first, as_of), fixed_name(volume, second)
    found = volume.diff(*names)
    if not rows:
        print_json(found) if as_json else _print_diff(found)
        return
    from clonefs.cli.rows import as_objects, print_rows

    changed_rows = volume.diff_rows(*names)
    if as_json:
        print_json(
            to_builtins(found) | {"rows": [row for batch in changed_rows for row in as_objects(batch)]}
        )
        return
    _print_diff(found)
    for batch in changed_rows:
        print_rows(batch)


def _print_diff(found: Diff) -> None:
    marked = [
        (path, mark)
        for mark, paths in zip("+-~", (found.added, found.removed, found.changed), strict=True)
        for path in paths
    ]
    for path, mark in sorted(marked):
        click.echo(f"{mark} {printable(path)}")
    for column in found.columns:
        click.echo(
            printable(f"column {column.name}: {column.before or 'absent'} -> {column.after or 'absent'}")
        )
    click.echo(f"rows: {number(found.rows_before)} -> {number(found.rows_after)}")
