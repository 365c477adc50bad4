"""The tables that are read and written. Each is generated once, from a fixed seed, and kept."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_QUICK_DIVISOR = 10


def _tpch(tables: str, parts: int, top: Path, divisor: int) -> None:
    options = [f"--scale-factor={3 / divisor}", f"--tables={tables}", f"--parts={max(2, parts // divisor)}"]
    subprocess.run(
        ["tpchgen-cli", "parquet", *options, f"--output-dir={top}"], check=True, capture_output=True
    )
    if "," not in tables:
        for file in (top / tables).iterdir():
            file.rename(top / file.name)
        (top / tables).rmdir()


def _numbers(top: Path, divisor: int, *, files: int, groups: int, rows: int, columns: int) -> None:
    """Columns `c0`, `c1`… of four bytes a value, which do not compress."""
    random = np.random.default_rng(0)
    schema = pa.schema([(f"c{column}", pa.int32()) for column in range(columns)])
    for file in range(files):
        path = top / f"part-{file:03}.parquet"
        with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
            for _ in range(groups):
                values = random.integers(0, 1 << 31, (columns, rows // divisor), np.int32)
                writer.write_table(pa.table(list(values), schema=schema), row_group_size=rows)


def _small(top: Path, divisor: int) -> None:
    random = np.random.default_rng(0)
    for file in range(500 // divisor):
        partition = top / f"day={file // (10 // divisor):02}"
        partition.mkdir(exist_ok=True)
        table = pa.table({f"c{column}": random.integers(0, 1 << 40, 3200) for column in range(4)})
        pq.write_table(table, partition / f"part-{file:03}.parquet", use_dictionary=False, compression="none")


def _nested(top: Path, divisor: int) -> None:
    random, rows = np.random.default_rng(0), 400_000 // divisor

    def numbers(count: int = rows) -> pa.Array:
        return pa.array(random.integers(0, 1 << 31, count, np.int32))

    def record(names: str, count: int = rows) -> pa.Array:
        return pa.StructArray.from_arrays([numbers(count) for _ in names], list(names))

    for file in range(16):
        items = pa.ListArray.from_arrays(np.arange(0, 3 * rows + 1, 3), record("xyz", 3 * rows))
        table = pa.table({"id": numbers(), "user": record("abcdef"), "items": items, "at": numbers()})
        pq.write_table(table, top / f"part-{file:03}.parquet", row_group_size=rows // 4, use_dictionary=False)


_MAKERS: dict[str, Callable[[Path, int], None]] = {
    "large": partial(_tpch, "lineitem", 24),
    "small": _small,
    "orders": partial(_tpch, "orders", 8),
    "customer": partial(_tpch, "customer", 2),
    "wide": partial(_numbers, files=12, groups=2, rows=10_000, columns=500),
    "nested": _nested,
    "huge": partial(_numbers, files=1, groups=42, rows=1_000_000, columns=30),
    "groups_1mb": partial(_numbers, files=12, groups=40, rows=12_500, columns=20),
    "groups_500mb": partial(_numbers, files=1, groups=2, rows=6_250_000, columns=20),
}


def dataset(home: Path, name: str, *, quick: bool) -> Path:
    top = home / ("quick" if quick else "full") / name
    if not top.exists():
        unfinished = top.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        _MAKERS[name](unfinished, _QUICK_DIVISOR if quick else 1)
        unfinished.rename(top)
    return top
