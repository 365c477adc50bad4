"""How much a command reads from a SQLite catalog: a measure of its cost that no busy machine disturbs."""

from threading import get_ident
from unittest.mock import patch

from clonefs.catalog.sqlite import SqliteConnection


def catalog_rows(work):
    """The rows that this thread's queries return while `work` runs."""
    rows, me, total = SqliteConnection.rows, get_ident(), 0

    def counting(*args):
        nonlocal total
        found = rows(*args)
        total += len(found) * (get_ident() == me)
        return found

    with patch.object(SqliteConnection, "rows", counting):
        work()
    return total
