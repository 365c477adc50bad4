"""`du`."""

import click

from clonefs.cli.options import command, json_option, open_volume
from clonefs.cli.output import print_fields, print_json, print_table, size

_SIZES = ("LOGICAL", "CHARGED", "HISTORY", "EXCLUSIVE")


@command("du", "", "dev --price-per-gb 0.023")
@click.argument("name", required=False)
@click.option(
    "--price-per-gb", type=float, metavar="X", help="Also show the cost, at this price for 2^30 bytes."
)
@json_option
def du(name: str | None, price_per_gb: float | None, as_json: bool) -> None:
    """Show what each table costs to store.

    Each object is charged once: to the oldest table whose head holds it, else as history to the oldest
    whose versions do. EXCLUSIVE is what no other table holds.
    """
    usage = open_volume(name).du(name, price_per_gb=price_per_gb)
    if as_json:
        print_json(usage)
        return
    print_table(
        ["NAME", "KIND", *_SIZES, "" if usage.cost is None else "COST"],
        (
            (
                t.name,
                f"dropped {t.kind}" if t.dropped else t.kind,
                *map(size, (t.logical_bytes, t.charged_bytes, t.history_bytes, t.exclusive_bytes)),
                _money(t.cost),
            )
            for t in usage.tables
        ),
        numeric=(*_SIZES, "COST"),
    )
    click.echo()
    print_fields(
        [
            ("tables", size(sum(t.charged_bytes + t.history_bytes for t in usage.tables))),
            ("other tables", size(usage.other_tables_bytes) if usage.other_tables_bytes else None),
            ("uncollected", size(usage.uncollected_bytes)),
            ("journal", size(usage.journal_bytes)),
            ("in the store", size(usage.total_bytes)),
            ("cost", _money(usage.cost)),
            ("imported in place", size(usage.foreign_bytes) if usage.foreign_bytes else None),
        ]
    )


def _money(cost: float | None) -> str | None:
    if cost is None:
        return None
    return "<0.01" if 0 < cost < 0.005 else f"{cost:,.2f}"
