"""What a run lands or keeps, when permissions have changed on either side."""

import stat

import pytest
from lakes import contents, import_files, put
from msgspec.structs import replace

from clonefs.errors import Conflict
from clonefs.tables import isolation, operations, paths, permissions


@pytest.fixture
def view(lake):
    """A run that has begun."""
    import_files(lake, "db.s.t", {"d/f": b"old"})
    view = lake.engine.lease.current()
    lake.engine.write(lambda txn: isolation.begin(txn, view))
    return view


def touch(lake, path, *view):
    def work(txn):
        paths.put_file(txn, paths.file_location(txn, tuple(path.split("/"))), None, mtime=txn.now)

    lake.engine.write(work, *view)


def chmod(lake, path, mode, *view):
    def work(txn):
        location = paths.existing(txn, tuple(path.split("/")))[0]
        operations.change_attributes(txn, location, lambda old: permissions.with_mode(old, mode))

    lake.engine.write(work, *view)


def attributes(lake, path):
    return lake.engine.read(lambda snap: paths.existing(snap, tuple(path.split("/"))))[1].entry.attributes


def mode(lake, path):
    return stat.S_IMODE(attributes(lake, path).mode)


def strangers_reach(lake, parts):
    return all(mode(lake, "/".join(parts[:depth])) & 1 for depth in range(1, len(parts) + 1))


def keep(lake, view):
    return lake.engine.command(lambda txn: isolation.keep(txn, view))


def land(lake, view):
    return isolation.land(lake.engine, view, merging=True, message="")


@pytest.mark.parametrize("closed", ["db", "db/s", "db/s/t", "new", "new/s"])
def test_a_kept_table_is_closed_to_whoever_the_run_shut_out(lake, view, closed):
    touch(lake, f"{closed.split('/')[0]}/s/t/secret", view)
    chmod(lake, closed, 0o700, view)
    [kept] = keep(lake, view)
    assert not strangers_reach(lake, kept.split("."))


@pytest.mark.parametrize("closed", ["db/s", "db/s/t"])
def test_a_kept_table_is_closed_to_whoever_was_shut_out_meanwhile(lake, view, closed):
    touch(lake, "db/s/t/g", view)
    chmod(lake, closed, 0o700)
    lake.rename("db.s", "db.moved")
    [kept] = keep(lake, view)
    assert not strangers_reach(lake, kept.split("."))


def test_a_kept_table_stays_open_to_those_who_could_read_it(lake, view):
    touch(lake, "db/s/t/g", view)
    [kept] = keep(lake, view)
    assert attributes(lake, kept.replace(".", "/")).xattrs == ()
    assert mode(lake, kept.replace(".", "/")) == mode(lake, "db/s/t") == 0o755


def test_tables_whose_long_names_start_alike_are_all_kept(lake, view):
    for ending in "ab":
        touch(lake, f"db/s/{'x' * 200}{ending}/{ending}", view)
    assert [contents(lake, name) for name in keep(lake, view)] == [{"a": b""}, {"b": b""}]


@pytest.mark.parametrize("path", ["db/s/t/d", "db/s/t/d/f"])
@pytest.mark.parametrize(("ours", "theirs"), [(0o700, 0o775), (0o775, 0o700)])
def test_two_different_changes_of_mode_conflict(lake, view, path, ours, theirs):
    chmod(lake, path, ours, view)
    chmod(lake, path, theirs)
    with pytest.raises(Conflict, match="permissions"):
        land(lake, view)
    assert mode(lake, path) == theirs


@pytest.mark.parametrize("path", ["db/s/t/d", "db/s/t/d/f"])
def test_the_same_change_of_mode_on_both_sides_lands(lake, view, path):
    chmod(lake, path, 0o700, view)
    chmod(lake, path, 0o700)
    land(lake, view)
    assert mode(lake, path) == 0o700


def test_a_change_of_mode_outlasts_a_rewrite_with_the_same_bytes(lake, view):
    chmod(lake, "db/s/t/d/f", 0o600, view)
    put(lake, "db.s.t", "d/f", b"old")
    land(lake, view)
    assert mode(lake, "db/s/t/d/f") == 0o600


@pytest.mark.parametrize("made", ["db/new", "db/s/new", "db/s/t/new"])
def test_what_a_run_made_private_does_not_land_in_an_open_namesake(lake, view, made):
    touch(lake, f"{made}/ours/secret", view)
    chmod(lake, made, 0o700, view)
    touch(lake, f"{made}/theirs/f")
    with pytest.raises(Conflict, match="permissions"):
        land(lake, view)


@pytest.mark.parametrize("made", ["db/new", "db/s/new", "db/s/t/new"])
def test_two_users_who_make_the_same_directory_both_land(lake, view, made):
    touch(lake, f"{made}/ours/f", view)
    touch(lake, f"{made}/theirs/f")

    def give_away(txn):
        location = paths.existing(txn, tuple(made.split("/")))[0]
        operations.change_attributes(txn, location, lambda old: replace(old, uid=4321, gid=4321))

    lake.engine.write(give_away)
    land(lake, view)
    assert mode(lake, f"{made}/ours/f") == mode(lake, f"{made}/theirs/f")
