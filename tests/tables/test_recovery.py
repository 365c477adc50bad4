"""`recover` and `migrate`, and what happens when two catalogs share a store."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from faults import Crash, Faults, still_leases  # noqa: F401
from lakes import command, command_json, contents, files_under, import_files, put, stored_objects
from lived_in import live_in, portrait
from local_servers import postgres_tool

import clonefs
from clonefs.catalog import records
from clonefs.errors import AlreadyExists, CatalogUnavailable, Damaged, NotFound, Refused, Superseded
from clonefs.store.directory import DirectoryStore
from clonefs.tables import config, journal
from clonefs.tables.repair import migration

pytestmark = pytest.mark.usefixtures("still_leases")
TABLE = "db.s.t"
FILES = {"a": b"apple", "p=1/b": b"banana"}


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def lake(tmp_path, bucket):
    """Its store lies outside its directory."""
    with clonefs.init(tmp_path / "lake", store=bucket) as volume:
        import_files(volume, TABLE, FILES)
        yield volume


def lose(volume):
    volume.close()
    shutil.rmtree(volume.directory)


def assert_holds(directory, files):
    with clonefs.open(directory) as volume:
        assert contents(volume, TABLE) == files
        volume.commit(TABLE)
        assert volume.fsck(deep=True).problems == []


def back_up(volume, path):
    with (
        closing(sqlite3.connect(volume.directory / "catalog.sqlite")) as db,
        closing(sqlite3.connect(path)) as to,
    ):
        db.backup(to)


S3_SERVERS = [
    pytest.param(name, "sqlite", marks=pytest.mark.xdist_group(name))
    for name in ("moto_server", "minio", "seaweedfs")
]


@pytest.mark.parametrize(
    ("store", "catalog"), [*S3_SERVERS, ("directory", "sqlite"), ("directory", "postgres")]
)
def test_the_store_alone_brings_everything_back(request, make_volume, tmp_path, bucket, store, catalog):
    if store == "directory":
        lake = clonefs.init(tmp_path / "lake", store=bucket)
    else:
        lake = make_volume(store=store, check=False)
    live_in(lake)
    before, store, endpoint = portrait(lake), lake.engine.store.url, lake.engine.config.endpoint
    lose(lake)
    url = request.getfixturevalue("postgres").new_database() if catalog == "postgres" else None
    report = clonefs.recover(tmp_path / "new", store=store, endpoint=endpoint, catalog=url)
    assert (report.tables, report.objects_missing, report.orphans) == (len(before["tables"]), 0, [])
    with clonefs.open(tmp_path / "new") as after:
        assert portrait(after) == before
        assert after.fsck(deep=True).problems == []
        after.undrop("prod.silver.dropped")
        after.clock.advance(days=40)
        assert after.gc().objects_deleted > 0
        assert after.fsck().problems == []


def test_a_recovered_volume_can_be_recovered_again(lake, bucket):
    for round in range(3):
        with clonefs.open(lake.directory) as volume:
            import_files(volume, f"db.s.t{round}", {"f": bytes([round])})
            if round == 1:
                volume.engine.journal.checkpoint()
            before = portrait(volume)
        lose(lake)
        clonefs.recover(lake.directory, store=bucket)
        with clonefs.open(lake.directory) as volume:
            assert portrait(volume) == before
            assert volume.fsck(deep=True).problems == []


def test_recovery_reads_no_more_for_a_longer_history(lake, bucket, monkeypatch):
    monkeypatch.setattr(journal, "_FEWEST_RECORDS_PER_CHECKPOINT", 8)
    lake.set(None, retention="0s")
    for number in range(40):
        put(lake, TABLE, "a", b"%d" % number)
        lake.commit(TABLE)
        lake.gc()
    lose(lake)
    read, get = [], DirectoryStore.get
    monkeypatch.setattr(
        DirectoryStore, "get", lambda self, key, *rest: read.append(key) or get(self, key, *rest)
    )
    clonefs.recover(lake.directory, store=bucket)
    assert len(os.listdir(bucket / "journal")) > 100
    assert len([key for key in read if key.startswith(("journal", "checkpoints"))]) <= 10
    assert_holds(lake.directory, FILES | {"a": b"39"})


def test_a_version_with_more_checksums_than_one_record_holds_is_recovered(lake, bucket, monkeypatch):
    monkeypatch.setattr(records, "_OBJECT_BYTES_PER_PIECE", 150)
    large = {f"f{number}": bytes([number]) * 100 for number in range(5)}
    for path, data in large.items():
        put(lake, TABLE, path, data)
    lake.commit(TABLE)
    written = [records.decode(path.read_bytes(), "") for path in sorted((bucket / "journal").iterdir())]
    assert [len(record.rows["contents"]) for record in written[-3:]] == [2, 2, 1]
    lose(lake)
    clonefs.recover(lake.directory, store=bucket)
    assert_holds(lake.directory, FILES | large)


def test_what_a_recovery_finds_orphaned_is_split_between_records_too(lake, bucket, monkeypatch):
    monkeypatch.setattr(records, "_OBJECT_BYTES_PER_PIECE", 150)
    for number in range(5):
        put(lake, TABLE, f"f{number}", bytes([number]) * 100)
    lake.commit(TABLE)
    max((bucket / "journal").iterdir()).unlink()
    lose(lake)
    assert len(clonefs.recover(lake.directory, store=bucket).orphans) == 5
    written = [records.decode(path.read_bytes(), "") for path in (bucket / "journal").iterdir()]
    assert max(len(record.rows.get("contents", ())) for record in written) == 2
    assert_holds(lake.directory, FILES)


def test_a_volume_in_use_is_recovered_only_with_take_over(lake, bucket, tmp_path):
    with pytest.raises(Refused, match=r"still being written.*--take-over"):
        clonefs.recover(tmp_path / "new", store=bucket)
    assert not (tmp_path / "new").exists()
    lake.commit(TABLE)
    clonefs.recover(tmp_path / "new", store=bucket, take_over=True)
    with pytest.raises(Superseded, match="taken over"):
        lake.drop(TABLE)
    lake.clock.advance(days=8)
    with pytest.raises(Superseded):
        lake.gc()
    assert_holds(tmp_path / "new", FILES)


def test_a_journal_of_another_host_counts_as_in_use_for_ten_minutes(lake, bucket, monkeypatch):
    lose(lake)
    system, _, *rest = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((system, "elsewhere", *rest)))
    with pytest.raises(Refused, match="still being written"):
        clonefs.recover(lake.directory, store=bucket)
    for record in (bucket / "journal").iterdir():
        os.utime(record, (0, record.stat().st_mtime - 601))
    clonefs.recover(lake.directory, store=bucket)
    assert_holds(lake.directory, FILES)


def test_a_take_over_keeps_what_lands_while_it_reads(lake, bucket, tmp_path, monkeypatch):
    create = DirectoryStore.create

    def overtaken(self, key, data):
        if key.startswith("journal"):
            monkeypatch.setattr(DirectoryStore, "create", create)
            import_files(lake, TABLE, {"late": b"last"}, replace=True)
            lake.engine.journal.checkpoint()
        create(self, key, data)

    monkeypatch.setattr(DirectoryStore, "create", overtaken)
    clonefs.recover(tmp_path / "new", store=bucket, take_over=True)
    assert_holds(tmp_path / "new", {"late": b"last"})


@pytest.mark.parametrize("harm", ["deleted", "emptied", "garbled", "garbled inside"])
def test_a_lost_catalog_is_rebuilt_in_place(lake, harm):
    lake.close()
    path = lake.directory / "catalog.sqlite"
    whole = path.read_bytes()
    path.unlink()
    if harm != "deleted":
        kept = {"emptied": 0, "garbled": 0, "garbled inside": 3 * 4096}[harm]
        path.write_bytes(whole[:kept] + b"?" * (len(whole) - kept) * (harm != "emptied"))
    with pytest.raises(CatalogUnavailable, match="clonefs recover"), clonefs.open(lake.directory) as volume:
        volume.ls()
    assert "Recovered 1 table and 1 version" in command(lake, "recover").stdout
    assert_holds(lake.directory, FILES)


@pytest.mark.parametrize("harm", ["deleted", "flipped", "swapped", "cut checkpoint", "newer"])
def test_a_damaged_journal_is_named_and_stops_nobody(lake, bucket, tmp_path, harm):
    lake.engine.journal.checkpoint()
    for _ in range(2):
        lake.commit(TABLE)
    *_, path, following = sorted((bucket / "journal").iterdir())
    body = path.read_bytes()
    match harm:
        case "deleted":
            path.unlink()
        case "flipped":
            path.write_bytes(body[:40] + bytes([body[40] ^ 1]) + body[41:])
        case "swapped":
            path.write_bytes(following.read_bytes())
        case "newer":
            path.write_bytes(records.encode({"format": records.FORMAT + 1}))
        case _:
            [path] = (bucket / "checkpoints").iterdir()
            path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(CatalogUnavailable if harm == "newer" else Damaged, match=str(path)):
        clonefs.recover(tmp_path / "new", store=bucket, take_over=True)
    if harm != "newer":
        assert [problem.kind for problem in lake.fsck(deep=harm != "deleted").problems] == ["journal"]
        assert lake.fsck(deep=True, repair=True).problems == []
        clonefs.recover(tmp_path / "new", store=bucket, take_over=True)
        assert_holds(tmp_path / "new", FILES)


def test_recover_refuses_what_is_not_its_to_change(lake, bucket, tmp_path):
    with pytest.raises(NotFound, match="no volume's store"):
        clonefs.recover(tmp_path / "new", store=tmp_path / "typo")
    with clonefs.init(tmp_path / "second") as second, pytest.raises(AlreadyExists, match="another volume"):
        clonefs.recover(second.directory, store=bucket, take_over=True)
    with pytest.raises(AlreadyExists, match="already holds this volume's catalog"):
        clonefs.recover(lake.directory, store=bucket)
    assert "Add --store" in command(None, "recover", "--volume", tmp_path / "new", status=1).stderr
    assert not (tmp_path / "new").exists() and not (tmp_path / "typo").exists()
    assert_holds(lake.directory, FILES)


def test_recover_reports_what_no_version_holds_and_what_is_missing(lake, bucket):
    put(lake, TABLE, "c", b"cherry")
    Path(lake.files(TABLE)[0].url).unlink()
    lose(lake)
    report = command_json(lake, "recover", "--store", bucket)
    assert [Path(orphan["url"]).read_bytes() for orphan in report["orphans"]] == [b"cherry"]
    assert report["objects_missing"] == 1


# Two catalogs


def wreck(volume):
    """Do all that would delete the data."""
    volume.clock.advance(days=8)
    for step in (lambda: volume.drop(TABLE), lambda: volume.clock.advance(days=8), volume.gc):
        step()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("first", ["gc", "repair", "wreck"])
def test_an_old_backup_deletes_nothing_and_says_why(lake, bucket, tmp_path, checkpointed, first):
    lake.clone(TABLE, "db.s.old")
    import_files(lake, TABLE, {"z": b"zucchini"}, replace=True)
    lake.drop("db.s.old")
    back_up(lake, tmp_path / "backup")
    # To the backup these files are about to be garbage, and the new one a stray.
    import_files(lake, TABLE, FILES | {"c": b"cherry"}, replace=True)
    if checkpointed:
        lake.engine.journal.checkpoint()
    lake.close()
    before = files_under(bucket)
    # Into the same file, so that only the journal can tell.
    (lake.directory / "catalog.sqlite").write_bytes((tmp_path / "backup").read_bytes())
    with clonefs.open(lake.directory) as old:
        old.clock.advance(days=8)
        for action in (
            {"gc": old.gc, "repair": lambda: old.fsck(repair=True)}.get(first, lambda: wreck(old)),
            old.gc,
        ):
            with pytest.raises(Superseded, match="is an old backup or has been taken over"):
                action()
        assert old.fsck().problems[0].kind == "journal"
        assert "old backup" in old.status().warnings[0]
    assert files_under(bucket) == before
    report = clonefs.recover(lake.directory, store=bucket, take_over=True)
    assert report.rebuilt and Path(report.set_aside).exists()
    assert_holds(lake.directory, FILES | {"c": b"cherry"})


def test_an_up_to_date_copy_only_reads_even_if_it_is_first(lake, bucket, tmp_path):
    put(lake, TABLE, "c", b"cherry")
    lake.close()
    shutil.copytree(lake.directory, tmp_path / "copy")
    before = files_under(bucket)
    with clonefs.open(tmp_path / "copy") as copy:
        assert contents(copy, TABLE) == FILES | {"c": b"cherry"}
        for action in (lambda: wreck(copy), copy.gc, lambda: put(copy, TABLE, "d", b"date")):
            with pytest.raises(Superseded, match=r"is a copy or a restored backup.*recover --take-over"):
                action()
    assert files_under(bucket) == before
    assert_holds(lake.directory, FILES | {"c": b"cherry"})


def test_a_copy_that_takes_over_keeps_its_heads_and_stops_the_original(lake, tmp_path):
    put(lake, TABLE, "c", b"cherry")
    lake.close()
    shutil.copytree(lake.directory, tmp_path / "copy")
    assert "was up to date" in command(None, "--volume", tmp_path / "copy", "recover", "--take-over").stdout
    with clonefs.open(lake.directory) as original, pytest.raises(Superseded, match="taken over"):
        wreck(original)
    assert_holds(tmp_path / "copy", FILES | {"c": b"cherry"})


def test_a_copy_with_its_own_store_is_a_second_volume(make_volume, tmp_path):
    lake = make_volume()
    import_files(lake, TABLE, FILES)
    lake.close()
    shutil.copytree(lake.directory, tmp_path / "copy")
    with clonefs.open(tmp_path / "copy") as copy:
        wreck(copy)
        assert stored_objects(copy) == {}
    assert_holds(lake.directory, FILES)


def test_a_copy_whose_store_is_a_link_is_no_second_volume(make_volume, tmp_path, bucket):
    lake = make_volume()
    import_files(lake, TABLE, FILES)
    lake.close()
    (lake.directory / "store").rename(bucket)
    (lake.directory / "store").symlink_to(bucket)
    shutil.copytree(lake.directory, tmp_path / "copy", symlinks=True)
    with clonefs.open(tmp_path / "copy") as copy, pytest.raises(Superseded):
        wreck(copy)
    assert_holds(lake.directory, FILES)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_restored_dump_only_reads_until_it_takes_over(make_volume, postgres, tmp_path, is_old):
    lake, restored = make_volume(catalog="postgres", check=False), postgres.new_database()
    import_files(lake, TABLE, FILES)
    dump = subprocess.check_output([postgres_tool("pg_dump"), lake.engine.config.catalog])
    subprocess.run([postgres_tool("psql"), restored], input=dump, capture_output=True, check=True)
    if is_old:
        import_files(lake, TABLE, {"z": b"zucchini"}, replace=True)
    with pytest.raises(Superseded, match="restored backup"):
        clonefs.init(tmp_path / "new", catalog=restored)
    report = clonefs.recover(tmp_path / "new", store=lake.engine.store.url, catalog=restored, take_over=True)
    assert report.rebuilt == is_old == bool(report.set_aside)
    with pytest.raises(Superseded):
        wreck(lake)
    assert_holds(tmp_path / "new", {"z": b"zucchini"} if is_old else FILES)


@pytest.mark.xdist_group("minio")
def test_two_volumes_in_one_bucket_touch_nothing_but_their_own(minio, tmp_path):
    bucket, client = minio.new_bucket(), minio.client()
    name = bucket.removeprefix("s3://")

    def keys_but_those_of_lake():
        listed = client.list_objects_v2(Bucket=name)["Contents"]
        return {one["Key"]: one["LastModified"] for one in listed if not one["Key"].startswith("lake/")}

    where = {"endpoint": minio.endpoint, "retention": "0s"}
    lake, lake2 = (
        clonefs.init(tmp_path / key, store=f"{bucket}/{key}", **where) for key in ("lake", "lake2")
    )
    for volume in (lake, lake2):
        import_files(volume, TABLE, FILES)
    guests = [
        "data/00/" + "0" * 30,
        "lake-data/x",
        "lake/data/00/notes.txt",
        "lake/checkpoints/0.txt",
        "lake/journal/x",
    ]
    for key in guests:
        client.put_object(Bucket=name, Key=key, Body=b"not ours")
    before = keys_but_those_of_lake()
    assert lake.fsck(repair=True, deep=True).repaired == []
    wreck(lake)
    lake.engine.journal.checkpoint()
    lose(lake)
    assert clonefs.recover(lake.directory, store=f"{bucket}/lake", endpoint=minio.endpoint).orphans == []
    with clonefs.open(lake.directory) as again:
        again.gc()
    assert keys_but_those_of_lake() == before
    assert all(client.get_object(Bucket=name, Key=key)["Body"].read() == b"not ours" for key in guests)
    lake2.close()
    assert_holds(lake2.directory, FILES)


# Moving the catalog


def test_a_catalog_moves_to_postgres_and_back_with_everything(make_volume, postgres, tmp_path):
    lake, url = make_volume(check=False), postgres.new_database()
    live_in(lake)
    put(lake, "prod.silver.orders", "unversioned", b"closed a moment ago")
    before = portrait(lake)
    with clonefs.open(lake.directory) as bystander:
        assert command_json(lake, "migrate", "--catalog", url)["catalog"] == url
        with pytest.raises(Superseded, match="has moved to"):
            bystander.commit("prod.silver.orders")
    lake.close()
    with clonefs.init(tmp_path / "second-host", catalog=url) as joined:
        assert portrait(joined) == before
        assert joined.fsck(deep=True).problems == []
    with clonefs.open(lake.directory).migrate("sqlite") as back:
        assert portrait(back) == before
        back.commit("prod.silver.orders")
        assert back.fsck(deep=True).problems == []


def test_a_backup_from_before_a_move_is_stopped(lake, postgres, tmp_path):
    back_up(lake, tmp_path / "backup")
    settings = (lake.directory / "clonefs.toml").read_bytes()
    lake.migrate(postgres.new_database()).close()
    (lake.directory / "catalog.sqlite").write_bytes((tmp_path / "backup").read_bytes())
    (lake.directory / "clonefs.toml").write_bytes(settings)
    with clonefs.open(lake.directory) as old, pytest.raises(Superseded):
        wreck(old)


@pytest.mark.parametrize("dies", ["once frozen", "once copied"])
def test_an_interrupted_move_is_finished_by_running_it_again(lake, postgres, monkeypatch, dies):
    url = postgres.new_database()
    with Faults(lake.directory) as faults, monkeypatch.context() as patch, pytest.raises(Crash):
        if dies == "once frozen":
            faults.on("commit", Crash(), done=True)
        else:
            patch.setattr(config, "save", lambda *_: (_ for _ in ()).throw(Crash()))
        faults.volume.migrate(url)
    with pytest.raises(Superseded, match=f"clonefs migrate --catalog {url}"):
        lake.commit(TABLE)
    lake.migrate(url).close()
    assert_holds(lake.directory, FILES)


def test_a_move_that_is_interrupted_at_its_last_step_can_be_repeated(lake, bucket, postgres, monkeypatch):
    url, before = postgres.new_database(), set((bucket / "journal").iterdir())
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(migration, "Journal", lambda *_: (_ for _ in ()).throw(Crash()))
        lake.migrate(url)
    assert "is already" in command(lake, "migrate", "--catalog", url).stdout
    assert set((bucket / "journal").iterdir()) > before
    assert "`sqlite`" in command(lake, "migrate", "--catalog", "sqllite", status=1).stderr


def test_a_move_that_fails_leaves_the_catalog_working(lake, make_volume, postgres, monkeypatch):
    taken = make_volume("second", catalog="postgres").engine.config.catalog
    with pytest.raises(AlreadyExists):
        lake.migrate(taken)
    monkeypatch.setattr(migration, "insert", lambda db, *_: db.run("SELECT 1 / 0"))
    with pytest.raises(CatalogUnavailable):
        lake.migrate(postgres.new_database())
    assert_holds(lake.directory, FILES)
