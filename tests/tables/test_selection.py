"""A schema or database as of an instant has the names of that instant."""

import random
import stat
from contextlib import suppress

import pytest
from instants import now
from lakes import change_at_random, command, contents, import_files, put, tables_under

from clonefs.catalog import items
from clonefs.errors import AlreadyExists, NotFound
from clonefs.tables import namespace, paths, permissions


def shuffled(lake, seed):
    """Change names at random. Returns instants, each with what `prod` held."""
    chance = random.Random(seed)
    schemas = ["prod.s", "prod.t", "other.s"]
    tables = [f"{schema}.{name}" for schema in schemas for name in "ab"]
    for name in tables[::2]:
        import_files(lake, name, {"f": name.encode()})
    states = []
    while len(states) < 20:
        with suppress(NotFound, AlreadyExists):
            change_at_random(
                lake, chance, schemas, tables, lambda: lake.undrop(chance.choice(tables + schemas))
            )
            states.append((now(lake), tables_under(lake, "prod")))
    return [(instant, state) for instant, state in states if state]


@pytest.mark.parametrize("seed", range(6))
def test_any_instant_is_cloned_and_restored_with_the_names_that_it_had(lake, seed):
    states = shuffled(lake, seed)
    for number, (instant, state) in enumerate(states):
        lake.clone("prod", f"copy{number}", as_of=instant)
        assert tables_under(lake, f"copy{number}") == state
        sizes = {f"prod.{name}": len(files["f"]) for name, files in state.items()}
        assert {table.name: table.bytes for table in lake.ls("prod", instant)} == sizes
        assert lake.describe("prod", instant).bytes == sum(sizes.values())
    last = tables_under(lake, "prod"), tables_under(lake, "other")
    for instant, state in states[::3]:
        restoring = lake.restore("prod", as_of=instant)
        assert state.items() <= tables_under(lake, "prod").items()
        lake.restore(before=restoring.transaction)
        assert (tables_under(lake, "prod"), tables_under(lake, "other")) == last


@pytest.mark.parametrize("seed", range(3))
def test_a_tagged_database_stays_as_it_was_past_retention(lake, seed):
    states = shuffled(lake, seed)[::3]
    for number, (instant, state) in enumerate(states):
        assert lake.tag("prod", f"t{number}", as_of=instant) == len(state)
    lake.clock.advance(days=30)
    for table in lake.ls():
        lake.rename(table.name, f"{table.name}_later")
    lake.drop("other", recursive=True)
    lake.clock.advance(days=30)
    assert lake.gc(dry_run=True).bytes_freed == lake.gc().bytes_freed
    for number, (_, state) in enumerate(states):
        lake.clone(f"prod@t{number}", f"copy{number}")
        assert tables_under(lake, f"copy{number}") == state
    for number, (_, state) in enumerate(states):
        lake.restore(f"prod@t{number}")
        assert state.items() <= tables_under(lake, "prod").items()


@pytest.mark.parametrize("end", ["untag", "drop", "purge"])
def test_an_archived_month_keeps_a_table_that_later_months_lack_until_it_goes(lake, end):
    import_files(lake, "prod.s.stays", {"f": b"1"})
    import_files(lake, "prod.old.goes", {"f": b"four"})
    january = tables_under(lake, "prod")
    for month in ("january", "february"):
        lake.clone("prod", "archive", replace=True, read_only=True, deep=True)
        lake.tag("archive", month)
        with suppress(NotFound):
            lake.drop("prod.old", recursive=True)
        lake.clock.advance(days=31)
        lake.gc()
    lake.clone("archive@january", "back", expires="1h")
    assert tables_under(lake, "back") == january
    lake.clock.advance(days=1)
    lake.gc()
    lake.clock.advance(days=8)
    assert lake.gc().bytes_freed == 0
    with pytest.raises(AlreadyExists, match="on other tables"):
        lake.tag("archive", "january")
    if end == "untag":
        assert lake.tag("archive", "january", delete=True) == 2
    elif end == "purge":
        lake.purge("archive", history=True)
    else:
        lake.drop("archive", recursive=True)
        lake.clock.advance(days=8)
    lake.gc()
    assert lake.du().stored_bytes == (1 if end == "drop" else 2)


def test_a_head_that_no_version_holds_is_listed_where_it_was(lake):
    import_files(lake, "prod.s.t", {"f": b"1"})
    put(lake, "prod.s.t", "g", b"2")
    instant = now(lake)
    lake.rename("prod.s.t", "other.s.t")
    assert [(table.name, table.files) for table in lake.ls(as_of=instant)] == [("prod.s.t", 2)]


def test_a_rename_that_was_stored_without_its_time_hides_no_table(lake):
    for name in ("next", "a"):
        import_files(lake, f"prod.s.{name}", {"f": name.encode()})
    instant, then = now(lake), tables_under(lake, "prod")
    lake.drop("prod.s.a")
    lake.rename("prod.s.next", "prod.s.a")
    lake.engine.write(lambda txn: items.update(txn, namespace.find(txn, ("prod", "s", "a")), stays=()))
    lake.clone("prod", "dev", as_of=instant)
    assert tables_under(lake, "dev") == then


def test_a_new_table_that_a_job_has_not_finished_was_not_there_yet(lake):
    import_files(lake, "prod.s.old", {"f": b"1"})
    lake.engine.write(lambda txn: paths.make_directories(txn, ("prod", "s", "new")))
    put(lake, "prod.s.new", "_temporary/0/f", b"1")
    lake.clone("prod", "dev", as_of=now(lake))
    assert list(tables_under(lake, "dev")) == ["s.old"]


def test_a_restore_swaps_tables_back_with_their_history(lake):
    for name in "ab":
        import_files(lake, f"prod.s.{name}", {"f": name.encode()})
    instant = now(lake)
    lake.swap("prod.s.a", "prod.s.b")
    put(lake, "prod.s.a", "f", b"bad")
    restored = lake.restore("prod.s", as_of=instant).tables
    assert [one.renamed_from for one in restored] == ["prod.s.b", None, "prod.s.a", None]
    actions = [(one.table, one.action) for one in restored]
    assert actions == [(f"prod.s.{name}", action) for name in "ab" for action in ("rename", "restore")]
    assert [contents(lake, f"prod.s.b{at}")["f"] for at in ("", "@v1", "@v2")] == [b"b", b"b", b"bad"]


def test_a_restored_table_that_had_been_dropped_is_reported_and_found_at_later_instants(any_lake):
    lake = any_lake
    import_files(lake, "prod.s.t", {"f": b"good"})
    instant = now(lake)
    import_files(lake, "prod.s.t", {"f": b"bad"}, replace=True)
    lake.drop("prod.s.t")
    assert [one.action for one in lake.restore("prod", as_of=instant).tables] == ["undrop", "restore"]
    lake.clone("prod", "dev", as_of=now(lake))
    assert tables_under(lake, "dev") == {"s.t": {"f": b"good"}}


def test_a_listing_of_the_past_heads_its_columns_and_names_bases_as_they_are_called_now(lake):
    for name in "ab":
        import_files(lake, f"prod.s.{name}", {"f": name.encode()})
    lake.clone("prod.s.a", "dev.s.a")
    instant = now(lake).isoformat()
    lake.swap("prod.s.a", "prod.s.b")
    assert contents(lake, lake.describe("dev.s.a").base.name) == {"f": b"a"}
    lake.drop("dev.s.a")
    header, row = command(lake, "ls", "dev", "--as-of", instant).stdout.splitlines()
    assert (header.split()[-1], row.split()[2]) == ("DROPPED", "prod.s.b@v1")
    assert "--dropped lists" in command(lake, "ls", "--dropped", "--as-of", instant, status=1).stderr
    assert "dev had no table as of" in command(lake, "ls", "dev", "--as-of", "1h ago", status=1).stderr


def test_a_table_that_has_moved_behind_a_closed_door_is_not_cloned_or_restored_open(lake):
    def close(txn):
        vault = namespace.find(txn, ("vault",))
        namespace.set_attributes(txn, vault, permissions.with_mode(vault.attributes, 0o700))

    def others_may_enter(name):
        mode = lake.engine.read(lambda snap: namespace.find(snap, tuple(name.split(".")))).attributes.mode
        return bool(mode & stat.S_IXOTH)

    for name in ("prod.s.secret", "prod.s.open", "vault.s.secret"):
        import_files(lake, name, {"f": name.encode()})
    instant = now(lake)
    lake.swap("prod.s.secret", "vault.s.secret")
    lake.engine.write(close)
    lake.clone("prod", "dev", as_of=instant)
    lake.restore("prod", as_of=instant)
    for top in ("dev", "prod"):
        assert contents(lake, f"{top}.s.secret") == {"f": b"prod.s.secret"}
        assert (others_may_enter(f"{top}.s.open"), others_may_enter(f"{top}.s.secret")) == (True, False)


def test_old_names_are_kept_for_as_long_as_a_table_below_them_needs(lake):
    import_files(lake, "prod.first.t", {"f": b"1"})
    lake.set("prod.first.t", retention="30d")
    instant = now(lake)
    lake.rename("prod.first", "prod.second")
    lake.clock.advance(days=20)
    lake.rename("prod.second", "prod.third")
    lake.clone("prod", "dev", as_of=instant)
    assert list(tables_under(lake, "dev")) == ["first.t"]
    lake.clock.advance(days=31)
    lake.rename("prod.third", "prod.fourth")
    assert len(lake.engine.read(lambda snap: namespace.find(snap, ("prod", "fourth"))).stays) == 2
