import math
import os

import pytest
from faulty_proxy import Fault
from lakes import (
    command,
    contents,
    files_under,
    import_files,
    parquet,
    put,
    remove,
    stored_objects,
    write_files,
)

from clonefs.errors import (
    AlreadyExists,
    Conflict,
    ConstraintViolated,
    Damaged,
    InvalidInput,
    NotFound,
    StoreError,
)
from clonefs.tables.transfer import importing

TABLE = "prod.s.t"
FILES = {"day=1/a.parquet": parquet(id=[1, 2]), "day=2/b c+é%2F.parquet": parquet(id=[3]), "_SUCCESS": b""}


class Bucket:
    """Somebody else's lake."""

    def __init__(self, server, files, *, versioned=False):
        self.s3, self.name = server.client(), server.new_bucket().removeprefix("s3://")
        self.url = f"s3://{self.name}/t"
        if versioned:
            self.s3.put_bucket_versioning(Bucket=self.name, VersioningConfiguration={"Status": "Enabled"})
        self.put(files)

    def put(self, files):
        for path, data in files.items():
            self.s3.put_object(Bucket=self.name, Key=f"t/{path}", Body=data)

    def delete(self, path):
        self.s3.delete_object(Bucket=self.name, Key=f"t/{path}")

    def requests(self, proxy):
        return [request for request in proxy.requests if self.name in request.target]


def test_a_directory_is_copied_with_its_times_and_equal_files_are_stored_once(any_lake, tmp_path):
    source = write_files(tmp_path / "source", FILES | {"again": FILES["day=1/a.parquet"]})
    (source / "link").symlink_to(source / "again")
    report = any_lake.import_(source, TABLE)
    assert contents(any_lake, TABLE) == files_under(source)
    assert (report.files, report.bytes_moved) == (5, sum(map(len, FILES.values())))
    with pytest.raises(AlreadyExists, match="--replace"):
        any_lake.import_(source, TABLE)
    any_lake.import_(source / "again", "prod.s.single")
    assert contents(any_lake, "prod.s.single") == {"again": FILES["day=1/a.parquet"]}


def test_each_subdirectory_becomes_a_table_in_one_transaction(lake, tmp_path):
    one = parquet(id=[1])
    files = {
        "orders/day=1/a": one,
        "parts/a": one,
        "nation.parquet": one,
        "README": b"1",
        "_temporary/x": one,
    }
    done = command(lake, "import", write_files(tmp_path / "source", files), "prod.s")
    assert [(t.name, t.rows) for t in lake.ls()] == [
        (f"prod.s.{n}", 1) for n in ("nation", "orders", "parts")
    ]
    assert len({version.transaction for version in lake.log()}) == 1
    assert "README, _temporary" in done.stderr
    lake.drop("prod.s.nation")
    with pytest.raises(AlreadyExists):
        lake.import_(tmp_path / "source", "prod.s")
    assert len(lake.ls()) == 2
    with pytest.raises(InvalidInput, match="the source is one table"):
        lake.import_(tmp_path / "source/orders", "prod.orders")


def test_replace_is_one_version_that_moves_only_what_differs(lake, monkeypatch):
    monkeypatch.setattr(importing, "_BATCH_FILES", 2)
    old = FILES | {"file": b"1", "directory/x": b"2", "gone/deep/x": b"3"}
    new = FILES | {"day=1/a.parquet": b"0123456789", "file/x": b"1", "directory": b"2"}
    import_files(lake, TABLE, old)
    lake.set(TABLE, comment="kept")
    assert import_files(lake, TABLE, new, replace=True).bytes_moved == 10
    assert (contents(lake, f"{TABLE}@v2"), contents(lake, f"{TABLE}@v3")) == (old, new)
    assert (lake.describe(TABLE).version, lake.describe(TABLE).comment) == (3, "kept")


def test_replaced_bytes_never_show_the_old_size_and_time(lake, tmp_path):
    times = []
    for number, data in enumerate((b"old", b"new")):
        os.utime(write_files(tmp_path / "source", {"a": data}) / "a", (1000, 1000))
        lake.import_(tmp_path / "source", TABLE, replace=True)
        lake.export(TABLE, tmp_path / f"out{number}")
        times.append((tmp_path / f"out{number}/a").stat().st_mtime)
    assert times[0] == 1000 < times[1]


def test_replace_must_meet_the_tables_constraints(lake):
    import_files(lake, TABLE, {"a": parquet(id=[1])})
    lake.sql(f"ALTER TABLE {TABLE} ADD CONSTRAINT positive CHECK (id > 0)")
    with pytest.raises(ConstraintViolated, match="positive"):
        import_files(lake, TABLE, {"a": parquet(id=[-1])}, replace=True)
    import_files(lake, TABLE, good := {"a": parquet(id=[2])}, replace=True)
    assert contents(lake, TABLE) == good


@pytest.mark.parametrize("in_place", [False, True])
def test_a_refresh_from_s3_fetches_only_what_changed(faulty_minio, make_volume, in_place):
    lake, source = make_volume(store="faulty_minio"), Bucket(faulty_minio, FILES | {"gone": b"1"})
    lake.import_(source.url, TABLE, in_place=in_place)
    source.put(changed := {"day=1/a.parquet": parquet(id=[9])})
    source.delete("gone")
    faulty_minio.requests.clear()
    lake.import_(source.url.replace("s3:", "s3a:") + "/", TABLE, in_place=in_place, replace=True)
    fetched = {r.target.partition("?")[0] for r in source.requests(faulty_minio) if "/t/" in r.target}
    assert [target.rpartition("/")[2] for target in fetched] == ["a.parquet"]
    assert contents(lake, TABLE) == FILES | changed


def test_in_place_reads_only_listings_and_footers_and_says_what_that_means(faulty_minio, make_volume):
    lake, large = make_volume(store="faulty_minio"), parquet(raw=[os.urandom(1000) for _ in range(1000)])
    source = Bucket(faulty_minio, FILES | {"large": large})
    done = command(lake, "import", source.url, TABLE, "--in-place")
    assert "history depend" in done.stderr and "clone --deep" in done.stderr
    [read] = [request for request in source.requests(faulty_minio) if "/t/large" in request.target]
    assert read.headers["range"] == f"bytes={len(large) - (128 << 10)}-{len(large) - 1}"
    found = lake.describe(TABLE)
    assert (stored_objects(lake), found.rows, found.foreign_bytes) == ({}, 1003, found.bytes)
    assert lake.files(TABLE)[-1].url == f"{source.url}/large"
    assert contents(lake, TABLE) == FILES | {"large": large}


def test_nothing_changes_or_deletes_a_source_object(faulty_minio, make_volume):
    lake, source = make_volume(store="faulty_minio", retention="0s"), Bucket(faulty_minio, FILES)
    lake.import_(source.url, TABLE, in_place=True)
    lake.clone(TABLE, "dev.s.shallow")
    lake.clone(TABLE, "dev.s.deep", deep=True)
    put(lake, "dev.s.shallow", "day=1/a.parquet", parquet(id=[7]))
    remove(lake, "dev.s.shallow", "day=2/b c+é%2F.parquet")
    assert [survivor.kind for survivor in lake.purge(TABLE, where="id = 1").survivors] == ["foreign"]
    lake.drop("prod", recursive=True)
    lake.purge("prod", history=True)
    lake.drop("dev", recursive=True)
    lake.gc()
    lake.fsck(deep=True, repair=True)
    assert (lake.du().foreign_bytes, stored_objects(lake)) == (0, {})
    assert {request.method for request in source.requests(faulty_minio)} <= {"GET", "HEAD"}
    lake.import_(source.url, TABLE)
    assert contents(lake, TABLE) == FILES


def test_written_bytes_are_never_shared_with_a_source_object(s3_lake, minio):
    source = Bucket(minio, FILES)
    s3_lake.import_(source.url, TABLE, in_place=True)
    assert import_files(s3_lake, "prod.s.own", FILES).bytes_moved == sum(map(len, FILES.values()))


@pytest.mark.parametrize("versioned", [False, True])
def test_an_object_overwritten_from_outside_is_its_recorded_version_or_a_named_error(
    make_volume, minio, versioned
):
    server, lake = minio, make_volume(check=False)
    old = {"changed": parquet(id=[1]), "deleted": parquet(id=[2])}
    source = Bucket(server, old, versioned=versioned)
    for name in old:
        lake.import_(f"{source.url}/{name}", f"prod.s.{name}", in_place=True, endpoint=server.endpoint)
    source.put({"changed": parquet(id=[3])})
    source.delete("deleted")
    for name, data in old.items():
        if versioned:
            assert contents(lake, f"prod.s.{name}") == {name: data}
            continue
        with pytest.raises(Damaged, match=f"{source.url}/{name} was imported in place"):
            contents(lake, f"prod.s.{name}")
        with pytest.raises(Exception, match=f"{source.url}/{name} was imported in place"):
            lake.table(f"prod.s.{name}").to_pyarrow_dataset().to_table()
    lake.import_(source.url, "prod.s.changed", in_place=True, replace=True, endpoint=server.endpoint)
    assert contents(lake, "prod.s.changed") == {"changed": parquet(id=[3])}


def test_a_deep_clone_onto_itself_ends_the_dependence_on_the_source(make_volume, minio):
    lake, source = make_volume(store="minio"), Bucket(minio, FILES)
    lake.import_(source.url, TABLE, in_place=True)
    lake.clone("prod", "prod", deep=True, replace=True)
    assert (lake.describe(TABLE).kind, lake.describe(TABLE).foreign_bytes) == ("table", 0)
    assert lake.import_(source.url, TABLE, replace=True).bytes_moved == 0
    lake.purge("prod", history=True)
    for path in FILES:
        source.delete(path)
    assert contents(lake, TABLE) == FILES


def test_a_failed_import_leaves_no_table_and_a_second_one_works(faulty_minio, make_volume):
    lake = make_volume(store="faulty_minio")
    faulty_minio.inject(None, 1, "PUT", "/data/")
    faulty_minio.inject(Fault.DENIED, math.inf, "PUT", "/data/")
    with pytest.raises(StoreError):
        import_files(lake, TABLE, FILES)
    assert lake.ls() == []
    faulty_minio.heal()
    import_files(lake, TABLE, FILES)
    lake.clock.advance(days=8)
    lake.gc()
    assert (contents(lake, TABLE), len(stored_objects(lake))) == (FILES, 2)


@pytest.mark.parametrize("change", ["write", "remove"])
def test_a_source_that_changes_meanwhile_is_not_imported(lake, tmp_path, monkeypatch, change):
    source, store = write_files(tmp_path / "source", {"a": b"old"}), lake.engine.store.put

    def meddling(key, path):
        path.write_bytes(b"newer") if change == "write" else path.unlink()
        store(key, b"old")

    with monkeypatch.context() as patch, pytest.raises((Conflict, InvalidInput), match="source/a"):
        patch.setattr(lake.engine.store, "put", meddling)
        lake.import_(source, TABLE)
    assert lake.ls() == []


@pytest.mark.parametrize("part", ["", "catalog.sqlite", "catalog.sqlite-shm", "store"])
def test_the_volumes_own_files_are_not_imported_through_a_link(lake, tmp_path, part):
    source = write_files(tmp_path / "source", {"fine": b"1"})
    (source / "link").symlink_to(lake.directory / part)
    with pytest.raises(InvalidInput, match="part of this volume itself"):
        lake.import_(source, TABLE)


def test_bad_sources_are_named(lake, tmp_path, minio):
    odd = write_files(tmp_path / "odd", {"fine": b"1", os.fsdecode(b"latin\xe9"): b"1"})
    os.mkfifo(odd / "pipe")
    (odd / "loop").symlink_to(odd)
    (odd / "dangling").symlink_to("nowhere")
    (tmp_path / "empty").mkdir()
    for source, options, error, words in [
        (odd, {}, InvalidInput, "dangling.*loop.*pipe.*latin"),
        (tmp_path / "missing", {}, NotFound, "No such file"),
        (tmp_path / "empty", {}, NotFound, "no files"),
        (odd, {"in_place": True}, InvalidInput, "is local"),
        (tmp_path, {}, InvalidInput, "own store"),
        ("gs://bucket/t", {}, InvalidInput, "not supported"),
        (f"{minio.new_bucket()}/t", {"endpoint": minio.endpoint}, NotFound, "nothing at"),
        ("s3://no-such-bucket/t", {"endpoint": minio.endpoint}, StoreError, "no-such-bucket"),
    ]:
        with pytest.raises(error, match=words):
            lake.import_(source, TABLE, **options)
    assert (lake.ls(), stored_objects(lake)) == ([], {})


@pytest.mark.parametrize("in_place", [False, True])
def test_folder_keys_are_directories(lake, moto_server, tmp_path, in_place):
    source = Bucket(moto_server, {"": b"", "a/": b"", "a/f": b"1", "empty/": b"", "old_$folder$": b""})
    lake.import_(source.url, TABLE, endpoint=moto_server.endpoint, in_place=in_place)
    lake.export(TABLE, out := tmp_path / "out")
    assert (files_under(out), sorted(os.listdir(out))) == ({"a/f": b"1"}, ["a", "empty", "old"])


def test_keys_that_cannot_be_files_fail_the_import_and_are_listed(lake, moto_server):
    bad = ["two//slashes", "up/../x", "n" * 256, "both/inner"]
    source = Bucket(moto_server, dict.fromkeys([*bad, "both", "fine"], b"1"))
    source.s3.put_object(Bucket=source.name, Key="t/frozen", Body=b"1", StorageClass="GLACIER")
    with pytest.raises(InvalidInput) as raised:
        lake.import_(source.url, TABLE, endpoint=moto_server.endpoint)
    assert all(repr(key) in str(raised.value) for key in [*bad, "frozen"])
    assert ("fine" not in str(raised.value), lake.ls()) == (True, [])
