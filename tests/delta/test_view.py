import json
import random
from datetime import timedelta
from pathlib import Path

import deltalake
import pytest
from delta_views import (
    READERS,
    TABLE,
    commit,
    in_order,
    rows_of,
    view_of,
    with_deltalake,
    with_polars,
    written_out,
)
from lakes import files_under, parquet, put, remove

from clonefs.catalog import nodes
from clonefs.delta import actions, contents
from clonefs.tables import reading

ODD = "k=a%2Fb %25+é#?"
#: Each version's changes, and its rows as (id, k, note).
HISTORY = [
    (
        {"k=007/a.parquet": parquet(id=[1, 2]), "k=__HIVE_DEFAULT_PARTITION__/b": parquet(id=[3])},
        [(1, "007"), (2, "007"), (3, None)],
    ),
    (
        {f"{ODD}/a b%20.parquet": parquet(id=[1, 2]), "_SUCCESS": b"", "_metadata": parquet(id=[99])},
        [(1, "007"), (2, "007"), (3, None), (1, "a/b %+é#?"), (2, "a/b %+é#?")],
    ),
    (
        {"k=007/a.parquet": parquet(id=[4], note=["new"])},
        [(4, "007", "new"), (3, None, None), (1, "a/b %+é#?", None), (2, "a/b %+é#?", None)],
    ),
    (
        {"k=007/a.parquet": parquet(id=[1, 2]), f"{ODD}/a b%20.parquet": None},
        [(1, "007"), (2, "007"), (3, None)],
    ),
]


def expected(number):
    return in_order(dict(zip(("id", "k", "note"), row, strict=False)) for row in HISTORY[number - 1][1])


def times_of(lake):
    return {version.version: version.time for version in lake.log(TABLE)}


def make_partial_version(lake):
    put(lake, TABLE, "_temporary/0/part.parquet", parquet(id=[random.getrandbits(60)]))
    put(lake, TABLE, "early.parquet", parquet(id=[-1]))
    reading.prepare(lake.engine, lake.resolve(TABLE, "0s ago"))
    assert lake.log(TABLE)[0].kind == "partial"


def test_engines_read_every_version_and_instant_through_the_mount(any_lake, mount_volume):
    path = str(mount_volume(any_lake).path / "db/s/t@delta")
    for number, (files, _) in enumerate(HISTORY, 1):
        commit(any_lake, files)
        assert in_order(with_deltalake(path)) == expected(number)
    for number, time in times_of(any_lake).items():
        assert in_order(rows_of(any_lake, f"{TABLE}@v{number}")) == expected(number)
        for read in READERS:
            assert in_order(read(path, number)) == expected(number)
            assert in_order(read(path, time)) == expected(number)
    assert deltalake.DeltaTable(path).version() == len(HISTORY)
    with pytest.raises(Exception, match=r"(?i)read-only"):
        deltalake.write_deltalake(
            path, deltalake.DeltaTable(path).to_pyarrow_table(engine="datafusion"), mode="append"
        )


def test_a_clone_has_its_own_log_from_version_1(lake):
    for files, _ in HISTORY:
        commit(lake, files)
    lake.clone(f"{TABLE}@v3", "db.s.copy")
    path = written_out(lake, view_of(lake, "db.s.copy"))
    assert deltalake.DeltaTable(path).version() == 1
    assert in_order(with_polars(path)) == expected(3)
    assert deltalake.DeltaTable(path).metadata().id != deltalake.DeltaTable(written_out(lake)).metadata().id


def test_partial_versions_are_passed_over(lake):
    commit(lake, {"a.parquet": parquet(id=[1])})
    make_partial_version(lake)
    assert deltalake.DeltaTable(written_out(lake)).version() == 1
    commit(lake, {"_temporary/0/part.parquet": None, "early.parquet": None, "b.parquet": parquet(id=[2])})
    path = written_out(lake)
    for read in READERS:
        assert read(path, 2) == read(path, times_of(lake)[2]) == [{"id": 1}]
        assert in_order(read(path, 3)) == in_order([{"id": 1}, {"id": 2}])


@pytest.mark.parametrize("collected", [False, True])
def test_an_expired_version_fails_loudly(lake, collected):
    view = None
    for number in range(1, 7):
        commit(lake, {"a.parquet": parquet(id=[number]), f"{number}.parquet": parquet(id=[10 * number])})
        written_out(lake, view := view or view_of(lake))
        lake.clock.advance(minutes=1)
        if number == 5:
            times = times_of(lake)
            lake.tag(f"{TABLE}@v2", "kept")
            lake.clock.advance(days=8)
    if collected:
        lake.gc()
    path = written_out(lake, view)
    assert files_under(path) == files_under(written_out(lake))
    for read in READERS:
        for number in (2, 5, 6):
            assert in_order(read(path, number)) == in_order(rows_of(lake, f"{TABLE}@v{number}"))
        assert in_order(read(path, times[5] + timedelta(days=2))) == in_order(rows_of(lake, f"{TABLE}@v5"))
        for when in (0, 1, 3, 4, times[1] - timedelta(days=1), times[1], times[3], times[4]):
            with pytest.raises(Exception, match=r"expired|(?i:version|log)"):
                read(path, when)
        with pytest.raises(Exception, match="no longer keeps v4"):
            read(path, 4)


def test_a_purged_version_leaves_the_view_at_once(lake):
    commit(lake, {"a.parquet": parquet(secret=["old"]), "b.parquet": parquet(secret=["kept"])})
    commit(lake, {"a.parquet": None})
    view = view_of(lake)
    [removed] = [
        path.split("/") for path in files_under(written_out(lake, view)) if path.endswith("/a.parquet")
    ]
    lake.purge(TABLE, history=True)
    assert view.lookup(tuple(removed)) is None
    assert not any(b'"old' in data for data in files_under(written_out(lake, view)).values())
    assert with_polars(written_out(lake, view)) == [{"secret": "kept"}]


@pytest.mark.parametrize("seed", range(3))
def test_a_long_lived_view_agrees_with_the_versions_of_a_random_history(lake, seed):
    chance = random.Random(seed)
    commit(lake, {"k=0/base.parquet": parquet(id=[0])})
    view, present, seen = view_of(lake), set(), {}
    for step in range(24):
        path = f"k={chance.randrange(3)}/{chance.randrange(2)}.parquet"
        match chance.choice(["put", "put", "widen", "remove", "partial", "tag", "wait", "retention"]):
            case "put":
                commit(lake, {path: parquet(id=[chance.randrange(3)])})
                present.add(path)
            case "widen":
                commit(lake, {path: parquet(id=[step], more=["x"])})
                present.add(path)
            case "remove" if present:
                commit(lake, {sorted(present)[0]: None})
                present.remove(sorted(present)[0])
            case "partial":
                make_partial_version(lake)
                remove(lake, TABLE, "_temporary/0/part.parquet")
                lake.clock.advance(days=chance.choice([0, 4]))
                commit(lake, {"early.parquet": None})
            case "tag":
                lake.tag(TABLE, f"tag{step}")
            case "wait":
                lake.clock.advance(days=5)
                chance.choice([lake.gc, lambda: None])()
            case "retention":
                lake.set(TABLE, retention=chance.choice(["3d", "30d"]))
        lake.clock.advance(seconds=1)
        for entry in view.listing(("_delta_log",)):
            data = view.generated(("_delta_log", entry.name))
            assert seen.setdefault((entry.name, entry.size, entry.attributes.mtime), data) == data
    path = written_out(lake, view)
    kinds = {version.version: version.kind for version in lake.log(TABLE)}
    for number in range(1, max(kinds) + 1):
        if number not in kinds:
            with pytest.raises(Exception, match=r"expired|(?i:version|log)"):
                with_deltalake(path, number)
        elif kinds[number] != "partial":
            assert in_order(with_deltalake(path, number)) == in_order(rows_of(lake, f"{TABLE}@v{number}"))


def test_a_reader_of_a_long_history_starts_from_a_recent_checkpoint(lake):
    for number in range(1, 104):
        commit(lake, {f"{number}.parquet": parquet(id=[number])})
    path = written_out(lake)
    for number in range(100):
        Path(path, "_delta_log", f"{number:020}.json").unlink()
    for read in READERS:
        assert sorted(row["id"] for row in read(path)) == list(range(1, 104))


def test_a_new_version_costs_what_it_changed_and_a_listing_reads_no_file(lake, monkeypatch):
    commit(lake, {f"p={n // 20}/{n}.parquet": parquet(id=[n]) for n in range(400)})
    measured, footers = [], []
    add, footer = actions.Writer.add, contents.Contents._bounds
    monkeypatch.setattr(actions.Writer, "add", lambda *args: measured.append(1) or add(*args))
    monkeypatch.setattr(contents.Contents, "_bounds", lambda *args: footers.append(1) or footer(*args))
    view = view_of(lake)
    view.listing(("_delta_log",))
    assert (len(measured), footers) == (400, [])
    commit(lake, {"p=3/new.parquet": parquet(id=[-1])})
    measured.clear()
    loaded, load = [], nodes.load
    monkeypatch.setattr(nodes, "load", lambda *args: loaded.append(1) or load(*args))
    newest = view.listing(("_delta_log",))[-1]
    assert len(measured) == 1 and len(loaded) < 10
    logged = [json.loads(line) for line in view.generated(("_delta_log", newest.name)).splitlines()]
    assert [list(action) for action in logged] == [["commitInfo"], ["add"]] and len(footers) == 1


def test_names_that_are_not_in_the_view_are_not_found(lake):
    commit(lake, {"k=1/a.parquet": parquet(id=[1]), "k=1/b.parquet": parquet(id=[2]), "README": b"text"})
    view = view_of(lake)
    holder = view.listing(())[0].name
    [inside] = view.listing((holder, "k=1"))
    other = "b.parquet" if inside.name == "a.parquet" else "a.parquet"
    for path in (
        ("k=1",),
        (holder, "README"),
        (holder, "k=1", other),
        (holder, "k=1", inside.name, "below"),
        ("_delta_log", "_last_checkpoint"),
        ("_delta_log", f"{2:020}.json"),
        ("_delta_log", f"{1:020}.checkpoint.parquet"),
        ("_WHY_NOT_DELTA.txt",),
    ):
        assert view.lookup(path) is None
