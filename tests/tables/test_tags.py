"""The tag of a schema or database keeps its meaning, whatever happens to the tables in it."""

import pytest
from instants import now
from lakes import contents, import_files, parquet

from clonefs.errors import AlreadyExists, Refused
from clonefs.filesystem import ClonefsFileSystem


def load(lake, *names):
    for name in names:
        import_files(lake, name, {"f": name.encode()})


def held(lake, name, as_of=None):
    """What a clone of it gets, by the tables' own names."""
    copy = lake.clone(name, ".".join(["copy", *name.split("@")[0].split(".")[1:]]), as_of)
    found = {table.name.split(".")[-1]: contents(lake, table.name)["f"] for table in lake.ls(copy.name)}
    lake.drop("copy", recursive=True)
    return found


def test_weekly_swaps_take_no_table_from_an_older_tag(lake):
    load(lake, "prod.s.t", "stage.s.t")
    lake.tag("prod", "first")
    for _ in range(6):
        lake.swap("prod.s.t", "stage.s.t")
        lake.clock.advance(days=8)
        lake.gc()
        assert held(lake, "prod@first") == {"t": b"prod.s.t"}


def test_a_table_stays_in_two_tags_of_one_name(lake):
    load(lake, "stage.s.t")
    lake.tag("stage", "q1")
    lake.rename("stage.s.t", "prod.s.t")
    lake.tag("prod", "q1")
    for old, new in ("tu", "uv", "vw"):
        lake.clock.advance(days=8)
        lake.rename(f"prod.s.{old}", f"prod.s.{new}")
    assert held(lake, "stage@q1") == held(lake, "prod@q1") == {"t": b"stage.s.t"}


@pytest.mark.parametrize(("old", "new"), [("prod.s.t", "dev.s.t"), ("prod.s", "dev.s")])
def test_deleting_a_tag_spares_what_another_of_that_name_stands_for(lake, old, new):
    load(lake, "prod.s.t", "dev.own.u")
    lake.tag("prod", "q1")
    lake.rename(old, new)
    lake.tag("dev", "q1")
    assert lake.tag("dev", "q1", delete=True) == 1
    for part in ("dev", "dev.s", "dev.s.t"):
        with pytest.raises(Refused, match="as part of prod@q1"):
            lake.tag(part, "q1", delete=True)
    assert held(lake, "prod@q1") == {"t": b"prod.s.t"}
    assert lake.tag("prod", "q1", delete=True) == 1


def test_deleting_a_tag_below_a_database_reaches_what_has_left_its_schemas(lake):
    load(lake, "prod.s.t", "prod.s.u")
    lake.tag("prod.s", "q1")
    lake.rename("prod.s.t", "dev.s.t")
    assert lake.tag("prod", "q1", delete=True) == 2
    assert lake.describe("dev.s.t").tags == {}


def test_tagging_a_database_again_takes_no_table_from_a_schema_that_has_joined_it(lake):
    load(lake, "prod.s.t", "dev.z.kept", "dev.z.dropped")
    lake.tag("prod", "q1")
    lake.tag("dev.z", "q1")
    lake.drop("dev.z.dropped")
    lake.rename("dev.z", "prod.z")
    with pytest.raises(AlreadyExists, match="on other tables"):
        lake.tag("prod", "q1")
    assert list(held(lake, "prod.z@q1")) == ["dropped", "kept"]


def test_a_tag_gains_tables_only_if_it_is_given_again_itself(lake):
    load(lake, "prod.s.t")
    lake.tag("prod", "q1")
    load(lake, "prod.s.later")
    with pytest.raises(AlreadyExists, match="would change prod@q1"):
        lake.tag("prod.s", "q1")
    assert lake.tag("prod", "q1") == 2


def test_a_table_that_a_purge_took_from_a_tag_does_not_return_with_later_files(lake):
    load(lake, "prod.s.t", "prod.s.u")
    lake.tag("prod", "q1")
    import_files(lake, "prod.s.t", {"f": b"later"}, replace=True)
    lake.purge("prod.s.t", history=True)
    lake.rename("prod.s.t", "dev.s.t")
    with pytest.raises(AlreadyExists, match="would change prod@q1"):
        lake.tag("dev", "q1")
    assert list(held(lake, "prod@q1")) == ["u"]


def test_a_schema_that_a_tag_brings_back_has_its_own_tags_whole(lake):
    load(lake, "prod.s.kept", "prod.s.dropped")
    lake.tag("prod.s", "early")
    lake.drop("prod.s.dropped")
    lake.tag("prod", "late")
    lake.drop("prod.s", recursive=True)
    lake.clock.advance(days=8)
    lake.gc()
    lake.restore("prod@late")
    assert list(held(lake, "prod.s@early")) == ["dropped", "kept"]


@pytest.mark.parametrize("how", ["mkdir", "undrop"])
def test_a_removed_table_that_returns_does_not_hide_the_one_that_had_its_name(lake, how):
    load(lake, "prod.s.older", "prod.s.t")
    files = ClonefsFileSystem(lake)
    files.rm("prod/s/t", recursive=True)
    lake.rename("prod.s.older", "prod.s.t")
    instant = now(lake)
    lake.tag("prod", "q1")
    lake.rename("prod.s.t", "prod.s.older")
    files.mkdir("prod/s/t") if how == "mkdir" else lake.undrop("prod.s.t")
    assert held(lake, "prod@q1") == held(lake, "prod", instant) == {"t": b"prod.s.older"}


def test_a_removed_table_that_is_undropped_was_absent_meanwhile(lake):
    load(lake, "prod.s.t", "prod.s.u")
    ClonefsFileSystem(lake).rm("prod/s/t", recursive=True)
    instant = now(lake)
    lake.undrop("prod.s.t")
    assert list(held(lake, "prod", instant)) == ["u"]


def test_a_dropped_snapshot_is_restored_with_its_schema(lake):
    load(lake, "prod.s.t")
    lake.clone("prod.s.t", "prod.s.frozen", read_only=True)
    lake.tag("prod", "q1")
    lake.drop("prod.s.frozen")
    lake.clock.advance(days=8)
    lake.gc()
    lake.restore("prod@q1")
    assert held(lake, "prod") == {"t": b"prod.s.t", "frozen": b"prod.s.t"}


def test_a_purge_of_history_keeps_the_schema_through_which_a_tag_finds_a_live_table(lake):
    load(lake, "prod.s.t")
    lake.tag("prod", "q1")
    lake.rename("prod.s.t", "prod.z.t")
    lake.rename("prod.s", "scratch.s")
    lake.drop("scratch.s")
    lake.purge("scratch", history=True)
    assert held(lake, "prod@q1") == {"t": b"prod.s.t"}


@pytest.mark.parametrize(("old", "new"), [("prod.s.t", "dev.s.t"), ("prod.s", "dev.s")])
@pytest.mark.parametrize("past", ["tag", "instant", "none"])
def test_a_purge_of_rows_follows_a_table_that_the_past_of_its_name_still_shows(lake, old, new, past):
    import_files(lake, "prod.s.t", {"f": parquet(customer=[1, 42])})
    import_files(lake, "prod.z.other", {"f": parquet(customer=[2])})
    if past == "tag":
        lake.tag("prod", "q1")
    lake.rename(old, new)
    lake.clock.advance(days=1 if past == "instant" else 8)
    assert lake.purge("prod", where="customer = 42").survivors == []
    assert lake.describe("dev.s.t").rows == (2 if past == "none" else 1)
