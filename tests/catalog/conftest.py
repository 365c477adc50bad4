from contextlib import closing

import pytest

from clonefs.catalog.catalog import Catalog
from clonefs.catalog.postgres import PostgresDatabase
from clonefs.catalog.sqlite import SqliteDatabase
from clonefs.catalog.transaction import Clock


@pytest.fixture(params=["sqlite", "postgres"])
def catalog(request, tmp_path):
    """A bare catalog on each database."""
    if request.param == "sqlite":
        database = SqliteDatabase(tmp_path / "catalog.sqlite")
    else:
        database = PostgresDatabase(request.getfixturevalue("postgres").new_database())
    database.create()
    with closing(Catalog(database, Clock())) as made:
        made.create("volume", "/nowhere", None, lambda txn: None)
        yield made
