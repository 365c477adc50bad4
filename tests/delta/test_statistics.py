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
            "day": [date(1900, 1, 1), date(9999, 12, 31), None, None],
            "at": [AT, datetime(1969, 12, 31, 23, 59, 59, 999999), None, None],
            "real": [1.0, math.nan, 2.0, 3.0],
            "nothing": pa.array([None] * 4, pa.int64()),
        }
    )
    files = {
        "a": parquet_of(table, row_group_size=2, store_decimal_as_integer=True),
        "b": parquet_of(table, write_statistics=False),
    }
    commit(lake, files)
    stats, without = logged(lake).values()
    assert (without["numRecords"], without["minValues"], stats["tightBounds"]) == (4, {}, False)
    assert {name: tuple(stats[part][name] for part in list(stats)[1:4]) for name in stats["minValues"]} == {
        "signed": (-5, 2**62, 2),
        "unsigned": (1, 2**32 - 1, 0),
        "text": ("a" * 32, "é" * 15 + "ê", 1),
        "money": (Decimal("-0.05"), Decimal("99.99"), 0),
        "day": ("1900-01-01", "9999-12-31", 2),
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


def with_footer_changed(old, new, values=(3, 9)):
    data = parquet_of(pa.table({"c": pa.array(values, pa.int32())}), store_schema=False)
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[start:-8]
    assert footer.count(old) == 1
    footer = footer.replace(old, new)
    return data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


ORDERS = b"\x19\x1c\x1c\0\0"
GREATEST, LEAST_AND_EXACT = b"\x28\x04\x09\0\0\0", b"\x18\x04\x03\0\0\0\x11\x11"
DOUBTFUL = {
    "no order": lambda: with_footer_changed(ORDERS, b""),
    "an unknown order": lambda: with_footer_changed(ORDERS, b"\x19\x1c\x9c\0\0"),
    "the least above the greatest": lambda: with_footer_changed(GREATEST, b"\x28\x04\x02\0\0\0"),
    "a bound of the wrong size": lambda: with_footer_changed(GREATEST, b"\x28\x01\x05"),
    "inexact": lambda: with_footer_changed(LEAST_AND_EXACT, b"\x18\x04\0\0\0\0\x11\x12"),
    "a dictionary": lambda: parquet(c=pa.array(["a", "z"]).dictionary_encode()),
    "a decimal as bytes": lambda: parquet(c=pa.array([Decimal("1.5")], pa.decimal128(9, 1))),
    "a date that may be Julian": lambda: parquet(c=[date(1000, 1, 6)]),
    "a time that may be Julian": lambda: parquet(c=[datetime(1899, 12, 31)]),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_bound_that_might_be_wrong_is_left_out(lake, case):
    commit(lake, {"doubtful": DOUBTFUL[case](), "sound": parquet(id=[1])})
    assert [stats["minValues"] for stats in logged(lake).values()] == [{}, {"id": 1}]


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
