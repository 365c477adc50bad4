"""What the catalog must allow for in SQLite itself."""

import sqlite3
from contextlib import closing

import pytest

import clonefs
from clonefs.catalog import sqlite
from clonefs.errors import CatalogUnavailable


def test_no_write_begins_while_another_commit_may_still_checkpoint(lake, monkeypatch):
    monkeypatch.setattr(sqlite, "PATIENCE_SECONDS", 0.05)
    database = lake.engine.catalog.database
    with closing(database.connect()) as first:
        first.begin_write()
        # SQLite's own lock is now free, as it is during the checkpoint that ends a commit.
        first.run("COMMIT")
        with closing(database.connect()) as second, pytest.raises(CatalogUnavailable, match="lock"):
            second.begin_write()
        first.rollback()
        with closing(database.connect()) as second:
            second.begin_write()


def test_a_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(CatalogUnavailable, match=r"3\.35 or later"):
        clonefs.init(tmp_path / "lake")
