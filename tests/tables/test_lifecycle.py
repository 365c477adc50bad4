import pytest
from lakes import command, contents, import_files, put, stored_objects

from clonefs.errors import AlreadyExists, InvalidInput, NotEmpty, NotFound, WrongLevel

TABLE = "prod.s.t"


def names(lake, **options):
    return [table.name for table in lake.ls(**options)]


@pytest.fixture
def two(lake):
    import_files(lake, TABLE, {"f": b"one"})
    import_files(lake, "stage.s.t", {"f": b"two"})
    return lake


def test_rename_takes_history_tags_and_clones_along(two):
    two.tag(TABLE, "first")
    two.clone(TABLE, "dev.s.clone")
    put(two, TABLE, "f", b"later")
    two.rename(TABLE, "new.place.u")
    two.rename("new.place", "new.s")
    two.rename("new", "prod2")
    assert (contents(two, "prod2.s.u"), contents(two, "prod2.s.u@first")) == ({"f": b"later"}, {"f": b"one"})
    assert [(t.name, t.parent) for t in two.ls()][:2] == [("dev.s.clone", "prod2.s.u"), ("prod2.s.u", None)]
    for new, error in (("stage.s.t", AlreadyExists), ("stage.u", WrongLevel), ("a.b.c@v1", InvalidInput)):
        with pytest.raises(error):
            two.rename("prod2.s.u", new)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_swap_exchanges_two_names(two, depth):
    two.swap(".".join(TABLE.split(".")[:depth]), ".".join(["stage", "s", "t"][:depth]))
    assert (contents(two, TABLE), contents(two, "stage.s.t@v1")) == ({"f": b"two"}, {"f": b"one"})
    with pytest.raises(WrongLevel):
        two.swap(TABLE, "stage.s")
    with pytest.raises(NotFound):
        two.swap(TABLE, "stage.s.missing")


def test_undrop_brings_back_the_head_with_its_history_until_retention_ends(two):
    two.tag(TABLE, "first")
    put(two, TABLE, "g", b"in no version yet")
    head = contents(two, TABLE)
    two.drop(TABLE)
    with pytest.raises(NotFound, match="clonefs undrop"):
        two.describe(TABLE)
    two.clock.advance(days=6.9)
    two.gc()
    assert [(t.name, t.files) for t in two.ls(dropped=True)] == [(TABLE, 2)]
    two.undrop(TABLE)
    two.clock.advance(days=30)
    two.gc()
    assert (contents(two, TABLE), contents(two, f"{TABLE}@first")) == (head, {"f": b"one"})
    two.drop(TABLE)
    two.clock.advance(days=7.1)
    assert names(two, dropped=True) == []
    with pytest.raises(NotFound, match="retention of 7d has passed"):
        two.undrop(TABLE)
    two.gc()
    assert list(stored_objects(two).values()) == [3]


def test_tables_dropped_under_one_name_come_back_newest_first(two):
    two.drop(TABLE)
    import_files(two, TABLE, {"f": b"second"})
    two.drop(TABLE)
    two.undrop(TABLE)
    with pytest.raises(AlreadyExists, match="--as"):
        two.undrop(TABLE)
    two.undrop(TABLE, "old.s.t")
    assert (contents(two, TABLE), contents(two, "old.s.t")) == ({"f": b"second"}, {"f": b"one"})


def test_a_dropped_database_comes_back_with_what_went_with_it_or_table_by_table(two):
    for name in ("prod.s.earlier", "prod.other.u"):
        two.clone(TABLE, name)
    two.drop("prod.s.earlier")
    with pytest.raises(NotEmpty, match="-r"):
        two.drop("prod")
    two.drop("prod", recursive=True)
    two.undrop("prod")
    assert names(two) == ["prod.other.u", TABLE, "stage.s.t"]
    two.drop("prod", recursive=True)
    two.undrop(TABLE)
    assert names(two) == [TABLE, "stage.s.t"]
    two.undrop("prod.other")
    assert contents(two, "prod.other.u") == {"f": b"one"}


def test_a_table_with_a_longer_retention_outlasts_its_dropped_schema(two):
    two.set(TABLE, retention="30d")
    two.clone(TABLE, "prod.s.short")
    two.set("prod.s.short", retention=None)
    two.drop("prod", recursive=True)
    two.clock.advance(days=20)
    two.gc()
    two.undrop("prod")
    assert (names(two), contents(two, TABLE)) == ([TABLE, "stage.s.t"], {"f": b"one"})


def test_the_commands(lake, two):
    command(lake, "swap", TABLE, "stage.s.t")
    command(lake, "rename", "stage", "old")
    command(lake, "drop", "-r", "old")
    assert "old.s.t" in command(lake, "ls", "--dropped").stdout
    command(lake, "undrop", "old.s.t", "--as", "prod.s.previous")
    assert [contents(lake, name)["f"] for name in names(lake)] == [b"one", b"two"]


def test_a_schema_that_is_undropped_into_another_database_follows_its_retention(lake):
    for data in (b"old", b"new"):
        import_files(lake, "dev.s.t", {"f": data}, replace=True)
    import_files(lake, "vault.z.t", {"f": b"1"})
    lake.set("vault", retention="30d")
    lake.drop("dev.s", recursive=True)
    lake.undrop("dev.s", "vault.s")
    lake.clock.advance(days=8)
    lake.gc()
    assert contents(lake, "vault.s.t@v1") == {"f": b"old"}
