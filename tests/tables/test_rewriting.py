"""Finding and rewriting the files that hold a row, as `purge --where` does."""

import io
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakes import contents, import_files, parquet

from clonefs.errors import Damaged, InvalidInput, Refused
from clonefs.tables import history, namespace, reading
from clonefs.tables.draft import Drafts
from clonefs.tables.rows import file_style, rewriting
from clonefs.tables.rows.duck import Duck
from clonefs.tables.rows.row_draft import RowDraft
from clonefs.tables.rows.rows import Rows

NAME = "a.b.t"


def matching(lake, name, predicate):
    with reading.open_table(lake.engine, lake.resolve(name)) as opened, Duck(lake.engine) as duck:
        return {"/".join(file.path): count for file, count in Rows(duck, opened).matching(predicate)}


def delete(lake, name, predicate):
    engine = lake.engine
    with (
        reading.open_table(engine, lake.resolve(name)) as opened,
        Drafts(engine) as drafts,
        Duck(engine) as duck,
    ):
        state = opened.state
        draft = RowDraft(engine, drafts, state.root, state.item.attributes)
        deleted = rewriting.delete_where(Rows(duck, opened), predicate, draft)
        engine.command(
            lambda txn: history.replace_head(
                txn, namespace.by_id(txn, state.item.id), draft.root(txn), state.metadata, "delete"
            )
        )
    return deleted


def written(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def test_files_are_found_by_their_rows_and_their_paths(lake, orders):
    assert matching(lake, orders.name, "customer = 7 AND day > '2026-03-01'") == {
        "day=2026-03-02/part-0.parquet": 2,
        "day=2026-03-03/part-0.parquet": 2,
    }
    assert matching(lake, orders.name, "id < 0 -- none") == {}


def test_partition_values_are_decoded_once(lake):
    names = ["NULL", "__HIVE_DEFAULT_PARTITION__", "a%2Fb", "%2541", "007", "", "it's *"]
    import_files(lake, NAME, {f"k={name}/f": parquet(x=[1]) for name in names})
    for name, value in zip(
        names, ["'NULL'", "NULL", "'a/b'", "'%41'", "'007'", "''", "'it''s *'"], strict=True
    ):
        assert matching(lake, NAME, f"k IS NOT DISTINCT FROM {value}") == {f"k={name}/f": 1}


def test_nan_is_found_though_statistics_leave_it_out(lake):
    import_files(lake, NAME, {"f": parquet(x=[1.0, float("nan")])})
    assert matching(lake, NAME, "x <> 1") == {"f": 1}


@pytest.mark.parametrize(("last", "largest"), [(2.5, "2.5"), (float("nan"), "nan")])
def test_the_largest_float_is_nan_only_if_there_is_one(lake, last, largest):
    import_files(lake, NAME, {"f": parquet(x=[1.0, last], s=[{"y": 1.0}, {"y": last}])})
    [found] = lake.sql(f"SELECT max(x)::VARCHAR AS x, max(s.y)::VARCHAR AS y FROM {NAME}").to_pylist()
    assert found == {"x": largest, "y": largest}


@pytest.mark.parametrize(
    "predicate", ["", "1); DROP VIEW x; SELECT (1", "id = 1; SELECT 1", "a) OR (b", "nope = 1"]
)
def test_a_predicate_is_one_condition(lake, orders, predicate):
    with pytest.raises(InvalidInput):
        matching(lake, orders.name, predicate)


def test_another_table_format_is_never_taken_for_rows(lake):
    import_files(lake, NAME, {"f.parquet": parquet(x=[1]), "_delta_log/0.json": b"{}"})
    with pytest.raises(Refused, match="Delta"):
        matching(lake, NAME, "true")


def test_damage_is_reported_as_damage(lake):
    import_files(lake, NAME, {"f": parquet(x=[1])})
    [file] = lake.files(NAME)
    with open(file.url, "r+b") as stored:
        original = stored.read()
        stored.seek(10)
        stored.write(b"\xff\xfe")
    with pytest.raises(Damaged):
        matching(lake, NAME, "x = 1")
    with open(file.url, "r+b") as stored:
        stored.write(original)
    lake.fsck(deep=True, repair=True)


def test_types_that_duckdb_lacks_are_kept(lake, monkeypatch):
    monkeypatch.setattr(file_style, "ROW_GROUP_ROWS", 2)
    table = pa.table(
        {
            "id": range(5),
            "wide": pa.array([Decimal(10**45 + i) for i in range(5)], pa.decimal256(50, 2)),
            "half": pa.array(range(5)).cast(pa.float16()),
            "paris": pa.array(range(5), pa.timestamp("ns", "Europe/Paris")),
            "span": pa.array(range(5), pa.duration("ms")),
            "view": pa.array("abcde", pa.string_view()),
            "views": pa.array([[c] for c in "abcde"], pa.list_(pa.string_view())),
            "kind": pa.array("xyxyx").dictionary_encode(),
            "key": pa.array([bytes([i]) * 16 for i in range(5)], pa.uuid()),
            "nothing": pa.nulls(5),
        }
    ).replace_schema_metadata({"origin": "sensor"})
    import_files(lake, NAME, {"f": written(table, compression="zstd")})
    assert delete(lake, NAME, "id IN (1, 4)") == 2
    file = pq.ParquetFile(io.BytesIO(contents(lake, NAME)["f"]))
    assert file.schema_arrow == table.schema and file.schema_arrow.metadata == {b"origin": b"sensor"}
    assert file.read().to_pylist() == [row for row in table.to_pylist() if row["id"] not in (1, 4)]
    assert file.metadata.row_group(0).column(0).compression == "ZSTD"


@pytest.mark.parametrize(
    ("unit", "last"), [("us", datetime(9999, 12, 31)), ("ns", 1_700_000_000_123_456_789)]
)
def test_int96_keeps_far_dates_and_nanoseconds(lake, unit, last):
    table = pa.table({"id": [1, 2], "at": pa.array([None, last], pa.timestamp(unit))})
    import_files(lake, NAME, {"f": written(table, use_deprecated_int96_timestamps=True)})
    delete(lake, NAME, "id = 1")
    file = pq.ParquetFile(io.BytesIO(contents(lake, NAME)["f"]), coerce_int96_timestamp_unit=unit)
    assert file.schema.column(1).physical_type == "INT96" and file.read() == table[1:]


def test_int96_with_both_is_refused_and_not_cut(lake):
    table = pa.table({"id": [1, 2], "since": pa.array([7, 7], "timestamp[ns]"), "until": [datetime.max] * 2})
    import_files(lake, NAME, {"f": written(table, use_deprecated_int96_timestamps=True)})
    with pytest.raises(Refused, match="nanoseconds"):
        delete(lake, NAME, "id = 1")
    lake.sql(f"CREATE OR REPLACE TABLE {NAME} AS FROM {NAME}")
    assert delete(lake, NAME, "id = 1") == 1


def test_stale_checksums_and_summaries_go_with_the_rows(lake):
    files = {"k=1/f": parquet(x=[1, 2]), "k=2/f": parquet(x=[1]), "k=3/f": parquet(x=[3])}
    extras = {"k=1/.f.crc": b"1", "k=2/.f.crc": b"2", "k=3/.f.crc": b"3", "_metadata": b"m", "_SUCCESS": b""}
    import_files(lake, NAME, files | extras)
    delete(lake, NAME, "x = 1")
    assert set(contents(lake, NAME)) == {"k=1/f", "k=3/f", "k=3/.f.crc", "_SUCCESS"}
    with reading.open_table(lake.engine, lake.resolve(NAME)) as opened:
        assert ("k=2",) not in [file.path for file in opened.walk()]
