"""Files with types or names that Arrow or DuckDB lack are changed exactly, or not at all."""

import io
from datetime import datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakes import contents, import_files, parquet

from clonefs.errors import ClonefsError, Refused

ROWS = """SELECT range AS id, ['NEW', 'PAID', 'GONE'][range + 1] AS kind, to_months(range::INT) AS span,
    {'n': 1, 'spans': [to_days(range::INT)]} AS deep, {'a': range}::VARIANT AS doc,
    ('POINT (1 ' || range || ')')::GEOMETRY AS place FROM range(3)"""
CHANGES = {
    "delete": lambda lake: lake.sql("DELETE FROM a.b.t WHERE kind LIKE 'G%'"),
    "purge": lambda lake: lake.purge("a.b.t", where="kind LIKE 'G%' AND span > INTERVAL 1 MONTH"),
}


def replaced(data, old, new):
    """In the footer, where Thrift has a column's type right after its name."""
    assert data.count(old) == 1
    length = int.from_bytes(data[-8:-4], "little") + len(new) - len(old)
    return data[:-8].replace(old, new) + length.to_bytes(4, "little") + b"PAR1"


def annotations(path):
    found = duckdb.sql(f"SELECT name, converted_type, logical_type FROM parquet_schema('{path}')").fetchall()
    return [row for row in found if row[0] in ("kind", "span", "element", "doc", "place")]


def as_text(source):
    return duckdb.sql(f"SELECT COLUMNS(*)::VARCHAR FROM {source} ORDER BY id").fetchall()


@pytest.fixture
def original(lake, tmp_path):
    path = tmp_path / "f.parquet"
    duckdb.sql(f"COPY ({ROWS}) TO '{path}' (GEOPARQUET_VERSION 'V2')")
    # As parquet-avro writes an enum.
    path.write_bytes(replaced(path.read_bytes(), b"kind\x25\x00", b"kind\x25\x08\x4c\x4c\x00\x00"))
    assert annotations(path)[0] == ("kind", "ENUM", "EnumType()")
    lake.import_(path, "a.b.t")
    return path


@pytest.mark.parametrize("change", CHANGES)
def test_rows_leave_a_file_and_its_types_stay(lake, original, tmp_path, change):
    CHANGES[change](lake)
    lake.export("a.b.t", tmp_path / "out")
    [new] = (tmp_path / "out").iterdir()
    assert (annotations(new), as_text(f"'{new}'")) == (annotations(original), as_text(f"'{original}'")[:2])
    # Parquet gives intervals no order, so bounds would mislead a reader.
    assert pq.read_metadata(new).row_group(0).column(2).statistics is None


def test_an_enum_takes_new_values_and_the_other_types_only_null(lake, original, tmp_path):
    lake.sql("UPDATE a.b.t SET kind = 'LATE', place = NULL WHERE id = 1")
    lake.sql("INSERT INTO a.b.t (id, kind) VALUES (3, 'NEW')")
    for sql in ["UPDATE a.b.t SET place = 'here'", "INSERT INTO a.b.t (place) VALUES ('here')"]:
        with pytest.raises(Refused, match="GEOMETRY"):
            lake.sql(sql)
    lake.export("a.b.t", tmp_path / "out")
    assert [annotations(new) for new in (tmp_path / "out").iterdir()] == [annotations(original)] * 2
    assert as_text(f"(SELECT id, kind, place FROM '{tmp_path}/out/*.parquet')") == [
        ("0", "NEW", "POINT (1 0)"),
        ("1", "LATE", None),
        ("2", "GONE", "POINT (1 2)"),
        ("3", "NEW", None),
    ]


def test_such_a_column_keeps_its_type_beside_files_that_lack_it(lake, original):
    files = {"1": parquet(id=[7]), "2": parquet(id=[8], more=[1]), "3": original.read_bytes()}
    import_files(lake, "a.b.mixed", files | {"4": parquet(id=[9], other=[1])})
    lake.sql("DELETE FROM a.b.mixed WHERE span > INTERVAL 1 MONTH OR lower(kind) = 'new'")
    assert lake.sql("SELECT id FROM a.b.mixed ORDER BY id")["id"].to_pylist() == [1, 7, 8, 9]


def test_variants_that_are_shredded_differently_are_one_column(lake, tmp_path):
    (tmp_path / "in").mkdir()
    for number, value in enumerate(["{'customer': 1}", "{'customer': 42, 'note': 'x'}", "'text'"]):
        rows = f"SELECT {number} AS id, {value}::VARIANT AS doc UNION ALL SELECT 9, NULL"
        duckdb.sql(f"COPY ({rows}) TO '{tmp_path}/in/{number}.parquet'")
    lake.import_(tmp_path / "in", "a.b.t")
    lake.sql("INSERT INTO a.b.t (id) VALUES (9)")
    lake.purge("a.b.t", where="doc.customer = 42")
    assert lake.sql("SELECT doc FROM a.b.t WHERE id < 9 ORDER BY id")[0].to_pylist() == [
        '{"customer":1}',
        '"text"',
    ]
    schemas = [pq.ParquetFile(io.BytesIO(data)).schema for data in contents(lake, "a.b.t").values()]
    assert ["Variant" in str(schema) for schema in schemas] == [True] * 4


def test_sparks_two_kinds_of_timestamp_stay_apart(lake):
    when, sink = datetime(2026, 3, 1, 12), io.BytesIO()
    micros = pa.scalar(when).value
    table = pa.table({"id": [1, 2], "both": [{"instant": when, "local": [micros]}] * 2})
    pq.write_table(table, sink, use_deprecated_int96_timestamps=True, store_schema=False)
    old = replaced(
        sink.getvalue(), b"\x07element\x00", b"\x07element\x6c\x8c\x12\x1c\x2c\x00\x00\x00\x00\x00"
    )
    import_files(lake, "a.b.t", {"f": old})
    lake.sql("INSERT INTO a.b.t FROM a.b.t; DELETE FROM a.b.t WHERE id = 1")
    files = [pq.ParquetFile(io.BytesIO(data)) for data in contents(lake, "a.b.t").values()]
    assert [file.read().to_pylist() for file in files] == [
        [{"id": 2, "both": {"instant": when, "local": [when]}}]
    ] * 2
    assert all(file.schema.equals(pq.ParquetFile(io.BytesIO(old)).schema) for file in files)


def test_new_files_have_sparks_copy_of_the_schema_while_it_is_true(lake):
    """Only that says which integers are Spark's intervals."""
    copy, sink = {b"org.apache.spark.sql.parquet.row.metadata": b"{}"}, io.BytesIO()
    pq.write_table(pa.table({"n": [1]}, metadata=copy | {b"rows": b"1"}), sink)
    import_files(lake, "a.b.t", {"f": sink.getvalue()})

    def metadata():
        return [pq.read_schema(io.BytesIO(data)).metadata or {} for data in contents(lake, "a.b.t").values()]

    lake.sql("INSERT INTO a.b.t VALUES (2)")
    assert metadata() == [copy | {b"rows": b"1"}, copy]
    lake.sql("ALTER TABLE a.b.t ADD more INT; INSERT INTO a.b.t VALUES (3, 3)")
    assert metadata() == [{b"rows": b"1"}, {}, {}]


def test_a_column_may_have_the_name_of_duckdbs_row_numbers(lake):
    files = {"1": parquet(n=[1, 2, 3], File_Row_Number=[2, 0, 1]), "2": parquet(n=[4, 5])}
    import_files(lake, "a.b.t", files)
    lake.sql("DELETE FROM a.b.t WHERE file_row_number = 0 OR n = 5")
    lake.sql("UPDATE a.b.t SET file_row_number = n * 10 WHERE n > 1")
    assert lake.sql("FROM a.b.t ORDER BY n").to_pydict() == {"n": [1, 3, 4], "File_Row_Number": [2, 30, 40]}


def test_no_change_rests_on_a_decimal_that_duckdb_rounds(lake):
    wide = pa.array([Decimal(10**20 + n) for n in range(3)], pa.decimal256(50, 0))
    import_files(lake, "a.b.t", {"f": parquet(id=[0, 1, 2], wide=wide)})
    lake.sql("CREATE TABLE a.b.u AS SELECT id, '' AS text FROM a.b.t")
    for change in [
        lambda: lake.sql(f"DELETE FROM a.b.t WHERE wide = {10**20 + 1}"),
        lambda: lake.purge("a.b.t", where=f"wide = {10**20 + 1}"),
        lambda: lake.sql("CREATE OR REPLACE TABLE a.b.t AS FROM a.b.t"),
        lambda: lake.sql("UPDATE a.b.u SET text = wide FROM a.b.t WHERE t.id = u.id"),
        lambda: lake.sql("UPDATE a.b.t SET wide = 1"),
    ]:
        with pytest.raises(ClonefsError, match="38 digits"):
            change()
    lake.sql("UPDATE a.b.t SET id = 5 WHERE id = 0; DELETE FROM a.b.t WHERE id = 1")
    assert lake.table("a.b.t").to_pyarrow_dataset().to_table().to_pydict() == {
        "id": [5, 2],
        "wide": [10**20, 10**20 + 2],
    }
    assert lake.sql("SELECT max(wide) AS wide FROM a.b.t")["wide"].to_pylist() == [1e20]


def test_string_views_go_into_partitions(lake):
    import_files(lake, "a.b.t", {"k=1/f": parquet(text=pa.array(["a"], pa.string_view()))})
    lake.sql("INSERT INTO a.b.t VALUES ('b', 2); UPDATE a.b.t SET k = 3 WHERE text = 'a'")
    assert lake.sql("FROM a.b.t ORDER BY k").to_pydict() == {"text": ["b", "a"], "k": ["2", "3"]}
