"""What real readers make a real mount fetch from a distant store. Bytes and requests, never time."""

import subprocess
import sys
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from benchmark.measuring import Sample, bytes_in_page_cache, metered
from local_servers import Delayed

import clonefs

pytestmark = pytest.mark.xdist_group("traffic")
COLUMNS = ["l_quantity", "l_discount"]
TABLE = "tpch/tiny/lineitem"


def with_duckdb(top):
    with duckdb.connect() as db:
        return db.execute(f"SELECT sum(l_quantity), sum(l_discount) FROM '{top}/*.parquet'").fetchall()


def with_polars(top):
    return list(pl.scan_parquet(top).select(pl.col(COLUMNS).sum()).collect().row(0))


def with_pyarrow(top):
    return [pc.sum(column).as_py() for column in ds.dataset(top).to_table(COLUMNS).columns]


@pytest.fixture(scope="module")
def lineitem(tmp_path_factory):
    top, tool = tmp_path_factory.mktemp("tpch"), Path(sys.executable).with_name("tpchgen-cli")
    options = ["--scale-factor=0.4", "--tables=lineitem", "--parts=4", f"--output-dir={top}"]
    subprocess.run([tool, "parquet", *options], check=True, capture_output=True)
    return top / "lineitem"


@pytest.fixture(scope="module")
def link(minio):
    with Delayed(minio) as delayed:
        yield delayed


@pytest.fixture(scope="module")
def distant(minio, link, lineitem, tmp_path_factory):
    home, store = tmp_path_factory.mktemp("distant") / "lake", f"{minio.new_bucket()}/lake"
    with clonefs.init(home, store=store, endpoint=link.endpoint) as volume:
        volume.import_(lineitem, TABLE.replace("/", "."))
        yield volume
        assert volume.fsck().problems == []


@pytest.fixture
def cold(distant, mount_volume, tmp_path):
    """Read-only, as a writable mount looks at the journal now and then."""
    return mount_volume(distant, "--read-only", "--cache-dir", tmp_path / "cache").path


def traffic(link, read, path, local_path):
    def checked():
        assert read(path) == read(local_path)
        return Sample(0)

    return metered(checked, link)


@pytest.mark.parametrize("scan", [with_duckdb, with_polars, with_pyarrow])
def test_a_cold_scan_of_two_narrow_columns_fetches_under_a_quarter_of_the_table(scan, cold, link, lineitem):
    fetched = traffic(link, scan, cold / TABLE, lineitem).fetched_bytes
    assert 0 < fetched < sum(file.stat().st_size for file in lineitem.iterdir()) / 4
    assert fetched < 2 * bytes_in_page_cache(cold / TABLE)


def test_a_lookup_of_one_row_group_fetches_little_else(cold, link, lineitem):
    def read(top):
        return pq.ParquetFile(top / "lineitem.2.parquet").read_row_group(1)

    group = pq.read_metadata(lineitem / "lineitem.2.parquet").row_group(1)
    size = sum(group.column(index).total_compressed_size for index in range(group.num_columns))
    assert size < traffic(link, read, cold / TABLE, lineitem).fetched_bytes < 1.5 * size


def test_the_first_scan_of_a_clone_whose_base_is_warm_asks_the_store_nothing(distant, cold, link, lineitem):
    def read(top):
        return {file.name: file.read_bytes() for file in top.iterdir()}

    assert traffic(link, read, cold / TABLE, lineitem).requests > 0
    distant.clone(TABLE.replace("/", "."), "dev.me.lineitem")
    assert traffic(link, with_duckdb, cold / "dev/me/lineitem", lineitem).requests == 0
