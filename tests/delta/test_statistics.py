import json
import math
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from delta_views import commit, parquet_of, view_of, with_polars, written_out
from lakes import parquet, stored_objects

from clonefs.delta import actions

AT = datetime(2026, 3, 1, 12, 0, 0, 123456)


def logged(lake):
    lines = view_of(lake).generated(("_delta_log", f"{1:020}.json")).splitlines()
    adds = [action["add"] for action in map(json.loads, lines) if "add" in action]
    return {add["path"].split("/", 1)[1]: json.loads(add["stats"], parse_float=Decimal) for add in adds}


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_engines_skip_the_files_that_statistics_rule_out(lake, from_checkpoint):
    def day(n):
        at = AT.replace(day=n)
        return parquet(id=[n], text=[f"t{n}"], day=[at.date()], at=[at], utc=[at.replace(tzinfo=UTC)])

    commit(lake, {f"{n}.parquet": day(n) for n in (1, 2, 3)})
    if from_checkpoint:
        lake.commit("db.s.t")
        lake.clock.advance(days=8)
    path = written_out(lake)
    assert from_checkpoint == any(Path(path).glob("_delta_log/*.parquet"))
    for skipped in Path(path).glob("*/[13].parquet"):
        skipped.unlink()
    at = AT.replace(day=2)
    for column, value in {
        "id": 2,
        "text": "t2",
        "day": at.date(),
        "at": at,
        "utc": at.replace(tzinfo=UTC),
    }.items():
        assert pl.scan_delta(path).filter(pl.col(column) == value).collect()["id"].to_list() == [2]
        rows = deltalake.DeltaTable(path).to_pyarrow_dataset().to_table(filter=ds.field(column) == value)
        assert rows["id"].to_pylist() == [2]


def test_bounds_hold_every_value_of_every_row_group(lake):
    table = pa.table(
        {
            "signed": [None, None, -5, 2**62],
            "unsigned": pa.array([1, 2**32 - 1, 7, 7], pa.uint32()),
            "text": ["é" * 40, "a" * 40, "b", None],
            "escapes": ["\x01" * 30] * 4,
            "money": pa.array(map(Decimal, ["-0.05", "1", "2", "99.99"]), pa.decimal128(9, 2)),
            "wide": pa.array([Decimal(10**30)] * 4, pa.decimal128(38, 0)),
            "day": [date(1, 1, 1), date(9999, 12, 31), None, None],
            "at": [AT, datetime(1969, 12, 31, 23, 59, 59, 999999), None, None],
            "real": [1.0, math.nan, 2.0, 3.0],
            "nothing": pa.array([None] * 4, pa.int64()),
        }
    )
    commit(lake, {"a": parquet_of(table, row_group_size=2), "b": parquet_of(table, write_statistics=False)})
    assert logged(lake)["b"] == {"numRecords": 4, "minValues": {}, "maxValues": {}, "nullCount": {}}
    stats = logged(lake)["a"]
    assert {name: tuple(stats[part][name] for part in list(stats)[1:]) for name in stats["minValues"]} == {
        "signed": (-5, 2**62, 2),
        "unsigned": (1, 2**32 - 1, 0),
        "text": ("a" * 32, "é" * 15 + "ê", 1),
        "money": (Decimal("-0.05"), Decimal("99.99"), 0),
        "day": ("0001-01-01", "9999-12-31", 2),
        "at": ("1969-12-31T23:59:59.999", "2026-03-01T12:00:00.124", 2),
    }
    scan = pl.scan_delta(written_out(lake))
    for condition in (
        pl.col("real") > 5,
        pl.col("text") == "é" * 40,
        pl.col("at") >= AT,
        pl.col("text").is_null(),
    ):
        assert scan.filter(condition).collect().height == 2


def test_only_the_largest_files_of_a_huge_commit_cost_a_read(lake, monkeypatch):
    monkeypatch.setattr(actions, "MOST_WITH_BOUNDS", 2)
    commit(lake, {f"{n}": parquet(id=list(range(100 * n))) for n in range(1, 5)})
    assert [name for name, stats in logged(lake).items() if "minValues" in stats] == ["3", "4"]
    assert len(with_polars(written_out(lake))) == 1000


def test_a_lost_file_does_not_keep_readers_from_later_versions(make_volume):
    lake = make_volume(check=False)
    commit(lake, {"lost": parquet(id=[1])})
    lake.engine.store.delete(list(stored_objects(lake)))
    assert logged(lake)["lost"]["numRecords"] == 1
