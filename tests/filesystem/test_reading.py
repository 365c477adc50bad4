import errno
import pickle
import shutil
import time

import duckdb
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from delta_views import parquet_of, view_of, written_out
from lakes import eventually, files_under, import_files, parquet, put, stored_objects

import clonefs
from clonefs.catalog import objects
from clonefs.errors import CatalogUnavailable
from clonefs.filesystem.files import ReadFile
from clonefs.tables import locations

ORDERS = "prod/silver/orders"
FIRST = f"{ORDERS}/day=2026-03-01/part-0.parquet"


def test_every_engine_reads_a_head_and_a_version(lake, orders, fs, monkeypatch):
    put(lake, orders.name, "day=2026-03-04/new.parquet", parquet(id=[300], customer=[0], amount=[0.0]))
    monkeypatch.setenv("CLONEFS_VOLUME", str(lake.directory))
    connection = duckdb.connect()
    connection.register_filesystem(fs)
    for path, count in ((ORDERS, 301), (f"{ORDERS}@v1", 300)):
        url, ids = f"clonefs://{path}", list(range(count))
        frame = pd.read_parquet(url, storage_options={"volume": str(lake.directory)})
        assert frame.id.tolist() == ids and frame.day[299] == "2026-03-03"
        assert pd.read_parquet(url).id.tolist() == ids
        assert pq.read_table(path, filesystem=fs)["id"].to_pylist() == ids
        assert connection.sql(f"select list(id order by id) from '{url}/*/*.parquet'").fetchall() == [(ids,)]
        assert pl.read_parquet([fs.open(file) for file in fs.glob(f"{url}/*/*")])["id"].to_list() == ids


def test_at_paths_name_versions_and_are_never_listed(lake, orders, fs):
    original = fs.cat(FIRST)
    lake.tag(orders.name, "close")
    first = lake.log(orders.name)[0].time
    fs.pipe(FIRST, b"new")
    now = lake.resolve(orders.name, "0s ago")
    for suffix in ("v1", "close", "latest", f"{first:%Y%m%dT%H%M%S.%f}Z"):
        assert fs.cat(FIRST.replace("orders", f"orders@{suffix}")) == original
    assert fs.cat(FIRST.replace("orders", str(now).split(".", 2)[2])) == b"new"
    assert fs.ls("prod/silver", detail=False) == [ORDERS]
    with pytest.raises(FileNotFoundError, match="no version v9"):
        fs.ls(f"{ORDERS}@v9")


def test_the_delta_view_is_served_too(lake, orders, fs, tmp_path):
    fs.get(f"{ORDERS}@delta/", str(tmp_path / "view"), recursive=True)
    assert files_under(tmp_path / "view") == files_under(written_out(lake, view_of(lake, orders.name)))
    assert pl.read_delta(str(tmp_path / "view"))["id"].sort().to_list() == list(range(300))


def test_listings_agree_with_the_plain_directory(orders, orders_directory, fs):
    files = files_under(orders_directory)
    assert fs.ls("", detail=False) == fs.ls("clonefs:///", detail=False) == ["prod"]
    assert {name: info["size"] for name, info in fs.find("", detail=True).items()} == {
        f"{ORDERS}/{path}": len(data) for path, data in files.items()
    }
    assert fs.glob("prod/*/*/day=*0[12]") == [f"{ORDERS}/day=2026-03-01", f"{ORDERS}/day=2026-03-02"]
    assert fs.ls(FIRST) == [fs.info(f"clonefs://{FIRST}")]
    assert fs.find("prod", maxdepth=2, withdirs=True) == ["prod", "prod/silver", ORDERS]


def test_a_file_reads_as_a_local_one(lake, fs):
    data = b"".join(b"line %d\n" % number for number in range(40_000))
    import_files(lake, "db.s.t", {"text": data, "empty": b""})
    with fs.open("db/s/t/text") as file:
        assert file.readline() == b"line 0\n"
        assert bytes(file.read_buffer(100_000)) == data[7:100_007]
        assert file.read(5) == data[100_007:100_012]
        assert (file.seek(-3, 2), file.read(), file.read()) == (len(data) - 3, data[-3:], b"")
    assert fs.cat_file("db/s/t/text", 10, -10) == data[10:-10]
    assert fs.read_text("db/s/t/text") == data.decode()
    assert fs.cat("db/s/t/empty") == b""


@pytest.mark.parametrize(
    "path",
    [
        "nope",
        "a.b/c",
        "prod/silver/order/x",
        f"{ORDERS}@/x",
        f"{ORDERS}@v1@delta",
        f"{ORDERS}/../x",
        f"{FIRST}/x",
        "prod@v1",
    ],
)
def test_what_is_not_there_is_not_found(orders, fs, path):
    assert not fs.exists(path) and fs.find(path) == []
    for call in (fs.open, fs.info, fs.ls):
        with pytest.raises(FileNotFoundError):
            call(path)


def test_a_missing_volume_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no volume at"):
        fsspec.filesystem("clonefs", volume=tmp_path)


def test_a_failing_catalog_is_not_taken_for_an_empty_table(orders, fs, monkeypatch):
    def fail(*_):
        raise CatalogUnavailable("the catalog is down.")

    monkeypatch.setattr(locations, "resolve", fail)
    for call in (
        fs.exists,
        fs.isdir,
        fs.isfile,
        fs.find,
        lambda path: fs.glob(f"{path}/**"),
        lambda path: list(fs.walk(path)),
    ):
        with pytest.raises(OSError, match="down") as failure:
            call(ORDERS)
        assert failure.value.errno == errno.EIO


def test_an_open_file_keeps_its_bytes_through_a_drop_and_gc(lake, orders, orders_directory, fs):
    with fs.open(FIRST) as file:
        lake.set(orders.name, retention="0s")
        lake.drop(orders.name)
        lake.gc()
        assert len(stored_objects(lake)) == 1
        assert file.read() == (orders_directory / "day=2026-03-01/part-0.parquet").read_bytes()
    lake.gc()
    assert not stored_objects(lake)


def test_a_scan_is_fetched_ahead_and_fills_the_cache_that_datasets_use(s3_lake, monkeypatch):
    import_files(s3_lake, "db.s.t", {f"{n:02}": parquet(id=[n]) for n in range(12)})
    shutil.rmtree(s3_lake.engine.cache_directory, ignore_errors=True)
    keys, get = [], s3_lake.engine.store.get
    monkeypatch.setattr(s3_lake.engine.store, "get", lambda key, *rest: keys.append(key) or get(key, *rest))
    fs = fsspec.filesystem("clonefs", volume=s3_lake)
    for n in range(4):
        fs.cat(f"db/s/t/{n:02}")
    eventually(lambda: len(keys) > 4)
    assert s3_lake.table("db.s.t").to_pyarrow_dataset().to_table()["id"].to_pylist() == list(range(12))
    assert len(keys) == 12


def test_small_files_are_opened_with_few_queries_and_a_change_still_shows_at_once(lake, fs, monkeypatch):
    import_files(lake, "db.s.t", files := {f"{n:02}": parquet(id=[n]) for n in range(50)})
    loads, load = [], objects.load
    monkeypatch.setattr(objects, "load", lambda *args: loads.append(1) or load(*args))
    assert list(fs.cat("db/s/t/*").values()) == list(files.values())
    assert len(loads) <= 2
    with clonefs.open(lake.directory) as other:
        put(other, "db.s.t", "07", b"new")
    assert fs.cat("db/s/t/07") == b"new"


def test_a_pickled_file_system_finds_its_volume_from_any_directory(lake, orders, monkeypatch):
    monkeypatch.chdir(lake.directory.parent)
    sent = pickle.dumps(fs := fsspec.filesystem("clonefs", volume="lake"))
    monkeypatch.chdir("/")
    assert pickle.loads(sent) == fs
    assert pickle.loads(sent).cat(FIRST) == fs.cat(FIRST)


def test_duckdb_s_threads_get_their_own_bytes_from_one_slow_file(lake, fs, monkeypatch):
    numbers = pa.table({name: np.random.default_rng(0).permutation(500_000) for name in "abc"})
    import_files(lake, "db.s.t", {"a.parquet": parquet_of(numbers, row_group_size=50_000)})
    get = lake.engine.store.get
    monkeypatch.setattr(lake.engine.store, "get", lambda *args: time.sleep(0.005) or get(*args))
    seek = ReadFile.seek
    monkeypatch.setattr(ReadFile, "seek", lambda *args: (seek(*args), time.sleep(0.005))[0])
    connection = duckdb.connect(config={"threads": 4})
    connection.register_filesystem(fs)
    total = sum(range(500_000))
    assert connection.sql("select sum(a), sum(c) from 'clonefs://db/s/t/a.parquet'").fetchall() == [
        (total, total)
    ]
