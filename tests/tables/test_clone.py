import os
import sys
from datetime import timedelta

import pytest
from catalog_work import catalog_rows
from instants import now
from lakes import (
    CLONEFS,
    command,
    command_json,
    contents,
    import_files,
    parquet,
    put,
    stored_objects,
    tables_under,
)

from clonefs.errors import AlreadyExists, InvalidInput, NotFound, ReadOnly, Refused, WrongLevel

ORDERS = "prod.silver.orders"


@pytest.fixture
def prod(any_lake):
    for name in ("silver.a", "silver.b.parquet", "gold.c"):
        import_files(any_lake, f"prod.{name}", {"f": name.encode()})
    return any_lake


def test_a_database_is_cloned_in_one_transaction_and_then_goes_its_own_way(prod):
    put(prod, "prod.gold.c", "unversioned", b"x")
    prod.set("prod.gold", comment="marts", retention="30d")
    before, stored = tables_under(prod, "prod"), stored_objects(prod)
    prod.clone("prod", "dev")
    assert (tables_under(prod, "dev"), stored_objects(prod)) == (before, stored)
    assert len({version.transaction for version in prod.log("dev")}) == 1
    gold = prod.describe("dev.gold")
    assert (gold.kind, gold.comment, gold.retention_seconds) == ("schema", "marts", 30 * 86400)
    put(prod, "dev.silver.a", "f", b"changed")
    prod.drop("dev.gold", recursive=True)
    assert tables_under(prod, "prod") == before


def test_a_schema_as_of_an_instant_has_the_tables_of_that_instant(prod):
    import_files(prod, "prod.silver.a_next", {"f": b"next"})
    import_files(prod, "prod.silver.remade", {"f": b"old"})
    then, instant = tables_under(prod, "prod.silver"), now(prod)
    import_files(prod, "prod.silver.younger", {"f": b"1"})
    put(prod, "prod.silver.b.parquet", "f", b"changed")
    prod.drop("prod.silver.a")
    prod.rename("prod.silver.a_next", "prod.silver.a")
    prod.drop("prod.silver.remade")
    import_files(prod, "prod.silver.remade", {"f": b"new"})
    prod.clone("prod.silver", "dev.then", as_of=instant)
    assert tables_under(prod, "dev.then") == then


def test_a_clone_as_of_before_a_schema_change_has_the_columns_of_that_time(lake):
    import_files(lake, ORDERS, {"a": parquet(id=[1])})
    lake.set(ORDERS, comment="then")
    instant = now(lake)
    import_files(lake, ORDERS, {"day=1/a": parquet(id=["1"], extra=[2.0])}, replace=True)
    lake.set(ORDERS, comment="now")
    old = lake.clone(ORDERS, "dev.me.orders", as_of=instant).describe()
    assert ([(c.name, c.type) for c in old.columns], old.comment) == ([("id", "int64")], "then")
    assert (old.base.name, old.base.version, old.partition_columns) == (ORDERS, 2, [])


def test_a_clone_inherits_metadata_but_not_history_tags_expiry_or_protection(lake, orders):
    lake.set(ORDERS, comment="c", team="finance", expires="1d")
    lake.set(ORDERS, protected=True)
    lake.tag(ORDERS, "q1")
    clone = lake.clone(ORDERS, "dev.me.orders", owner=4242)
    found = clone.describe()
    assert (found.kind, found.comment, found.properties, found.owner) == (
        "clone",
        "c",
        {"team": "finance"},
        "4242",
    )
    assert (found.tags, found.expires, found.protected, len(clone.log())) == ({}, None, False, 1)


def test_replace_continues_each_history_and_drops_what_the_source_lacks(prod):
    prod.clone("prod.silver", "dev.s")
    put(prod, "dev.s.a", "f", b"my work")
    import_files(prod, "dev.s.mine", {"f": b"1"})
    import_files(prod, "prod.silver.new", {"f": b"2"})
    with pytest.raises(AlreadyExists, match="--replace"):
        prod.clone("prod.silver", "dev.s")
    prod.clone("prod.silver", "dev.s", replace=True)
    assert tables_under(prod, "dev.s") == tables_under(prod, "prod.silver")
    assert contents(prod, "dev.s.a@v2") == {"f": b"my work"}
    assert [table.name for table in prod.ls(dropped=True)] == ["dev.s.mine"]


def test_a_refused_table_leaves_the_whole_clone_unmade(prod):
    prod.clone("prod", "dev")
    put(prod, "prod.gold.c", "f", b"changed")
    prod.set("dev.silver.b.parquet", protected=True)
    before = prod.log("dev")
    with pytest.raises(Refused, match=r"dev\.silver\.b\.parquet: it is protected"):
        prod.clone("prod", "dev", replace=True)
    assert prod.log("dev") == before


def test_a_snapshot_cannot_change_and_outlives_retention(lake, orders):
    files = contents(lake, ORDERS)
    lake.clone("prod", "q1", read_only=True)
    snapshot = "q1.silver.orders"
    for change in (
        lambda: put(lake, snapshot, "x", b"1"),
        lambda: import_files(lake, snapshot, {"x": b"1"}, replace=True),
        lambda: lake.restore(f"{snapshot}@v1"),
    ):
        with pytest.raises(ReadOnly, match="snapshot"):
            change()
    lake.drop("prod", recursive=True)
    lake.clock.advance(days=400)
    lake.gc()
    assert (contents(lake, snapshot), lake.describe(snapshot).kind) == (files, "snapshot")
    put(lake, lake.clone(snapshot, "dev.me.thawed").name, "x", b"1")


@pytest.mark.parametrize(("source", "clone"), [(ORDERS, "dev.silver.orders"), ("prod", "dev")])
def test_an_expired_clone_is_dropped_and_can_be_undropped_within_retention(lake, orders, source, clone):
    lake.clone(source, clone, expires=timedelta(days=1))
    put(lake, "dev.silver.orders", "mine", b"work")
    files = contents(lake, "dev.silver.orders")
    lake.clock.advance(hours=23)
    assert len(lake.ls()) == 2
    lake.clock.advance(hours=2)
    assert [table.name for table in lake.ls()] == [ORDERS]
    lake.clock.advance(days=6)
    lake.gc()
    assert lake.undrop(clone).describe().expires is None
    assert contents(lake, "dev.silver.orders") == files


def test_bad_clones_are_refused_and_make_no_parents(lake, orders):
    for source, destination, options, error, words in [
        (ORDERS, "dev.me", {}, WrongLevel, "database.schema.table"),
        ("prod", "dev.me", {}, WrongLevel, "is a database"),
        ("prod.silver@v1", "dev.me", {}, InvalidInput, "no version numbers"),
        ("prod.silver@nope", "dev.me", {}, NotFound, "no table"),
        (ORDERS, "dev.me.t@v1", {}, InvalidInput, "Leave out"),
        (ORDERS, "dev.me.t", {"expires": "2020-01-01"}, InvalidInput, "already passed"),
        (ORDERS, "dev.me.t", {"owner": "no-such-user"}, InvalidInput, "no user"),
        (ORDERS, "dev.me.t", {"as_of": "8d ago"}, NotFound, "retention is 7d"),
    ]:
        with pytest.raises(error, match=words):
            lake.clone(source, destination, **options)
    with pytest.raises(NotFound):
        lake.describe("dev")


def test_the_work_of_a_clone_grows_with_its_tables_and_no_faster(lake):
    import_files(lake, "small.s.t0", {"f": b"1"})
    for number in range(1, 10):
        lake.clone("small.s.t0", f"small.s.t{number}")
    for number in range(10):
        lake.clone("small.s", f"large.s{number}")
    small = catalog_rows(lambda: lake.clone("small", "small2"))
    assert catalog_rows(lambda: lake.clone("large", "large2")) <= 10 * small


JOB = """
import subprocess, sys
write = "for t in a z; do echo $0 > $CLONEFS_ROOT/prod/s/$t/n; done"
for number in range(1, 5):
    subprocess.run([*sys.argv[1:], "run", "--", "sh", "-c", write, str(number)], check=True)
"""


def test_a_clone_has_both_changes_of_a_run_or_neither(lake):
    for name in "amz":
        import_files(lake, f"prod.s.{name}", {"n": b"0\n"})
    job = os.spawnl(
        os.P_NOWAIT, sys.executable, sys.executable, "-c", JOB, CLONEFS, "--volume", lake.directory
    )
    seen = set()
    while not (ended := os.waitpid(job, os.WNOHANG))[0]:
        lake.clone("prod", "dev", replace=True)
        seen.add((contents(lake, "dev.s.a")["n"], contents(lake, "dev.s.z")["n"]))
    assert ended[1] == 0
    assert len(seen) >= 4
    assert all(first == last for first, last in seen)


def test_the_command_takes_every_option(lake, orders):
    instant = now(lake)
    put(lake, ORDERS, "later", b"1")
    flags = ["--as-of", instant.isoformat(), "--read-only", "--expires", "90m", "--owner", "nobody"]
    made = command_json(lake, "clone", ORDERS, "dev.me.orders", *flags)
    assert (made["kind"], made["owner"], made["files"], made["rows"]) == ("snapshot", "nobody", 3, 300)
    assert 89 < (lake.describe("dev.me.orders").expires - instant) / timedelta(minutes=1) < 92
    assert "--replace" in command(lake, "clone", ORDERS, "dev.me.orders", status=1).stderr
