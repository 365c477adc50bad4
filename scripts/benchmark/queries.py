"""The reads that are timed. Each runs in a new process, whose clock starts once its libraries are loaded.

    python -m benchmark.queries QUERY ROOT

ROOT holds the tables: a directory, `s3://bucket` or `clonefs://database/schema`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

Query = Callable[[], object]

Q6 = """SELECT sum(l_extendedprice * l_discount) FROM {large} WHERE l_shipdate >= DATE '1994-01-01'
    AND l_shipdate < DATE '1995-01-01' AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24"""
_JOIN = """SELECT c_mktsegment, sum(l_quantity) FROM {large} JOIN {orders} ON l_orderkey = o_orderkey
    JOIN {customer} ON o_custkey = c_custkey WHERE o_orderdate < DATE '1993-01-01' GROUP BY 1 ORDER BY 1"""


class _Tables(dict[str, str]):
    def __init__(self, spell: Callable[[str], str]) -> None:
        self._spell = spell

    def __missing__(self, table: str) -> str:
        return self._spell(table)


def _duckdb(sql: str, root: str) -> Query:
    import duckdb

    db = duckdb.connect()
    db.execute("SET enable_progress_bar = false")
    if root.startswith("clonefs://"):
        import fsspec

        db.register_filesystem(fsspec.filesystem("clonefs"))
    tables = _Tables(lambda table: f"read_parquet('{root}/{table}/**/*.parquet')")
    return lambda: db.execute(sql.format_map(tables)).fetchall()


def _clonefs_sql(sql: str, root: str) -> Query:
    import clonefs
    import clonefs.sql.session

    volume, schema = clonefs.open(), root.removeprefix("clonefs://").replace("/", ".")
    statement = sql.format_map(_Tables(lambda table: f"{schema}.{table}"))
    return lambda: [tuple(row.values()) for row in volume.sql(statement).to_pylist()]


def _polars_flags(root: str) -> Query:
    import polars as pl

    def run() -> object:
        groups = pl.scan_parquet(f"{root}/large/").group_by("l_returnflag", "l_linestatus")
        return sorted(groups.agg(pl.col("l_quantity").sum()).collect().rows())

    return run


def _polars(table: str, columns: list[str], root: str) -> Query:
    import polars as pl

    return lambda: pl.scan_parquet(f"{root}/{table}/").select(pl.col(columns).max()).collect().rows()


def _arrow_filesystem(root: str) -> tuple[Any, str]:
    import pyarrow.fs

    if root.startswith("s3://"):
        endpoint, region = os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_REGION"]
        return pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=region), root.removeprefix("s3://")
    if root.startswith("clonefs://"):
        import fsspec

        return fsspec.filesystem("clonefs"), root.removeprefix("clonefs://")
    return pyarrow.fs.LocalFileSystem(), root


def _pyarrow(table: str, columns: list[str], root: str) -> Query:
    import pyarrow.compute as pc
    import pyarrow.dataset as ds

    filesystem, top = _arrow_filesystem(root)

    def run() -> object:
        rows = ds.dataset(f"{top}/{table}", filesystem=filesystem).to_table(columns)
        return [pc.sum(column).as_py() for column in rows.columns]

    return run


def _row_group(root: str) -> Query:
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    filesystem, top = _arrow_filesystem(root)

    def run() -> object:
        file = pq.ParquetFile(f"{top}/large/lineitem.2.parquet", filesystem=filesystem)
        return pc.sum(file.read_row_group(1)["l_quantity"]).as_py()

    return run


def every_byte(top: Path) -> str:
    """Reads as `cat` does: one file after another, 128 KiB at a time."""
    from xxhash import xxh3_64

    digest, buffer = xxh3_64(), memoryview(bytearray(128 << 10))
    for path in sorted(top.rglob("*.parquet")):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
    return digest.hexdigest()


def _at_once(names: list[str], root: str) -> Query:
    queries = [QUERIES[name](root) for name in names]
    return lambda: list(ThreadPoolExecutor(len(queries)).map(lambda query: query(), queries))


def _three_sums(table: str, *columns: str) -> Callable[[str], Query]:
    return partial(_duckdb, f"SELECT {', '.join(f'sum({column})' for column in columns)} FROM {{{table}}}")


QUERIES: dict[str, Callable[[str], Query]] = {
    "q6": partial(_duckdb, Q6),
    "polars": _polars_flags,
    "pyarrow": partial(_pyarrow, "large", ["l_quantity", "l_extendedprice"]),
    "duckdb-small": _three_sums("small", "c0", "c1", "c3"),
    "polars-small": partial(_polars, "small", ["c0", "c1", "c3"]),
    "every-byte": lambda root: partial(every_byte, Path(root, "large")),
    "row-group": _row_group,
    "partition": partial(_polars, "small/day=17", ["c0", "c1", "c3"]),
    "key": partial(
        _duckdb, "SELECT sum(l_quantity), count(l_comment) FROM {large} WHERE l_orderkey = 1000001"
    ),
    "500-columns": partial(_pyarrow, "wide", ["c7", "c200", "c411"]),
    "nested": _three_sums("nested", "id", '"user".b', '"user".e'),
    "5gb-file": _three_sums("huge", "c3", "c11", "c25"),
    "1mb-groups": _three_sums("groups_1mb", "c2", "c9", "c10"),
    "500mb-groups": partial(_polars, "groups_500mb", ["c2", "c9", "c17"]),
    "two-queries": partial(_at_once, ["q6", "polars"]),
    "join": partial(_duckdb, _JOIN),
    "sql-q6": partial(_clonefs_sql, Q6),
}


def main(name: str, root: str) -> None:
    query = QUERIES[name](root)
    began, cpu = time.perf_counter(), time.process_time()
    answer = query()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(json.dumps({"seconds": seconds, "cpu_seconds": cpu, "answer": str(answer)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
