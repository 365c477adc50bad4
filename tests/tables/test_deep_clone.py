import math
import os
import subprocess

import pytest
from faulty_proxy import Fault
from lakes import (
    CLONEFS,
    command,
    contents,
    eventually,
    files_under,
    import_files,
    parquet,
    put,
    remove,
    stored_objects,
)

import clonefs
from clonefs.catalog import items, objects
from clonefs.errors import AlreadyExists, Damaged, Refused, StoreError, WrongLevel
from clonefs.tables import draft, namespace
from clonefs.tables.transfer import deep_clone

SOURCE, COPY = "prod.silver.orders", "archive.silver.orders"
MANY = {f"day={n // 5}/part-{n}.parquet": parquet(id=[n]) for n in range(30)}


def urls(lake, name):
    return {file.url for file in lake.files(name)} - {None}


def data_writes(proxy):
    """The keys of the data objects that the server has been asked to store."""
    wrote = [r for r in proxy.requests if r.method == "PUT" and "/data/" in r.target and not r.fault]
    return [request.target.partition("/lake/")[2].partition("?")[0] for request in wrote]


def foreign_table(lake, server, files):
    bucket = server.new_bucket()
    for path, data in files.items():
        server.client().put_object(Bucket=bucket[5:], Key=f"t/{path}", Body=data)
    lake.import_(f"{bucket}/t", SOURCE, in_place=True, endpoint=server.endpoint)
    return bucket[5:]


@pytest.mark.parametrize("store", ["directory", "faulty_minio"])
def test_a_deep_clone_reads_whole_after_every_object_of_its_source_is_deleted(
    make_volume, orders_directory, store, request
):
    lake = make_volume(store=store, check=False)
    lake.import_(orders_directory, SOURCE)
    put(lake, SOURCE, "_SUCCESS", b"")
    originals = list(stored_objects(lake))
    copy = lake.clone(SOURCE, COPY, deep=True)
    assert lake.fsck(deep=True).problems == []
    assert lake.engine.store.delete(originals) == {}
    assert contents(lake, COPY) == files_under(orders_directory) | {"_SUCCESS": b""}
    assert copy.to_pyarrow_dataset().count_rows() == copy.describe().rows == 300
    if store != "directory":
        copies = [r for r in request.getfixturevalue(store).requests if "x-amz-copy-source" in r.headers]
        assert len(copies) == 3


def test_deep_clones_share_with_nobody_even_when_they_replace_a_shallow_one(lake, orders):
    lake.clone(SOURCE, "a.s.first", deep=True)
    lake.clone(SOURCE, "a.s.second")
    lake.clone(SOURCE, "a.s.second", deep=True, replace=True)
    lake.clone(SOURCE, "a.s.third", to_volume=lake.directory)
    names = [SOURCE, "a.s.first", "a.s.second", "a.s.third"]
    assert len(set().union(*(urls(lake, name) for name in names))) == 12


@pytest.mark.parametrize(
    ("source_store", "store", "catalog"),
    [
        ("directory", "minio", "postgres"),
        ("minio", "moto_server", "sqlite"),
        ("minio", "directory", "sqlite"),
    ],
)
def test_a_database_goes_to_another_volume_with_its_metadata(
    make_volume, orders_directory, source_store, store, catalog
):
    lake, far = make_volume(store=source_store), make_volume("far", store=store, catalog=catalog)
    (orders_directory / "empty").mkdir()
    lake.import_(orders_directory, SOURCE)
    lake.clone(SOURCE, "prod.gold.twin")
    lake.set(SOURCE, comment="every order", team="finance")
    lake.clone("prod", "archive", to_volume=far, read_only=True)
    assert [(t.name, t.kind) for t in far.ls()] == [("archive.gold.twin", "snapshot"), (COPY, "snapshot")]
    assert contents(far, COPY) == contents(far, "archive.gold.twin") == files_under(orders_directory)
    there, here = far.describe(COPY), lake.describe(SOURCE)
    assert (there.columns, there.comment, there.properties) == (here.columns, "every order", here.properties)
    assert len(stored_objects(far)) == 3
    assert far.fsck(deep=True).problems == []


@pytest.mark.parametrize("elsewhere", [False, True])
def test_replace_copies_only_what_changed(make_volume, elsewhere, monkeypatch):
    monkeypatch.setattr(deep_clone, "_BATCH", 4)
    lake = make_volume()
    target = make_volume("far") if elsewhere else lake
    import_files(lake, SOURCE, MANY | {"x/deep/file": b"1", "y": b"2"})
    lake.clone(SOURCE, COPY, to_volume=target)
    changed = {path: data for path, data in MANY.items() if not path.startswith("day=2/")}
    changed |= {"day=2/new.parquet": (new := parquet(id=[-1])), "x": b"2", "y/moved": b"1"}
    import_files(lake, SOURCE, changed, replace=True)
    before = stored_objects(target)
    lake.clone(SOURCE, COPY, to_volume=target, replace=True)
    assert [size for key, size in stored_objects(target).items() if key not in before] == [len(new)]
    assert contents(target, COPY) == changed
    assert contents(target, f"{COPY}@v1") == contents(lake, f"{SOURCE}@v1")
    assert not urls(lake, SOURCE) & urls(target, COPY)


def test_replace_overwrites_changes_and_mends_damage_in_the_destination(lake, orders, orders_directory):
    first, second, third = lake.clone(SOURCE, COPY, deep=True).files()
    remove(lake, COPY, first.path)
    put(lake, COPY, "stray", b"x")
    good = (orders_directory / second.path).read_bytes()
    with open(second.url, "r+b") as file:
        file.write(b"oops")
    with pytest.raises(Damaged):
        contents(lake, COPY)
    lake.clone(SOURCE, COPY, deep=True, replace=True)
    assert contents(lake, COPY) == files_under(orders_directory)
    assert third.url in urls(lake, COPY)
    with open(second.url, "wb") as file:
        file.write(good)


def test_foreign_objects_become_ours_with_checksums_and_refresh_by_etag(make_volume, minio):
    s3_lake = make_volume(store="minio", check=False)
    files = {"a.parquet": parquet(id=list(range(9000))), "b.parquet": parquet(id=[1])}
    bucket = foreign_table(s3_lake, minio, files)
    s3_lake.clone(SOURCE, COPY, deep=True)
    minio.client().put_object(Bucket=bucket, Key="t/b.parquet", Body=(new := parquet(id=[2, 3])))
    with pytest.raises(Damaged, match=f"{bucket}/t/b.parquet"):
        s3_lake.clone(SOURCE, "other.s.t", deep=True)
    s3_lake.import_(f"s3://{bucket}/t", SOURCE, in_place=True, replace=True)
    kept = s3_lake.files(COPY)[0].url
    s3_lake.clone(SOURCE, COPY, deep=True, replace=True)
    for path in files:
        minio.client().delete_object(Bucket=bucket, Key=f"t/{path}")
    assert s3_lake.files(COPY)[0].url == kept
    assert contents(s3_lake, COPY) == files | {"b.parquet": new}
    assert (s3_lake.describe(COPY).foreign_bytes, s3_lake.describe(COPY).rows) == (0, 9002)
    assert import_files(s3_lake, "prod.silver.equal", {"a": files["a.parquet"]}).bytes_moved == 0
    key = kept.removeprefix(f"{s3_lake.engine.store.url}/")
    s3_lake.engine.store.put(key, files["a.parquet"][::-1])
    with pytest.raises(Damaged, match="checksum"):
        contents(s3_lake, COPY)


def test_a_damaged_source_is_named_and_nothing_lands(make_volume, orders_directory):
    lake, far = make_volume(check=False), make_volume("far")
    lake.import_(orders_directory, SOURCE)
    with open(url := lake.files(SOURCE)[1].url, "r+b") as file:
        file.write(b"oops")
    with pytest.raises(Damaged, match=os.path.basename(url)):
        lake.clone(SOURCE, COPY, to_volume=far)
    assert far.ls() == []


@pytest.mark.parametrize("times", [1, math.inf])
def test_a_copy_that_arrives_wrong_is_made_again_or_refused(lake, orders, make_volume, monkeypatch, times):
    far, spoiled = make_volume("far"), []
    copy = far.engine.store.copy

    def spoiling(source, source_key, key, size, revision):
        copy(source, source_key, key, size, revision)
        if len(spoiled) < times:
            spoiled.append(key)
            far.engine.store.put(key, bytes(size))

    with monkeypatch.context() as patch:
        patch.setattr(far.engine.store, "copy", spoiling)
        if times == 1:
            lake.clone(SOURCE, COPY, to_volume=far)
        else:
            with pytest.raises(StoreError, match="reads back as other bytes"):
                lake.clone(SOURCE, COPY, to_volume=far)
            assert far.ls() == []
    lake.clone(SOURCE, COPY, to_volume=far, replace=True)
    assert contents(far, COPY) == contents(lake, SOURCE)
    assert len(stored_objects(far)) == 3


@pytest.mark.parametrize("how", ["to-volume", "foreign"])
def test_killed_halfway_and_run_again_it_copies_nothing_twice(faulty_minio, make_volume, minio, how):
    target = make_volume("far", store="faulty_minio")
    lake = make_volume(store="faulty_minio") if how == "to-volume" else target
    foreign_table(lake, faulty_minio, MANY) if how == "foreign" else import_files(lake, SOURCE, MANY)
    before = stored_objects(target)
    faulty_minio.requests.clear()
    faulty_minio.inject(None, 15, "PUT", "/data/")
    faulty_minio.inject(Fault.HANG, math.inf, "PUT", "/data/")
    arguments = ["clone", SOURCE, COPY, "--deep", "--to-volume", str(target.directory)]
    with subprocess.Popen([CLONEFS, "--volume", lake.directory, *arguments]) as process:
        try:
            eventually(lambda: len(stored_objects(target)) == len(before) + 15, 60)
        finally:
            process.kill()
    assert COPY not in [table.name for table in target.ls()]
    assert target.gc().objects_deleted == 0
    eventually(lambda: len(data_writes(faulty_minio)) == 15)
    faulty_minio.heal()
    lake.clone(SOURCE, COPY, to_volume=target)
    assert sorted(data_writes(faulty_minio)) == sorted(stored_objects(target).keys() - before.keys())
    assert len(data_writes(faulty_minio)) == 30
    assert contents(target, COPY) == MANY
    assert target.status().orphaned_objects == 0


@pytest.mark.parametrize("elsewhere", [False, True])
def test_failing_while_its_tree_is_built_it_copies_nothing_twice(make_volume, monkeypatch, elsewhere):
    lake = make_volume()
    target = make_volume("far") if elsewhere else lake
    import_files(lake, SOURCE, MANY)
    monkeypatch.setattr(deep_clone, "_BATCH", 8)
    edit, edits = draft.Drafts.edit, iter(range(2))

    def failing(*args):
        if next(edits, None) is None:
            raise StoreError("cut off")
        edit(*args)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="cut off"):
        patch.setattr(draft.Drafts, "edit", failing)
        lake.clone(SOURCE, COPY, to_volume=target)
    copied = stored_objects(target)
    lake.clone(SOURCE, COPY, to_volume=target)
    assert stored_objects(target) == copied
    assert contents(target, COPY) == MANY


def test_abandoned_copies_are_collected_after_one_retention_period(lake, orders, monkeypatch):
    def interrupt(done, total):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        lake.clone(SOURCE, COPY, deep=True, progress=interrupt)
    assert lake.engine.read(lambda snap: objects.count_and_bytes(snap, "orphaned"))[0] == 3
    lake.clock.advance(days=8)
    lake.gc()
    assert len(stored_objects(lake)) == 3


def test_the_source_may_be_dropped_and_collected_during_the_copy(make_volume, monkeypatch):
    lake = make_volume(retention="0s")
    import_files(lake, SOURCE, MANY)
    monkeypatch.setattr(deep_clone, "_BATCH", 2)

    def drop_once(done, total):
        with clonefs.open(lake.directory) as other:
            if [table.name for table in other.ls()] == [SOURCE]:
                other.drop(SOURCE)
                other.gc()

    lake.clone(SOURCE, COPY, deep=True, progress=drop_once)
    lake.gc()
    assert contents(lake, COPY) == MANY
    assert len(stored_objects(lake)) == 30


def test_an_object_too_large_for_one_request_is_copied_in_parts(faulty_minio, make_volume, monkeypatch):
    monkeypatch.setattr("clonefs.store.s3_multipart.COPY_PART_BYTES", 5 << 20)
    lake, data = make_volume(store="faulty_minio"), os.urandom(11 << 20)
    import_files(lake, SOURCE, {"big": data})
    lake.clone(SOURCE, COPY, deep=True)
    assert sum("x-amz-copy-source-range" in request.headers for request in faulty_minio.requests) == 3
    assert contents(lake, COPY) == {"big": data}


def test_the_parts_of_a_copy_that_was_killed_do_not_outlast_the_next(faulty_minio, make_volume):
    lake = make_volume(store="faulty_minio")
    import_files(lake, SOURCE, {"f": b"f"})
    faulty_minio.inject(Fault.DENIED, math.inf, "PUT", "/data/")
    with pytest.raises(StoreError):
        lake.clone(SOURCE, COPY, deep=True)
    faulty_minio.heal()
    [(key, _, _)] = lake.engine.read(objects.orphans)
    client, bucket = faulty_minio.client(), lake.engine.store.url.split("/")[2]
    client.create_multipart_upload(Bucket=bucket, Key=f"lake/{key}")
    assert "Uploads" in client.list_multipart_uploads(Bucket=bucket, Prefix=f"lake/{key}")
    lake.clone(SOURCE, COPY, deep=True)
    assert "Uploads" not in client.list_multipart_uploads(Bucket=bucket, Prefix=f"lake/{key}")


def test_a_bad_destination_is_refused_before_anything_is_copied(lake, orders, make_volume, tmp_path):
    far = make_volume("far")
    import_files(far, COPY, {"a": b"1"})
    with pytest.raises(AlreadyExists, match="--replace"):
        lake.clone(SOURCE, COPY, to_volume=far)
    with pytest.raises(WrongLevel):
        lake.clone(SOURCE, "archive.silver", to_volume=far)
    far.set(COPY, protected=True)
    for source, destination in ((SOURCE, COPY), ("prod", "archive")):
        with pytest.raises(Refused, match="protected"):
            lake.clone(source, destination, to_volume=far, replace=True)
    assert len(stored_objects(far)) == 1
    missing = command(lake, "clone", SOURCE, COPY, "--to-volume", tmp_path / "none", status=1)
    assert "clonefs init" in missing.stderr


@pytest.mark.parametrize("stored_by", ["today", "0.1.0"])
def test_what_a_database_brings_from_another_volume_has_no_base_in_this_one(make_volume, stored_by):
    there, here = make_volume("there"), make_volume("here")
    # Made alike, so that the tables have the same id.
    import_files(there, "prod.s.t", {"f": parquet(customer=[42, 1])})
    import_files(here, "own.s.t", {"f": parquet(customer=[42, 2])})
    own = contents(here, "own.s.t")
    there.clone("prod", "copy", to_volume=here)

    def link_by_foreign_id(txn):
        copy, namesake = (namespace.find(txn, (database, "s", "t")) for database in ("copy", "own"))
        items.update(txn, copy, base=items.Base(namesake.id, "prod.s.t", 1, copy.base.time, 1, 1, 1))

    if stored_by == "0.1.0":
        here.engine.write(link_by_foreign_id)
    put(here, "copy.s.t", "g", parquet(customer=[3]))
    for name in ("copy.s", "copy.s.t"):
        with pytest.raises(Refused, match="another volume"):
            here.publish(name)
    assert here.describe("copy.s.t").base.name == "prod.s.t"
    here.purge("copy", where="customer = 42")
    assert contents(here, "own.s.t") == own
