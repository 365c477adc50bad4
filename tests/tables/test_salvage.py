"""`recover --salvage`: whatever part of the journal is lost, no byte is, and no table shows a false state."""

import itertools
import re
import shutil
import stat
from pathlib import Path

import pytest
from faults import still_leases  # noqa: F401
from lakes import command, contents, files_under, import_files, parquet, put

import clonefs
from clonefs.catalog import btree, records
from clonefs.errors import Damaged, NotFound
from clonefs.tables import namespace
from clonefs.tables.journal import FRAME
from clonefs.tables.repair import rereading

pytestmark = pytest.mark.usefixtures("still_leases")
TABLE = "db.s.t"
FILES = {f"p={number % 2}/f{number}": parquet(id=[number]) for number in range(7)}


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def lake(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(btree, "FANOUT", 3)
    with clonefs.init(tmp_path / "lake", store=bucket) as volume:
        import_files(volume, TABLE, FILES)
        yield volume


def add(lake, path, data):
    """One record, which is returned."""
    put(lake, TABLE, path, data)
    lake.commit(TABLE)
    return max((Path(lake.engine.store.url) / "journal").iterdir())


def lose(lake):
    lake.close()
    shutil.rmtree(lake.directory)


def every_version(lake):
    return {
        (listed.name, entry.version): contents(lake, f"{listed.name}@v{entry.version}")
        for listed in lake.ls()
        for entry in lake.log(listed.name)
    }


def harms(bucket):
    """Each record gone, each piece of the checkpoint altered, and the checkpoint cut short or gone."""
    for record in sorted((bucket / "journal").iterdir()):
        if record.stat().st_size:
            yield record, b"?"
    for checkpoint in bucket.glob("checkpoints/*"):
        whole, at = checkpoint.read_bytes(), 0
        for turn in itertools.count():
            if not (length := FRAME.unpack_from(whole, at)[0]):
                break
            hit = at + turn % 2 * (FRAME.size + length // 2)
            yield checkpoint, whole[:hit] + bytes([whole[hit] ^ 1]) + whole[hit + 1 :]
            at += FRAME.size + length
        yield checkpoint, whole[: len(whole) // 2]
        yield checkpoint, None


@pytest.mark.parametrize("checkpointed", [False, True])
def test_any_damage_costs_no_byte_and_makes_up_no_version(lake, bucket, tmp_path, monkeypatch, checkpointed):
    monkeypatch.setattr(records, "_NODES_PER_PIECE", 4)
    monkeypatch.setattr(records, "_ROWS_PER_PIECE", 4)
    lake.tag(TABLE, "first")
    add(lake, "p=0/f0", parquet(id=[10], more=[1]))
    lake.clone("db.s", "db.copy")
    add(lake, "notes", b"text")
    if checkpointed:
        lake.engine.journal.checkpoint()
    lake.rename("db.copy.t", "db.copy.old")
    import_files(lake, "db.copy.t", {"only": parquet(id=[20])})
    lake.drop("db.copy", recursive=True)
    lake.undrop("db.copy")
    lake.drop("db.copy.old")
    add(lake, "p=1/last", parquet(id=[30]))
    states = [*(truth := every_version(lake)).values()]
    data = files_under(bucket / "data")
    lose(lake)
    for number, (key, body) in enumerate(harms(bucket)):
        store, directory = shutil.copytree(bucket, tmp_path / f"store{number}"), tmp_path / f"lake{number}"
        (key := store / key.relative_to(bucket)).unlink()
        if body is not None:
            key.write_bytes(body)
        assert clonefs.recover(directory, store=store, salvage=True).damage
        with clonefs.open(directory) as after:
            assert after.fsck(deep=True).problems == [], key
            for (name, version), files in every_version(after).items():
                if name == TABLE and after.log(name)[0].operation != "salvage":
                    assert files == truth[name, version], key
                if not re.search(r"\.(incomplete\.|unnamed\.(files|directories))", name):
                    assert files in states, (key, name)
            after.gc()
            assert files_under(store / "data") == data, key
            assert after.fsck().orphans == []


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
def test_a_table_goes_back_to_its_last_whole_version_and_the_rest_is_named(lake, bucket, request, catalog):
    add(lake, "p=0/lost", lost := parquet(id=[10])).unlink()
    add(lake, "p=1/later", later := parquet(id=[11]))
    add(lake, "p=1/f1", FILES["p=1/f1"] + b"!")
    import_files(lake, "db.s.other", {"a": b"apple"})
    lose(lake)
    options = ["--store", bucket]
    if catalog == "postgres":
        options += ["--catalog", request.getfixturevalue("postgres").new_database()]
    assert "--salvage" in command(lake, "recover", *options, status=1).stderr
    done = command(lake, "recover", *options, "--salvage")
    assert "db.s.t: v2-v4 are lost. The table is as it was at v1." in done.stdout
    assert "without p=0/*" in done.stdout and "Check recent changes" in done.stderr
    with clonefs.open(lake.directory) as after:
        found = {listed.name: contents(after, listed.name) for listed in after.ls()}
        assert (found.pop(TABLE), found.pop("db.s.other")) == (FILES, {"a": b"apple"})
        left, nameless = (
            next(found[name] for name in found if part in name) for part in ("incomplete", ".files")
        )
        assert (left["p=1/later"], [*nameless.values()]) == (later, [lost])
        assert after.log(TABLE)[0].message == "v2-v4 are lost. This is v1 again."
        database = next(iter(found)).partition(".")[0]
        item = after.engine.read(lambda snap: namespace.find(snap, (database,)))
        assert stat.S_IMODE(item.attributes.mode) == 0o700
        assert after.fsck(deep=True).problems == []


def test_no_instant_shows_an_older_version_in_place_of_a_lost_one(lake, bucket):
    record = add(lake, "p=0/f0", b"")
    during = lake.log(TABLE)[0].time
    import_files(lake, TABLE, {"new": b"new"}, replace=True)
    record.unlink()
    lose(lake)
    [loss] = clonefs.recover(lake.directory, store=bucket, salvage=True).losses
    assert (loss.name, loss.message) == (TABLE, "v2 is lost.")
    with clonefs.open(lake.directory) as after:
        with pytest.raises(NotFound):
            after.clone(TABLE, "db.s.then", as_of=during)
        assert (contents(after, TABLE), contents(after, f"{TABLE}@v1")) == ({"new": b"new"}, FILES)


def test_what_was_collected_in_a_lost_record_does_not_come_back(lake, bucket):
    import_files(lake, TABLE, {"new": b"new"}, replace=True)
    lake.set(TABLE, retention="0s")
    before = set((bucket / "journal").iterdir())
    assert lake.gc().objects_deleted == len(FILES)
    _, *freeing = sorted(set((bucket / "journal").iterdir()) - before)
    for record in freeing:
        record.write_bytes(b"?")
    lose(lake)
    report = clonefs.recover(lake.directory, store=bucket, salvage=True)
    assert (report.tables, report.losses, report.objects_missing, report.orphans) == (1, [], 0, [])


def test_a_file_equal_to_one_that_was_collected_in_lost_records_is_stored_again(lake, bucket):
    import_files(lake, TABLE, {"new": b"new"}, replace=True)
    before = set((bucket / "journal").iterdir())
    lake.set(TABLE, retention="0s")
    lake.gc()
    for record in set((bucket / "journal").iterdir()) - before:
        record.write_bytes(b"?")
    lose(lake)
    assert clonefs.recover(lake.directory, store=bucket, salvage=True).objects_missing == len(FILES)
    with clonefs.open(lake.directory) as after:
        import_files(after, "db.s.again", FILES)
        assert contents(after, "db.s.again") == FILES


def test_an_interrupted_salvage_is_finished_by_another_and_leaves_a_sound_journal(lake, bucket, monkeypatch):
    add(lake, "lost", b"a last copy").write_bytes(b"?")
    (bucket / "clonefs-volume.json").write_bytes(b"?")
    lose(lake)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rereading, "inspect_file", lambda path: (_ for _ in ()).throw(KeyboardInterrupt()))
        clonefs.recover(lake.directory, store=bucket, salvage=True)
    with pytest.raises(Damaged):
        clonefs.recover(lake.directory, take_over=True)
    [loss] = clonefs.recover(lake.directory, salvage=True, take_over=True).losses
    lose(lake)
    assert clonefs.recover(lake.directory, store=bucket).damage == []
    with clonefs.open(lake.directory) as after:
        assert ([*contents(after, loss.name).values()], contents(after, TABLE)) == ([b"a last copy"], FILES)
