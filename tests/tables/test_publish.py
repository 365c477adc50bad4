"""Write, audit, publish."""

import random
from contextlib import suppress

import pytest
import synthetic
from lakes import change_at_random, command, contents, import_files, put, remove, tables_under

from clonefs.catalog import nodes
from clonefs.errors import AlreadyExists, Conflict, InvalidInput, NotFound


@pytest.fixture
def lake(any_lake):
    for name in "abc":
        import_files(any_lake, f"prod.s.{name}", {"d/one": b"1", "two": b"2"})
    any_lake.clone("prod.s", "dev.s")
    return any_lake


def test_a_schema_is_published_at_once_and_can_be_published_again(lake):
    for round_, changed in enumerate([{"prod.s.a": 2, "prod.s.b": 2}, {"prod.s.a": 3, "prod.s.b": 3}]):
        for step in range(2):
            put(lake, "dev.s.a", f"d/new{round_}{step}", b"new")
            lake.commit("dev.s.a")
        put(lake, "dev.s.b", "two", bytes([round_]))
        assert tables_under(lake, "prod.s") != tables_under(lake, "dev.s")
        landed = lake.publish("dev.s", message="audited")
        assert landed.versions == changed
        assert {lake.log(name)[0].transaction for name in changed} == {landed.transaction}
        assert tables_under(lake, "prod.s") == tables_under(lake, "dev.s")
    assert lake.publish("dev.s").versions == {}


def test_new_and_dropped_tables_and_metadata_are_published_and_can_be_undone(lake):
    before = tables_under(lake, "prod.s")
    import_files(lake, "dev.s.d", {"f": b"f"})
    lake.drop("dev.s.c")
    lake.set("dev.s.a", comment="checked")
    landed = lake.publish("dev.s")
    assert tables_under(lake, "prod.s") == tables_under(lake, "dev.s")
    assert lake.describe("prod.s.a").comment == "checked"
    lake.restore(before=landed.transaction)
    assert tables_under(lake, "prod.s") == before


def test_a_base_that_has_moved_on_is_a_conflict_and_nothing_lands(lake):
    put(lake, "dev.s.a", "ours", b"x")
    put(lake, "dev.s.b", "ours", b"x")
    put(lake, "prod.s.b", "theirs", b"y")
    before = tables_under(lake, "prod.s")
    assert "--merge" in command(lake, "publish", "dev.s", status=3).stderr
    assert tables_under(lake, "prod.s") == before
    lake.publish("dev.s", merge=True)
    assert set(contents(lake, "prod.s.b")) == {"d/one", "two", "ours", "theirs"}
    # What the base gained is still not in the clone, and a second publish must not take it away.
    remove(lake, "dev.s.b", "two")
    lake.publish("dev.s")
    assert set(contents(lake, "prod.s.b")) == {"d/one", "ours", "theirs"}


@pytest.mark.parametrize(("ours", "theirs"), [(b"a", b"b"), (None, None), (None, b"b"), (b"a", None)])
def test_a_path_that_both_sides_changed_or_removed_does_not_merge(lake, ours, theirs):
    for name, data in (("dev.s.a", ours), ("prod.s.a", theirs)):
        put(lake, name, "two", data) if data else remove(lake, name, "two")
    with pytest.raises(Conflict, match="both sides"):
        lake.publish("dev.s.a", merge=True)


def test_a_rename_in_the_cloned_schema_is_published(lake):
    lake.rename("dev.s.a", "dev.s.z")
    put(lake, "dev.s.z", "new", b"x")
    put(lake, "dev.s.b", "mark", b"b")
    lake.swap("dev.s.b", "dev.s.c")
    lake.clone("prod.s.b", "dev.s.b_backup")
    lake.publish("dev.s")
    assert tables_under(lake, "prod.s") == tables_under(lake, "dev.s")


def test_only_a_clone_with_a_base_is_published(lake):
    with pytest.raises(InvalidInput, match="not a clone"):
        lake.publish("prod.s.a")
    lake.drop("prod.s.a")
    with pytest.raises(NotFound, match="has been dropped"):
        lake.publish("dev.s.a")


def test_the_cost_follows_the_changes(make_volume, monkeypatch):
    lake, loads, load = make_volume(check=False), [], nodes.load
    synthetic.fill(lake, "db.s.t", 20_000)
    lake.clone("db.s.t", "db.s.c")
    put(lake, "db.s.c", "ours", b"x")
    put(lake, "db.s.t", "theirs", b"y")
    monkeypatch.setattr(nodes, "load", lambda snap, node: loads.append(node) or load(snap, node))
    lake.publish("db.s.c", merge=True)
    assert lake.describe("db.s.t").files == 20_002
    assert 0 < len(set(loads)) < 20


def test_a_publish_that_was_undone_can_be_made_again(lake):
    put(lake, "dev.s.a", "new", b"new")
    lake.rename("dev.s.b", "dev.s.renamed")
    import_files(lake, "dev.s.added", {"f": b"f"})
    lake.drop("dev.s.c")
    before, audited = tables_under(lake, "prod.s"), tables_under(lake, "dev.s")
    lake.restore(before=lake.publish("dev.s").transaction)
    assert tables_under(lake, "prod.s") == before
    lake.publish("dev.s")
    assert tables_under(lake, "prod.s") == audited


def test_a_mended_clone_brings_its_undone_merge_along(lake):
    put(lake, "dev.s.a", "ours", b"o")
    put(lake, "prod.s.a", "theirs", b"t")
    lake.restore(before=lake.publish("dev.s", merge=True).transaction)
    put(lake, "dev.s.a", "mended", b"m")
    with pytest.raises(Conflict):
        lake.publish("dev.s")
    lake.publish("dev.s", merge=True)
    assert contents(lake, "prod.s.a") == contents(lake, "dev.s.a") | {"theirs": b"t"}


def test_undoing_the_undoing_leaves_nothing_to_publish(lake):
    remove(lake, "dev.s.a", "two")
    undoing = lake.restore(before=lake.publish("dev.s").transaction)
    lake.restore(before=undoing.transaction)
    assert lake.publish("dev.s").versions == {}


@pytest.mark.parametrize("undoings", [0, 2])
def test_a_drop_is_published_once(lake, undoings):
    lake.drop("dev.s.c")
    transaction = lake.publish("dev.s").transaction
    for _ in range(undoings):
        transaction = lake.restore(before=transaction).transaction
    lake.undrop("prod.s.c")
    assert lake.publish("dev.s").versions == {}


def test_a_table_whose_clone_was_dropped_twice_is_dropped_once(lake):
    lake.drop("dev.s.a")
    put(lake, "prod.s.a", "later", b"x")
    lake.clone("prod.s.a", "dev.s.a")
    lake.drop("dev.s.a")
    assert lake.publish("dev.s").versions == {"prod.s.a": None}
    assert lake.fsck().problems == []


def test_a_clone_that_expires_does_not_take_its_base_along_and_is_still_a_clone_when_undropped(lake):
    put(lake, "dev.s.a", "new", b"x")
    lake.set("dev.s.a", expires="1d")
    lake.clock.advance(days=2)
    assert lake.publish("dev.s").versions == {}
    lake.undrop("dev.s.a")
    assert lake.publish("dev.s").versions == {"prod.s.a": 2}


LOSSES = {
    "moved": lambda lake: lake.rename("prod.s.a", "prod.attic.a"),
    "dropped": lambda lake: lake.drop("prod.s.a"),
    "collected": lambda lake: (lake.drop("prod.s.a"), lake.clock.advance(days=8), lake.gc()),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_table_that_the_base_has_lost_is_put_back_only_under_a_new_name(lake, loss):
    LOSSES[loss](lake)
    put(lake, "dev.s.b", "new", b"x")
    assert lake.publish("dev.s").versions == {"prod.s.b": 2}
    put(lake, "dev.s.a", "new", b"x")
    with pytest.raises(Conflict, match="rename the clone"):
        lake.publish("dev.s", merge=True)
    assert set(tables_under(lake, "prod.s")) == {"b", "c"}
    lake.rename("dev.s.a", "dev.s.again")
    lake.publish("dev.s")
    assert tables_under(lake, "prod.s") == tables_under(lake, "dev.s")


def test_a_schema_that_the_base_has_dropped_does_not_hold_up_the_others(lake):
    import_files(lake, "prod.old.t", {"f": b"f"})
    lake.clone("prod", "wap")
    lake.drop("prod.old", recursive=True)
    put(lake, "wap.s.a", "new", b"x")
    assert lake.publish("wap").versions == {"prod.s.a": 2}


def test_a_drop_is_published_though_its_retention_has_passed(lake):
    lake.drop("dev.s.a")
    lake.clock.advance(days=8)
    lake.gc()
    assert lake.publish("dev.s").versions == {"prod.s.a": None}
    lake.clock.advance(days=8)
    lake.gc()
    assert [table.name for table in lake.du("dev").tables] == ["dev.s.b", "dev.s.c"]


def test_the_command_names_the_tables_of_a_renamed_schema_and_then_the_drops(lake):
    lake.clone("prod", "wap")
    lake.rename("wap.s", "wap.t")
    lake.drop("wap.t.a")
    said = command(lake, "publish", "wap").stdout
    assert said.startswith("Published prod.t.b@v1, prod.t.c@v1, the drop of prod.t.a in")


def test_a_clone_that_was_replaced_has_nothing_to_publish(lake):
    lake.drop("prod.s.a")
    lake.clone("prod.s", "dev.s", replace=True)
    lake.undrop("prod.s.a")
    assert lake.publish("dev.s").versions == {}


@pytest.mark.parametrize("seed", range(4))
def test_a_database_ends_up_as_its_clone_whatever_was_done_to_the_names(make_volume, seed):
    lake, chance = make_volume("other"), random.Random(seed)
    schemas = ["dev.s", "dev.t", "dev.u"]
    tables = [f"{schema}.{name}" for schema in schemas for name in "ab"]
    for name in tables[:4]:
        import_files(lake, name.replace("dev", "prod"), {"f": name.encode()})
    lake.clone("prod", "dev")
    for _ in range(8):
        for _ in range(5):
            with suppress(NotFound, AlreadyExists):
                change_at_random(lake, chance, schemas, tables)
        before, landed = tables_under(lake, "prod"), lake.publish("dev")
        assert tables_under(lake, "prod") == tables_under(lake, "dev")
        if landed.versions and chance.choice([True, False]):
            lake.restore(before=landed.transaction)
            assert tables_under(lake, "prod") == before
            lake.publish("dev")
            assert tables_under(lake, "prod") == tables_under(lake, "dev")


def test_a_drop_is_published_past_retention_though_the_table_had_changed_schema(lake):
    import_files(lake, "prod.z.other", {"f": b"3"})
    lake.clone("prod", "audit")
    put(lake, "audit.s.a", "own", b"four")
    lake.tag("audit.s.a", "mine")
    lake.rename("audit.s.a", "audit.z.a")
    lake.drop("audit.z.a")
    lake.clock.advance(days=8)
    assert lake.gc(dry_run=True).bytes_freed == lake.gc().bytes_freed == 4
    lake.publish("audit")
    assert list(tables_under(lake, "prod.s")) == ["b", "c"]
