from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import deltalake
import pyarrow as pa
import pytest
from delta_views import (
    READERS,
    TABLE,
    commit,
    in_order,
    parquet_of,
    rows_of,
    with_datafusion,
    with_deltalake,
    with_polars,
    written_out,
)
from lakes import parquet

NOON = datetime(2026, 3, 1, 12, 0, 0, 123000)
IN_PATH = "2026-03-01 12%3A00%3A00.123"


def one_column(values, type=None, **options):
    return parquet_of(pa.table({"c": pa.array(values, type)}), **options)


SAME_ROWS = {
    "integers": {
        "a": parquet_of(
            pa.table(
                {
                    str(type): pa.array([2 ** (type.bit_width - ("u" not in str(type))) - 1, None], type)
                    for type in (
                        pa.int8(),
                        pa.int16(),
                        pa.int32(),
                        pa.int64(),
                        pa.uint8(),
                        pa.uint16(),
                        pa.uint32(),
                    )
                }
            )
        )
    },
    "others": {
        "a": parquet(
            flag=[True, None],
            single=pa.array([1.5, None], pa.float32()),
            day=[date(2026, 3, 1), None],
            money=pa.array([Decimal("-12345678901234567890.12"), None], pa.decimal128(38, 2)),
            raw=[b"\xff", None],
            fixed=pa.array([b"ab", None], pa.binary(2)),
            large=pa.array(["é", None], pa.large_string()),
            category=pa.array(["x", None]).dictionary_encode(),
            **{'odd "name", (x).y': [1, 2]},
        )
    },
    "naive timestamps": {"a": parquet(us=[NOON], ms=pa.array([NOON], pa.timestamp("ms")))},
    "instants": {"a": one_column([NOON], pa.timestamp("us", "UTC"))},
    "instants in a zone": {"a": one_column([NOON], pa.timestamp("ms", "Europe/Paris"))},
    "Spark's INT96": {"a": one_column([NOON], use_deprecated_int96_timestamps=True, store_schema=False)},
    "nested": {
        "a": parquet(
            list=[[1, None], None],
            struct=[{"at": NOON, "tags": ["x"]}, None],
            map=pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
        )
    },
    "only nulls": {"a": parquet(id=[1], c=[None])},
    "nulls in one file": {"a": parquet(id=[1], c=[None]), "b": parquet(id=[2], c=[5])},
    "a wider integer": {"a": one_column([1], pa.int32()), "b": one_column([2**40])},
    "a wider float": {"a": one_column([1.5], pa.float32()), "b": one_column([0.1])},
    "a new struct field": {"a": one_column([{"x": 1}]), "b": one_column([{"x": 2, "y": "z"}])},
    "typed partitions that are also in the files": {
        f"n=01/d=2026-03-01/b=true/m=1.50/t={IN_PATH}/z={IN_PATH}/a": parquet(
            id=[1],
            n=[1],
            d=[NOON.date()],
            b=[True],
            m=[Decimal("1.50")],
            t=[NOON],
            z=[NOON.replace(tzinfo=UTC)],
        )
    },
    "infinite partitions": {f"f={f}/a": parquet(id=[1], f=[f]) for f in (float("-inf"), 1e300, 1e-7)},
    "files outside the partitions": {"a": parquet(id=[1]), "k=1/b": parquet(id=[2])},
}


@pytest.mark.parametrize("case", SAME_ROWS)
def test_engines_read_the_tables_own_rows(lake, case):
    commit(lake, SAME_ROWS[case])
    path, wanted = written_out(lake), rows_of(lake, TABLE)
    for read in READERS:
        rows = read(path)
        assert len(rows) == len(wanted) and all(row in rows for row in wanted), (read, rows)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_nanoseconds_are_read_whole_or_refused_and_never_cut(lake, zone):
    at = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", zone))
    commit(lake, {"p=2023-11-14 22%3A13%3A20.123456789/a": parquet(c=at, p=at)})
    path = written_out(lake)
    assert with_datafusion(path) == [{"c": at[0].as_py(), "p": at[0].as_py()}]
    for read in (with_deltalake, with_polars):
        with pytest.raises(Exception, match="timestampNanos"):
            read(path)


@pytest.mark.parametrize(
    ("values", "features"),
    [
        (pa.array([[NOON]]), ["timestampNtz"]),
        (pa.array([[("k", NOON)]], pa.map_(pa.string(), pa.timestamp("us"))), ["timestampNtz"]),
        (pa.array([{"timestamp_ntz": 1}]), None),
    ],
)
def test_the_protocol_asks_for_a_feature_only_if_a_type_needs_it(lake, values, features):
    commit(lake, {"a": parquet(c=values)})
    assert deltalake.DeltaTable(written_out(lake)).protocol().reader_features == features


def test_a_change_of_partitions_or_types_logs_every_file_anew(lake):
    commit(lake, {"a": one_column([9], pa.int32())})
    commit(lake, {"k=1/b": one_column([2**40])})
    commit(lake, {"k=1/b": None})
    path = written_out(lake)
    for read in READERS:
        assert read(path, 1) == read(path, 3) == [{"c": 9}]
        assert in_order(read(path, 2)) == in_order([{"c": 9, "k": None}, {"c": 2**40, "k": "1"}])


def test_comments_and_messages_reach_the_log(lake):
    commit(lake, {"a": parquet(id=[1])})
    lake.set(TABLE, comment='the "orders"\nof 2026')
    lake.commit(TABLE, "month's end")
    table = deltalake.DeltaTable(written_out(lake))
    assert table.metadata().description == 'the "orders"\nof 2026'
    assert next(iter(table.history(1)))["userMetadata"] == "month's end"


INEXPRESSIBLE = {
    "c is time64": {"b": one_column([time(12)])},
    "c is uint64": {"b": one_column([2**63], pa.uint64())},
    "c.x is duration": {"b": one_column([{"x": 1}], pa.struct({"x": pa.duration("s")}))},
    "named id if case is ignored": {"b": parquet(ID=[1])},
    "id is string in the table but int64 in some files": {"b": parquet(id=["007"])},
    "k is the empty string": {"k=/b": parquet(id=[2])},
    "some files lie in no id= directory": {"id=2/b": parquet(id=[2])},
    "in the Delta format": {"_delta_log/0.json": b"{}"},
    "cannot be parsed": {"b": b"PAR1" + b"\xff" * 20 + (20).to_bytes(4, "little") + b"PAR1"},
}


@pytest.mark.parametrize("why", INEXPRESSIBLE)
def test_a_version_that_delta_cannot_express_says_why_and_spoils_no_other(lake, why):
    commit(lake, {"a": parquet(id=[1])})
    commit(lake, INEXPRESSIBLE[why])
    path = written_out(lake)
    assert why in Path(path, "_WHY_NOT_DELTA.txt").read_text()
    for read in READERS:
        with pytest.raises(Exception, match=why):
            read(path)
    lake.restore(f"{TABLE}@v1")
    path = written_out(lake)
    assert not Path(path, "_WHY_NOT_DELTA.txt").exists()
    for read in READERS:
        assert read(path, 1) == read(path, 3) == [{"id": 1}]


def test_a_table_made_and_changed_by_sql_reads_at_every_version(lake):
    lake.sql("""
        CREATE TABLE db.s.t (id INT NOT NULL COMMENT 'the key', day DATE, n INT) PARTITIONED BY (day, n);
        INSERT INTO db.s.t VALUES (1, '2026-03-01', 7), (2, NULL, -1), (3, '2026-03-02', NULL);
        ALTER TABLE db.s.t ADD COLUMN note STRING;
        UPDATE db.s.t SET note = 'x', n = 8 WHERE id = 1;
        DELETE FROM db.s.t;
    """)
    path = written_out(lake)
    for number, count in enumerate([0, 3, 3, 3, 0], 1):
        wanted = in_order(rows_of(lake, f"{TABLE}@v{number}"))
        assert len(wanted) == count
        for read in READERS:
            assert in_order(read(path, number)) == wanted
    assert deltalake.DeltaTable(path).schema().fields[0].metadata == {"comment": "the key"}
