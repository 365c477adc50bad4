"""`fsck` finds each kind of damage, names what it affects, and never cries wolf."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

import pytest
from lakes import command, command_json, contents, files_under, import_files, put, stored_objects

import clonefs
from clonefs.catalog import btree, objects
from clonefs.errors import ClonefsError, Damaged
from clonefs.tables import collector
from clonefs.tables.repair import survey
from clonefs.tables.repair.holders import Holder

TABLE = "db.s.t"
FILES = {"p=1/a": b"apple", "b": b"banana"} | {f"p=1/f{number}": b"%d" % number for number in range(9)}


@pytest.fixture(autouse=True)
def deep_trees_and_many_rounds(monkeypatch):
    monkeypatch.setattr(btree, "FANOUT", 3)
    monkeypatch.setattr(survey, "_KEYS_PER_ROUND", 4)


def filled(make_volume, **options):
    lake = make_volume(check=False, **options)
    import_files(lake, TABLE, FILES)
    return lake


def file_of(lake, path):
    return Path(next(file.url for file in lake.files(TABLE) if file.path == path))


def run(lake, sql):
    lake.engine.write(lambda txn: txn.db.run(sql))


HARMS = {"missing": Path.unlink, "damaged": lambda path: path.write_bytes(b"applE")}


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
@pytest.mark.parametrize("kind", HARMS)
def test_a_bad_object_is_named_with_every_table_version_and_path(make_volume, catalog, kind):
    lake = filled(make_volume, catalog=catalog)
    path = file_of(lake, "p=1/a")
    lake.clone(TABLE, "db.s.dropped")
    lake.drop("db.s.dropped")
    put(lake, TABLE, "copy", b"apple")
    lake.clone(TABLE, "db.s.clone")
    put(lake, TABLE, "p=1/a", b"apricot")
    HARMS[kind](path)
    before = stored_objects(lake)
    assert len(lake.fsck().problems) == (kind == "missing")
    for options in ({"deep": True}, {}, {"deep": True, "repair": True}):
        [problem] = lake.fsck(**options).problems
        assert (problem.kind, problem.url) == (kind, str(path))
        assert problem.affects == [
            Holder("db.s.clone", False, "copy", True, [1]),
            Holder("db.s.clone", False, "p=1/a", True, [1]),
            Holder("db.s.dropped", True, "p=1/a", False, [1]),
            Holder(TABLE, False, "copy", True, [2]),
            Holder(TABLE, False, "p=1/a", False, [1, 2]),
        ]
    lake.gc()
    assert stored_objects(lake) == before


@pytest.mark.parametrize("kind", HARMS)
def test_a_file_that_is_imported_again_mends_every_version(make_volume, kind):
    lake = filled(make_volume)
    HARMS[kind](file_of(lake, "p=1/a"))
    failed = command(lake, "fsck", "--deep", status=1)
    assert "db.s.t (head, v1): p=1/a" in failed.stdout and "import it into any table" in failed.stderr
    import_files(lake, "db.s.spare", {"x": b"apple"})
    report = command_json(lake, "fsck", "--repair")
    assert ([problem["kind"] for problem in report["repaired"]], report["problems"]) == ([kind], [])
    assert contents(lake, f"{TABLE}@v1") == FILES
    assert lake.fsck(deep=True).problems == []


def test_an_object_that_is_put_back_is_shared_again(make_volume):
    lake = filled(make_volume)
    (path := file_of(lake, "b")).write_bytes(b"bananA")
    with pytest.raises(Damaged):
        contents(lake, TABLE)
    path.write_bytes(b"banana")
    assert lake.fsck(repair=True).problems == []
    assert import_files(lake, "db.s.again", FILES).bytes_moved == 0


def test_a_stray_key_is_kept_for_one_retention_period(make_volume):
    lake = filled(make_volume)
    lake.engine.store.put(stray := objects.new_key(), b"a last copy")
    lake.engine.store.put("data/README", b"not of our form")
    assert [problem.kind for problem in lake.fsck().problems] == ["stray"]
    assert lake.fsck(repair=True).problems == []
    lake.clock.advance(days=6)
    lake.gc()
    assert stray in stored_objects(lake)
    lake.clock.advance(days=2)
    lake.gc()
    assert stray not in stored_objects(lake) and "data/README" in stored_objects(lake)


def test_a_store_whose_disk_is_not_mounted_is_not_started_afresh(make_volume, tmp_path):
    lake = filled(make_volume, retention="0s")
    (store := lake.directory / "store").rename(tmp_path / "unmounted")
    store.mkdir()
    for action in (lambda: put(lake, TABLE, "c", b"cherry"), lambda: lake.commit(TABLE), lake.gc, lake.fsck):
        with pytest.raises(ClonefsError, match="its disk is mounted"):
            action()
    (tmp_path / "unmounted").replace(store)
    assert contents(lake, TABLE) == FILES
    (store / "clonefs-volume.json").unlink()
    assert [problem.kind for problem in lake.fsck(repair=True).repaired] == ["journal"]
    assert lake.fsck(deep=True).problems == []


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
def test_wrong_counts_are_found_and_repaired(make_volume, catalog):
    lake = filled(make_volume, catalog=catalog, retention="0s")
    run(lake, "UPDATE objects SET refs = 5 WHERE size = 6")
    run(lake, "UPDATE nodes SET refs = 9 WHERE id IN (SELECT root FROM versions)")
    assert [problem.kind for problem in lake.fsck().problems] == ["count", "count"]
    assert len(lake.fsck(repair=True).repaired) == 2
    assert lake.fsck().problems == []
    lake.drop(TABLE)
    lake.gc()
    assert stored_objects(lake) == {}


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("DELETE FROM objects WHERE size = 6", "which is not live"),
        ("DELETE FROM contents", "has no checksums"),
        ("DELETE FROM nodes WHERE level = 0", "which is gone"),
        ("DELETE FROM entries WHERE name = 'f4'", "totals that are not those of its files"),
        ("UPDATE entries SET name = 'c' WHERE name = 'b'", "disagrees with its row"),
        ("UPDATE entries SET body = x'c1'", "cannot be read"),
        ("UPDATE nodes SET sealed = 0", "shared, but not sealed"),
        ("UPDATE objects SET journaled = 0", "not in the journal"),
        ("DELETE FROM versions", "v1 is gone"),
        ("UPDATE versions SET expires = 1", "does not expire when"),
        ("DELETE FROM items WHERE name = 's'", "has no parent"),
        ("UPDATE nodes SET id = 99999 WHERE id IN (SELECT root FROM versions)", "handed out again"),
        ("INSERT INTO pins VALUES (1, 99999)", "still has pins"),
    ],
)
def test_a_broken_catalog_is_reported_and_repair_leaves_the_store_alone(make_volume, sql, said):
    lake = filled(make_volume, retention="0s")
    run(lake, sql)
    before = files_under(lake.engine.store.url)
    for repair in (False, True):
        report = lake.fsck(repair=repair)
        assert any(said in problem.message for problem in report.problems if problem.kind == "catalog")
        assert report.repaired == report.orphans == []
    assert files_under(lake.engine.store.url).items() >= before.items()


@pytest.mark.xdist_group("minio")
def test_deep_finds_that_a_file_imported_in_place_has_changed(make_volume, minio):
    lake, bucket = make_volume(store="minio", check=False), minio.new_bucket()
    source = {"Bucket": bucket.removeprefix("s3://"), "Key": "t/a"}
    minio.client().put_object(**source, Body=b"apple")
    lake.import_(f"{bucket}/t", TABLE, in_place=True)
    assert lake.fsck(deep=True).problems == []
    minio.client().put_object(**source, Body=b"APPLE")
    [problem] = lake.fsck(deep=True, repair=True).problems
    assert (problem.url, problem.affects[0].path) == (f"{bucket}/t/a", "a")


def test_no_alarm_is_raised_beside_a_writer_and_a_collector(make_volume, monkeypatch):
    monkeypatch.setattr(collector, "_PATIENCE_SECONDS", 0)
    lake, stop = filled(make_volume, retention="0s"), Event()

    def churn():
        for round in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            import_files(lake, TABLE, {f"f{n}": b"%d %d" % (round, n) for n in range(6)}, replace=True)
            lake.gc()
            lake.engine.journal.checkpoint()

    with clonefs.open(lake.directory) as checker, ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        try:
            while checker.describe(TABLE).version < 25 and not churning.done():
                assert checker.fsck(deep=True).problems == []
        finally:
            stop.set()
        churning.result()


def test_a_store_that_lists_out_of_order_has_no_file_taken_for_a_stray(make_volume, monkeypatch):
    lake = filled(make_volume, retention="0s")
    in_order = lake.engine.store.list
    monkeypatch.setattr(lake.engine.store, "list", lambda *where: reversed([*in_order(*where)]))
    with suppress(ClonefsError):
        lake.fsck(repair=True)
    lake.gc()
    assert contents(lake, TABLE) == FILES
