"""Real readers and writers, through a real mount, on every kind of store."""

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

ROWS = pa.table(
    {"id": range(30_000), "text": [f"row {n}" for n in range(30_000)], "k": ["a@x.com", "b", "c"] * 10_000}
)


def write_with_duckdb(path):
    with duckdb.connect() as db:
        db.from_arrow(ROWS).write_parquet(str(path), partition_by=["k"], overwrite=True)


WRITERS = {
    "pyarrow": lambda path: ds.write_dataset(
        ROWS, path, format="parquet", partitioning=["k"], partitioning_flavor="hive"
    ),
    "pandas": lambda path: ROWS.to_pandas().to_parquet(path, partition_cols=["k"]),
    "polars": lambda path: (
        pl.from_arrow(ROWS).lazy().sink_parquet(pl.PartitionBy(path, key="k", include_key=False), mkdir=True)
    ),
    "duckdb": write_with_duckdb,
}
READERS = {
    "pyarrow": lambda path: ds.dataset(path, partitioning="hive").to_table(),
    "pandas": lambda path: pa.Table.from_pandas(pd.read_parquet(path).astype({"k": str})),
    "polars": lambda path: pl.read_parquet(path, hive_partitioning=True).to_arrow(),
    "duckdb": lambda path: pa.table(duckdb.read_parquet(f"{path}/*/*", hive_partitioning=True).arrow()),
}


@pytest.mark.parametrize("store", ["directory", "moto_server", "minio"])
def test_every_reader_reads_what_every_writer_wrote(make_volume, mount_volume, store):
    lake = make_volume(store=store)
    first = mount_volume(lake)
    (first.path / "db/s").mkdir(parents=True)
    for name, write in WRITERS.items():
        write(first.path / "db/s" / name)
        found = lake.describe(f"db.s.{name}")
        assert (found.rows, found.partition_columns) == (ROWS.num_rows, ["k"])
    first.umount()
    for reader, read in READERS.items():
        # A cache of its own, so that each reader's bytes come from the store.
        cold = mount_volume(lake, "--cache-dir", first.path.with_name(reader)).path
        for writer in WRITERS:
            found = read(cold / "db/s" / writer).select(ROWS.column_names).cast(ROWS.schema)
            assert found.sort_by("id").equals(ROWS), (writer, reader)


def test_the_cache_outlives_the_mount_and_serves_clones(
    faulty_minio, make_volume, mount_volume, orders_directory
):
    lake = make_volume(store="faulty_minio")
    lake.import_(orders_directory, "db.s.t")
    first = mount_volume(lake)
    rows = READERS["pyarrow"](first.path / "db/s/t")
    first.umount()
    lake.clone("db.s.t", "db.s.c")
    faulty_minio.requests.clear()
    assert READERS["pyarrow"](mount_volume(lake).path / "db/s/c") == rows
    assert [request.target for request in faulty_minio.requests if "/data/" in request.target] == []
