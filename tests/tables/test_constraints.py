"""Constraints bind SQL, `publish` and `run`; `check` verifies them all; metadata is versioned and cloned."""

import pytest
from lakes import command, command_json, contents, import_files, parquet, put

from clonefs.errors import AlreadyExists, ConstraintViolated, InvalidInput, NotFound
from clonefs.tables import gate, history, namespace
from clonefs.tables.rows import constraints

T = "a.b.t"


@pytest.fixture
def table(lake):
    lake.sql(
        f"""CREATE TABLE {T} (
            id BIGINT NOT NULL PRIMARY KEY COMMENT 'the key', amount DOUBLE, code TEXT UNIQUE, day TEXT,
            CONSTRAINT sane CHECK (amount >= 0 AND day <> 'never')
        ) PARTITIONED BY (day) COMMENT 'facts' TBLPROPERTIES (team = 'fin');
        INSERT INTO {T} VALUES (1, 5, NULL, 'mon'), (2, NULL, NULL, 'tue')"""
    )
    return lake.table(T)


@pytest.mark.parametrize(
    ("sql", "shown"),
    [
        (f"INSERT INTO {T} VALUES (3, 1, 'a', 'mon'), (4, -2.5, 'b', 'mon')", "sane.*amount = -2.5.*id = 4"),
        (f"INSERT INTO {T} (code) VALUES ('x')", "id_not_null.*id = NULL.*code = 'x'"),
        (f"UPDATE {T} SET amount = amount - 6", "sane.*amount = -1.0, day = 'mon', id = 1"),
        (f"UPDATE {T} SET day = 'never' WHERE id = 2", "sane.*day = 'never', id = 2"),
        (f"ALTER TABLE {T} ADD CONSTRAINT big CHECK (id > 1)", "big.*id = 1"),
        (f"ALTER TABLE {T} ALTER COLUMN amount SET NOT NULL", "amount = NULL, id = 2"),
        (f"ALTER TABLE {T} ADD COLUMN x INT NOT NULL", "x = NULL"),
        (f"CREATE OR REPLACE TABLE {T} (n INT CHECK (n > 1)) AS SELECT id FROM {T}", "n = 1"),
    ],
)
def test_write_that_breaks_a_constraint_lands_nothing_and_shows_a_row(lake, table, sql, shown):
    before = table.describe(), contents(lake, T)
    with pytest.raises(ConstraintViolated, match=shown):
        lake.sql(sql)
    assert (table.describe(), contents(lake, T)) == before


def test_constraints_come_and_go(lake, table):
    with pytest.raises(AlreadyExists):
        lake.sql(f"ALTER TABLE {T} ADD CONSTRAINT SANE CHECK (true)")
    for expression in ["nope > 0", "id > (SELECT 1)", "sum(id) > 0"]:
        with pytest.raises(InvalidInput):
            lake.sql(f"ALTER TABLE {T} ADD CHECK ({expression})")
    lake.sql(f"ALTER TABLE {T} DROP CONSTRAINT sane, DROP PRIMARY KEY, ALTER id DROP NOT NULL")
    lake.sql(f"INSERT INTO {T} (amount) VALUES (-1); ALTER TABLE {T} DROP CONSTRAINT IF EXISTS sane")
    with pytest.raises(NotFound):
        lake.sql(f"ALTER TABLE {T} DROP CONSTRAINT sane")
    assert [rule.name for rule in table.describe().constraints] == ["code_unique"]


def test_keys_do_not_bind_and_check_verifies_everything(lake, table):
    assert lake.check(T).ok and command(lake, "check", T)
    lake.sql(f"INSERT INTO {T} VALUES (1, 1, 'x', 'wed'), (7, 1, 'x', 'wed'), (8, 1, 'x', 'wed')")
    put(lake, T, "day=mon/raw", parquet(amount=[-1.0]))
    found = command_json(lake, "check", T, status=1)["constraints"]
    assert {finding["name"]: finding["violations"] for finding in found} == {
        "id_not_null": 1,
        "id_primary_key": 3,
        "code_unique": 3,
        "sane": 1,
    }
    assert found[-1]["example"] == {"amount": "-1.0", "day": "'mon'", "id": None, "code": None}
    assert lake.check(f"{T}@v2").ok
    # A bad row that a mount let in stands in the way of no other row's change, nor of its own removal.
    lake.sql(f"UPDATE {T} SET amount = 2 WHERE id = 1; DELETE FROM {T} WHERE id IS NULL")


def test_publish_is_bound(lake, table):
    lake.clone(T, "d.s.c")
    put(lake, "d.s.c", "day=never/f", parquet(id=[9], amount=[1.0]))
    with pytest.raises(ConstraintViolated, match=r"sane.*id = 9"):
        lake.publish("d.s.c")
    assert table.describe().version == 2
    lake.sql("UPDATE d.s.c SET day = 'wed' WHERE id = 9")
    lake.publish("d.s.c")
    assert table.describe().rows == 3


def test_run_is_bound(lake, table, tmp_path):
    (tmp_path / "bad").write_bytes(parquet(id=[None, 4], amount=[7.5, 1.0]))
    (tmp_path / "good").write_bytes(parquet(id=[4]))
    failed = command(lake, "run", "--", "cp", tmp_path / "bad", "{root}/a/b/t/day=mon/", status=1)
    assert "id = NULL, amount = 7.5" in failed.stderr and table.describe().version == 2
    command(lake, "run", "--", "cp", tmp_path / "good", "{root}/a/b/t/day=mon/")
    assert table.describe().rows == 3


def test_constraint_binds_after_its_column_has_left_the_files(lake):
    import_files(lake, T, {"f": parquet(id=[1])})
    lake.sql(f"ALTER TABLE {T} ALTER id SET NOT NULL; CREATE TABLE d.s.c CLONE {T}")
    put(lake, "d.s.c", "f", parquet(other=[1]))
    with pytest.raises(ConstraintViolated, match="id = NULL"):
        lake.publish("d.s.c")


def test_row_written_during_the_check_is_checked_too(lake, table, monkeypatch):
    """The head is written just after it is sealed, and again, in place, just after it is checked."""
    require_met, write, steps = constraints.require_met, lake.engine.write, ["good", "bad"]

    def seal(txn):
        history.capture(txn, namespace.find_table(txn, ("a", "b", "t")))

    def writing(work, *view):
        result = write(work, *view)
        if work is seal and "good" in steps:
            put(lake, T, steps.pop(0), parquet(id=[5]))
        return result

    def checking(*question):
        require_met(*question)
        if steps:
            put(lake, T, steps.pop(), parquet(amount=[1.0]))

    def work(txn, checks):
        item = namespace.find_table(txn, ("a", "b", "t"))
        checks.admit(T, item.metadata, None, item.head)

    monkeypatch.setattr(lake.engine, "write", writing)
    monkeypatch.setattr(constraints, "require_met", checking)
    with pytest.raises(ConstraintViolated):
        gate.land(lake.engine, seal, work)


def metadata(found):
    return found.columns, found.partition_columns, found.constraints, found.properties, found.comment


@pytest.mark.parametrize(("changed", "other"), [(T, "d.s.c"), ("d.s.c", T)])
@pytest.mark.parametrize("kind", ["SHALLOW", "DEEP"])
def test_clone_has_all_metadata_and_each_side_changes_alone(lake, table, kind, changed, other):
    original = metadata(table.describe())
    lake.sql(f"CREATE TABLE d.s.c {kind} CLONE {T}")
    assert metadata(lake.describe("d.s.c")) == original
    lake.sql(
        f"""ALTER TABLE {changed} ADD COLUMNS (x INT, y TEXT), DROP CONSTRAINT sane;
        ALTER TABLE {changed} SET TBLPROPERTIES (team = 'ml');
        COMMENT ON TABLE {changed} IS NULL; COMMENT ON COLUMN {changed}.id IS 'other'"""
    )
    now = lake.describe(changed)
    assert [column.name for column in now.columns] == ["id", "amount", "code", "day", "x", "y"]
    assert (now.columns[0].comment, now.comment, now.properties) == ("other", None, {"team": "ml"})
    assert metadata(lake.describe(other)) == metadata(lake.describe(f"{changed}@v1")) == original
