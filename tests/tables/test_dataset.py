import gc
import os
import pickle
import shutil
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from delta_views import in_order, parquet_of
from lakes import eventually, import_files, parquet, put, stored_objects

import clonefs
from clonefs.errors import Refused


def dataset_of(lake, files):
    import_files(lake, "db.s.t", files)
    return lake.table("db.s.t").to_pyarrow_dataset()


def count_gets(lake, monkeypatch):
    keys, get = [], lake.engine.store.get
    monkeypatch.setattr(lake.engine.store, "get", lambda key, *rest: keys.append(key) or get(key, *rest))
    return keys


def test_every_engine_reads_the_rows_of_the_plain_files(orders, orders_directory):
    plain = f"read_parquet('{orders_directory}/*/*', hive_types = {{day: text}})"
    wanted = in_order(
        duckdb.sql(f"from {plain} where id % 7 = 0 and day > '2026-03-01'").to_arrow_table().to_pylist()
    )
    rows = orders.to_pyarrow_dataset()
    frame = rows.to_table().to_pandas()
    lazy = pl.scan_pyarrow_dataset(rows).filter(pl.col("id") % 7 == 0, pl.col("day") > "2026-03-01")
    assert len(wanted) == 28
    assert (
        in_order(duckdb.sql("from rows where id % 7 = 0 and day > '2026-03-01'").to_arrow_table().to_pylist())
        == wanted
    )
    assert in_order(lazy.collect().to_dicts()) == wanted
    assert in_order(frame[(frame.id % 7 == 0) & (frame.day > "2026-03-01")].to_dict("records")) == wanted


LAKES = {
    "only data files count": (
        {
            "no-extension": parquet(id=[1]),
            "b.parq": parquet(id=[2]),
            "_k=1/c": parquet(id=[3]),
            **dict.fromkeys(("_metadata", ".hidden", "_temporary/0/d.parquet"), parquet(id=[-1])),
            "_SUCCESS": b"",
            "notes.parquet": b"id\n4\n",
            "unfinished.parquet": parquet(id=[5])[:-9],
        },
        [{"id": 1, "_k": None}, {"id": 2, "_k": None}, {"id": 3, "_k": "1"}],
    ),
    "partition values are text, decoded once": (
        {f"k={k}/a": parquet(id=[1]) for k in ("007", "a%2Fb%2525", "__HIVE_DEFAULT_PARTITION__", "")},
        [{"id": 1, "k": k} for k in ("007", "a/b%25", None, "")],
    ),
    "a partition column in the file is one column": (
        {"d=2026-03-01/a": parquet(d=[date(2026, 3, 1)]), "d=March/a": parquet(d=[date(2026, 3, 2)])},
        [{"d": date(2026, 3, 1)}, {"d": date(2026, 3, 2)}],
    ),
    "columns are united by name": (
        {
            "a": parquet(x=pa.array([1], pa.int32()), s=[{"p": 1}]),
            "b": parquet(y=["b"], x=[2**40], s=[{"q": 2}]),
        },
        [{"x": 1, "y": None, "s": {"p": 1, "q": None}}, {"x": 2**40, "y": "b", "s": {"p": None, "q": 2}}],
    ),
    "text holds a number": (
        {"a": parquet(x=[7]), "b": parquet(x=["007"]), "c": parquet(x=pa.array(["c"]).dictionary_encode())},
        [{"x": "7"}, {"x": "007"}, {"x": "c"}],
    ),
    "a narrower type in the first file cuts no value of the second": (
        {
            "a": parquet(
                flag=[True], day=[date(2026, 3, 1)], n=pa.array([5], pa.int32()), deep=[[{"x": True}]]
            ),
            "b": parquet(flag=[5], day=[datetime(2026, 3, 1, 12)], n=[date(2026, 3, 1)], deep=[[{"x": 5}]]),
        },
        [
            {"flag": 1, "day": datetime(2026, 3, 1), "n": "5", "deep": [{"x": 1}]},
            {"flag": 5, "day": datetime(2026, 3, 1, 12), "n": "2026-03-01", "deep": [{"x": 5}]},
        ],
    ),
    "a decimal beside other numbers": (
        {
            "a": parquet(i=[2**63 - 1], f=pa.array([1.5], pa.float32())),
            "b": parquet(i=[Decimal("0.5")], f=[Decimal("16777217.5")]),
        },
        [{"i": Decimal(f"{2**63 - 1}.0"), "f": 1.5}, {"i": Decimal("0.5"), "f": 16777217.5}],
    ),
    "INT96 does not wrap around": (
        {"a": parquet_of(pa.table({"t": [datetime(9999, 12, 31)]}), use_deprecated_int96_timestamps=True)},
        [{"t": datetime(9999, 12, 31)}],
    ),
}


@pytest.mark.parametrize("case", LAKES)
def test_files_that_people_keep_in_lakes(lake, case):
    files, rows = LAKES[case]
    assert in_order(dataset_of(lake, files).to_table().to_pylist()) == in_order(rows)


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"_delta_log/0.json": b"{}"}, "Delta"),
        ({"metadata/v1.metadata.json": b"{}"}, "Iceberg"),
        ({".hoodie/hoodie.properties": b"x"}, "Hudi"),
        ({"b": b"PARE" + bytes(20) + (20).to_bytes(4, "little") + b"PARE"}, "footer of b is encrypted"),
        ({"a": b"id\n1\n"}, "no Parquet file"),
        ({"id=one/b": parquet(x=[1])}, "'one', which is no int64"),
    ],
)
def test_files_that_are_not_the_rows_are_refused(lake, other, why):
    with pytest.raises(Refused, match=why):
        dataset_of(lake, {"a": parquet(id=[1]), **other})


def test_a_filter_on_a_partition_reads_only_its_files(lake, orders, monkeypatch):
    rows, keys = orders.to_pyarrow_dataset(), count_gets(lake, monkeypatch)
    assert rows.to_table(filter=ds.field("day") == "2026-03-02").num_rows == 100
    assert duckdb.sql("select sum(id) from rows where day = '2026-03-02'").fetchall() == [(14950,)]
    assert len(set(keys)) == 1


def test_a_scan_keeps_its_version_through_a_drop_and_gc(lake, orders):
    put(lake, orders.name, "day=2026-03-04/unversioned.parquet", parquet(id=[300]))
    scanner = clonefs.open(lake.directory).table(orders.name).to_pyarrow_dataset().scanner(columns=["id"])
    gc.collect()
    put(lake, orders.name, "day=2026-03-04/unversioned.parquet", parquet(id=[-1]))
    lake.set(orders.name, retention="0s")
    lake.drop(orders.name)
    # Wait until the reader's lease has seen all this, so that only its pin keeps the files.
    eventually(lambda: lake.gc() and len(stored_objects(lake)) == 4)
    assert scanner.to_table()["id"].to_pylist() == list(range(301))
    del scanner
    eventually(lambda: lake.gc() and not stored_objects(lake))


def test_a_clone_is_read_from_the_cache_that_its_base_filled(s3_lake, orders_directory, monkeypatch):
    s3_lake.import_(orders_directory, "db.s.t")
    shutil.rmtree(s3_lake.engine.cache_directory, ignore_errors=True)
    keys = count_gets(s3_lake, monkeypatch)
    rows = s3_lake.table("db.s.t").to_pyarrow_dataset().to_table()
    assert len(keys) == 3
    assert s3_lake.clone("db.s.t", "db.s.copy").to_pyarrow_dataset().to_table() == rows
    assert len([key for key in keys if key.startswith("data/")]) == 3


def test_a_damaged_file_fails_the_scan(make_volume):
    lake = make_volume(check=False)
    rows = dataset_of(lake, {"a": parquet(id=[1, 2, 3])})
    [stored] = [path for path in (lake.directory / "store/data").rglob("*") if path.is_file()]
    stored.chmod(0o600)
    stored.write_bytes(stored.read_bytes().replace(b"\x02\x00\x00", b"\x07\x00\x00"))
    with pytest.raises(clonefs.ClonefsError, match="checksum"):
        rows.to_table()


def test_a_dataset_can_be_sent_to_another_process(orders):
    rows = orders.to_pyarrow_dataset()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).to_table().num_rows)"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(rows), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"300\n", b"")


def test_a_forked_worker_reads_its_parent_s_dataset(make_volume, orders_directory):
    lake = make_volume(store="minio", catalog="postgres")
    lake.import_(orders_directory, "db.s.t")
    shutil.rmtree(lake.engine.cache_directory, ignore_errors=True)
    script = f"""import clonefs, os
rows = clonefs.open({str(lake.directory)!r}).table("db.s.t").to_pyarrow_dataset()
next(rows.get_fragments()).count_rows()
if not (child := os.fork()):
    os._exit(rows.to_table().num_rows // 100)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), rows.to_table().num_rows)"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"3 300\n"


@pytest.mark.parametrize(
    "unfinished",
    [
        "import duckdb; duckdb.sql('from rows limit 1').fetchall()",
        "reader = rows.scanner().to_reader(); reader.read_next_batch()",
        "ds.dataset('db/s/t', filesystem=fsspec.filesystem('clonefs')).head(1)",
    ],
)
def test_a_process_exits_cleanly_while_a_scan_is_unfinished(lake, unfinished):
    import_files(lake, "db.s.t", dict.fromkeys(map(str, range(100)), parquet(id=list(range(100_000)))))
    script = f"""import clonefs, fsspec, pyarrow.dataset as ds
rows = clonefs.open().table('db.s.t').to_pyarrow_dataset()
{unfinished}"""
    environment = os.environ | {"CLONEFS_VOLUME": str(lake.directory)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
