"""INSERT, UPDATE and DELETE, against a native DuckDB table and plain readers of the files."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from lakes import contents, import_files, parquet, put

from clonefs.errors import Conflict, InvalidInput, Refused
from clonefs.tables.rows import duck, file_style, new_files, row_changes

COLUMNS = """id BIGINT, price DECIMAL(20, 4), seen TIMESTAMPTZ, ratio DOUBLE, flag BOOLEAN, key UUID,
    tags VARCHAR[], info STRUCT(a INTEGER, b DECIMAL(5, 2)[]), extra MAP(VARCHAR, DATE),
    region VARCHAR, bucket INTEGER"""
VALUES = {
    "id": ["id + 1000", "id % 7", "NULL"],
    "price": ["id * 1.0001", "1234567890123456.7891", "NULL", "id / 3"],
    "seen": ["TIMESTAMPTZ '2026-03-29 02:30:00.123456+02' + to_hours(id)", "NULL"],
    "ratio": ["id / 7", "'NaN'::DOUBLE", "'-inf'::DOUBLE", "NULL"],
    "flag": ["id % 2 = 0", "NULL"],
    "key": ["md5(id::VARCHAR)::UUID", "NULL"],
    "tags": ["[id::VARCHAR, NULL]", "[]", "NULL"],
    "info": ["{'a': id % 9, 'b': [1.5, NULL]}", "{'a': NULL, 'b': NULL}", "NULL"],
    "extra": ["MAP {'k': DATE '9999-12-31'}", "NULL"],
    "region": [
        "['eu', 'a/b=c%2F', 'NULL', '', '__HIVE_DEFAULT_PARTITION__', 'é 007', NULL][id % 7 + 1]",
        "'eu'",
    ],
    "bucket": ["id % 2", "NULL", "-1"],
}
PREDICATES = [
    "id % 5 = 0",
    "id BETWEEN 10 AND 14",
    "region = 'eu'",
    "region IS NULL",
    "bucket = 1 AND id < 30",
    "ratio > 5",
    "info.a = 3",
    "price > 20 AND flag",
    "false",
    "id IN (SELECT max(id) FROM t)",
    "tags IS NULL",
    "id IS NULL",
]


def random_insert(rng):
    names = rng.sample(list(VALUES), rng.randint(1, len(VALUES)))
    values = ", ".join(rng.choice(VALUES[name]) for name in names)
    return f"INSERT INTO t ({', '.join(names)}) SELECT {values} FROM range({rng.randint(0, 20)}) AS r(id)"


def random_update(rng, predicate):
    names = rng.sample(list(VALUES), rng.randint(1, 3))
    values = ", ".join(f"{name} = {rng.choice(VALUES[name])}" for name in names)
    return f"UPDATE t SET {values} WHERE {predicate}"


def in_order(table):
    return sorted(map(repr, table.to_pylist()))


def objects(lake, name):
    return {file.path: file.url for file in lake.files(name)}


def rows(lake, sql):
    return list(zip(*(column.to_pylist() for column in lake.sql(sql).columns), strict=True))


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_match_a_native_table(lake, seed, monkeypatch):
    monkeypatch.setattr(file_style, "ROW_GROUP_ROWS", 3)
    monkeypatch.setattr(new_files, "FILES_AT_ONCE", 4)
    monkeypatch.setattr(new_files, "_TASK_ROWS", 16)
    rng, native = random.Random(seed), duckdb.connect()
    values = ", ".join(choices[0] for choices in VALUES.values()).replace("id + 1000", "id")
    first = f"INSERT INTO t SELECT {values} FROM range(60) AS r(id)"
    native.execute(f"SET TimeZone = 'UTC'; CREATE TABLE t ({COLUMNS}); {first}")
    lake.sql(f"CREATE TABLE t ({COLUMNS}) PARTITIONED BY (region, bucket); {first}", database="base")
    base = contents(lake, "base.main.t")
    clone = lake.clone("base.main.t", "main.main.t")
    schema = clone.to_pyarrow_dataset().schema
    for _ in range(15):
        predicate = rng.choice(PREDICATES)
        sql = rng.choice(
            [random_insert(rng), f"DELETE FROM t WHERE {predicate}", *[random_update(rng, predicate)] * 2]
        )
        [(count,)] = native.execute(sql).fetchall()
        assert lake.sql(sql)["rows"].to_pylist() == [count], sql
        expected = native.sql("FROM t").to_arrow_table()
        assert in_order(lake.sql("FROM t")) == in_order(expected), sql
    by_arrow = clone.to_pyarrow_dataset().to_table()
    assert by_arrow.schema == schema
    assert in_order(native.from_arrow(by_arrow).to_arrow_table()) == in_order(expected)
    assert contents(lake, "base.main.t") == base


def test_only_files_with_a_matching_row_are_rewritten(lake, orders):
    before = objects(lake, orders.name)
    for sql in [
        "UPDATE {} SET amount = 0 WHERE id = 150",
        "DELETE FROM {} WHERE id = 151",
        "DELETE FROM {} WHERE id < 0",
    ]:
        lake.sql(sql.format(orders.name))
    after = objects(lake, orders.name)
    assert [path for path in before | after if before[path] != after[path]] == [
        "day=2026-03-02/part-0.parquet"
    ]
    assert [version.operation for version in orders.log()] == ["delete", "update", "import"]


def test_row_moves_to_its_new_partition(lake, tmp_path):
    import_files(
        lake, "a.b.t", {"k=a@x/f": parquet(n=[1, 2], k=["a@x"] * 2), "k=b/f": parquet(n=[3], k=["b"])}
    )
    lake.sql("UPDATE a.b.t SET k = CASE n WHEN 3 THEN 'a@x' WHEN 2 THEN 'c d' ELSE k END")
    lake.export("a.b.t", tmp_path / "out")
    found = {
        (p.parent.name, *row.values())
        for p in tmp_path.glob("out/*/*")
        for row in pq.ParquetFile(p).read().to_pylist()
    }
    assert found == {("k=a@x", 1, "a@x"), ("k=a@x", 3, "a@x"), ("k=c%20d", 2, "c d")}
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["k=a@x", "k=c%20d"]


def test_files_keep_their_exact_types(lake, tmp_path):
    schema = pa.schema(
        [
            pa.field("id", pa.uint8(), nullable=False),
            ("paris", pa.timestamp("ns", "Europe/Paris")),
            ("milli", pa.timestamp("ms")),
            ("price", pa.decimal128(9, 2)),
            ("kind", pa.dictionary(pa.int8(), pa.string())),
            ("text", pa.large_string()),
            ("span", pa.duration("s")),
            ("pair", pa.list_(pa.float32(), 2)),
            ("deep", pa.list_(pa.struct([("ok", pa.bool_()), ("at", pa.timestamp("us", "Asia/Tokyo"))]))),
        ]
    )
    row = dict(
        zip(
            schema.names,
            [1, 1_700_000_000_123_456_789, 5, 7, "x", "é", 9, [1, 2], [{"ok": True, "at": 3}]],
            strict=True,
        )
    )
    table = pa.Table.from_pylist([row], schema)
    pq.write_table(table, tmp_path / "f", store_decimal_as_integer=True)
    lake.import_(tmp_path / "f", "a.b.t")
    unchanged = ", ".join(f"{name} = {name}" for name in schema.names)
    lake.sql(f"UPDATE a.b.t SET {unchanged}; INSERT INTO a.b.t FROM a.b.t")
    files = [pq.ParquetFile(pa.BufferReader(data)) for data in contents(lake, "a.b.t").values()]
    assert [file.read() for file in files] == [table, table]
    assert [file.schema.column(3).physical_type for file in files] == ["INT32"] * 2
    lake.sql("UPDATE a.b.t SET id = NULL, kind = 'new'")
    assert rows(lake, "SELECT id, kind FROM a.b.t") == [(None, "new")] * 2


def test_uuid_and_json_keep_their_types_at_any_depth(lake):
    key = uuid.UUID(int=7)
    lake.sql(f"CREATE TABLE t AS SELECT ['{key}'::UUID] AS keys, '[1]'::JSON AS doc, NULL AS none")
    lake.sql("INSERT INTO t FROM t; UPDATE t SET keys = keys || keys, none = 1")
    found = rows(lake, "SELECT keys, typeof(keys), doc, typeof(doc), none FROM t")
    assert found == [([str(key)] * 2, "UUID[]", "[1]", "JSON", 1)] * 2


def test_struct_with_a_required_field_may_be_null(lake):
    kind = pa.struct([pa.field("x", pa.int64(), nullable=False)])
    import_files(lake, "a.b.t", {"f": parquet(s=pa.array([{"x": 1}], kind))})
    lake.sql("INSERT INTO a.b.t VALUES (NULL), ({'x': 2})")
    with pytest.raises(InvalidInput):
        lake.sql("INSERT INTO a.b.t VALUES ({'x': NULL})")
    assert rows(lake, "FROM a.b.t ORDER BY s") == [({"x": 1},), ({"x": 2},), (None,)]


def test_files_with_different_columns_are_a_union(lake):
    import_files(lake, "a.b.t", {"1": parquet(a=pa.array([1], pa.int8())), "2": parquet(a=[2], b=["x"])})
    lake.sql("UPDATE a.b.t SET a = 1000 WHERE b IS NULL; DELETE FROM a.b.t WHERE b = 'x'")
    assert rows(lake, "FROM a.b.t") == [(1000, None)]


def test_emptied_table_keeps_its_columns(lake, orders):
    columns = orders.describe().columns
    lake.sql(f"TRUNCATE TABLE {orders.name}")
    assert orders.files() == [] and orders.describe().columns == columns
    lake.sql(
        f"INSERT INTO {orders.name} VALUES (1, 2, 3, 'd');"
        f"INSERT OVERWRITE {orders.name} VALUES (4, 5, DEFAULT, 'e')"
    )
    assert rows(lake, f"FROM {orders.name}") == [(4, 5, None, "e")]
    assert [file.path.split("/")[0] for file in orders.files()] == ["day=e"]


def test_joins_and_with_clauses_choose_rows(lake):
    lake.sql(
        """CREATE TABLE t AS SELECT range AS id, 0 AS n FROM range(4);
        WITH new AS (SELECT * FROM (VALUES (1, 10), (1, 10), (2, 20)) v(id, n))
            INSERT INTO t BY NAME SELECT max(n) AS id FROM new;
        CREATE TABLE u AS FROM (VALUES (1, 10), (1, 10), (2, 20)) v(id, n);
        UPDATE t AS x SET x.n = u.n FROM u WHERE x.id = u.id;
        WITH gone AS (SELECT 0 AS id) DELETE FROM t USING gone WHERE main.t.id = gone.id"""
    )
    assert rows(lake, "FROM t ORDER BY id") == [(1, 10), (2, 20), (3, 0), (20, None)]
    with pytest.raises(InvalidInput, match="several different"):
        lake.sql("UPDATE t SET n = u.n FROM u")


def test_a_target_that_is_named_again_is_not_joined_to_every_row(lake):
    lake.sql("CREATE TABLE t AS SELECT range AS id, 0 AS n FROM range(3); CREATE TABLE u AS SELECT 1 AS id")
    for sql in [
        "UPDATE t SET n = 1 FROM t JOIN u ON t.id = u.id",
        "UPDATE t SET n = 1 FROM u JOIN main.T AS x ON x.id = u.id WHERE u.id > 0",
        "DELETE FROM t USING t JOIN u USING (id)",
    ]:
        with pytest.raises(InvalidInput, match="second copy"):
            lake.sql(sql)
    lake.sql("UPDATE t SET n = next.id FROM t AS next WHERE t.id + 1 = next.id")
    lake.sql("UPDATE t SET n = top FROM (SELECT max(n) + 5 AS top FROM t) WHERE n = 0")
    assert rows(lake, "FROM t ORDER BY id") == [(0, 1), (1, 2), (2, 7)]


@pytest.mark.parametrize("column", ["n", "rowid"])
def test_new_rows_keep_their_order(lake, monkeypatch, column):
    monkeypatch.setattr(new_files, "_TASK_ROWS", 3)
    lake.sql(f"CREATE TABLE t AS SELECT -range AS {column} FROM range(10); INSERT INTO t VALUES (-10)")
    assert rows(lake, "FROM t") == [(-n,) for n in range(11)]


def test_failing_change_lands_nothing(lake, orders):
    for sql in ["UPDATE {} SET id = CASE WHEN id < 299 THEN '1' ELSE 'x' END", "INSERT INTO {} VALUES (1)"]:
        with pytest.raises(InvalidInput) as failure:
            lake.sql(sql.format(orders.name))
        assert "__clonefs" not in str(failure.value)
    assert orders.describe().version == 1 and not list(lake.engine.staging.glob("work-*"))


def test_table_of_another_format_is_left_alone(lake):
    import_files(lake, "a.b.t", {"f.parquet": parquet(x=[1]), "_delta_log/0.json": b"{}"})
    for sql in [
        "FROM a.b.t",
        "DELETE FROM a.b.t",
        "INSERT INTO a.b.t VALUES (2)",
        "ALTER TABLE a.b.t ADD y INT",
    ]:
        with pytest.raises(Refused, match="Delta"):
            lake.sql(sql)


def test_table_larger_than_memory_is_changed(lake, monkeypatch):
    """300 MB of values, with 100 MB for DuckDB and a watch on Arrow's memory."""
    monkeypatch.setenv("CLONEFS_SQL_MEMORY", "100MB")
    monkeypatch.setattr(new_files, "BUFFER_BYTES", 8 << 20)
    monkeypatch.setattr(new_files, "MOST_THREADS", 1)
    peak, add_file = [], new_files.Output.add_file
    monkeypatch.setattr(
        new_files.Output,
        "add_file",
        lambda *a: (peak.append(pa.total_allocated_bytes() - before), add_file(*a)),
    )
    before = pa.total_allocated_bytes()
    lake.sql("CREATE TABLE t AS SELECT range AS id, repeat('x', 190) || range AS text FROM range(1500000)")
    lake.sql("UPDATE t SET text = upper(text) WHERE id % 10 > 0; DELETE FROM t WHERE id % 2 = 1")
    assert rows(lake, "SELECT count(*), count_if(text = repeat('X', 190) || id) FROM t") == [
        (750_000, 600_000)
    ]
    assert max(peak) < 100 << 20


def test_tiny_files_are_read_on_one_thread_unless_a_large_one_comes_along(lake, monkeypatch):
    monkeypatch.setattr(duck, "_MANY_FILES", 3)
    monkeypatch.setattr(duck, "_TINY_FILE", 1000)
    import_files(lake, "a.b.tiny", {f"{n}": parquet(n=[n]) for n in range(3)})
    import_files(lake, "a.b.large", {"f": parquet(n=range(5000))})
    lake.sql("UPDATE a.b.tiny SET n = n + 1")
    query = "SELECT sum(n), current_setting('async_threads') = 0 FROM a.b.tiny"
    assert rows(lake, query) == [(6, True)]
    assert rows(lake, f"{query} JOIN a.b.large USING (n)") == [(6, False)]


def test_changes_work_on_s3_and_postgres(make_volume, orders_directory):
    lake = make_volume(store="minio", catalog="postgres")
    lake.import_(orders_directory, "a.b.t")
    lake.sql("UPDATE a.b.t SET day = 'x' WHERE id % 100 = 0; DELETE FROM a.b.t WHERE day <> 'x'")
    assert rows(lake, "SELECT id FROM a.b.t ORDER BY id") == [(0,), (100,), (200,)]


def plain_readings(directory, column):
    """What three readers of a directory say of a column: its NULLs and values, or `None` if they lack it."""
    tables = [
        duckdb.sql(f"FROM '{directory}/**/*.parquet'").to_arrow_table(),
        ds.dataset(directory, partitioning="hive").to_table(),
        pl.read_parquet(directory).to_arrow(),
    ]
    return [
        (t[column].null_count, len(t[column].drop_null())) if column in t.schema.names else None
        for t in tables
    ]


@pytest.mark.parametrize(
    ("filling", "expected"),
    [
        ("UPDATE {} SET age_bucket = CASE WHEN id < 25 THEN 'young' ELSE 'senior' END", (0, 300)),
        ("UPDATE {} SET age_bucket = 'young' WHERE id = 250", (299, 1)),
        ("INSERT INTO {} (id, day, age_bucket) VALUES (1, '2026-03-02', 'young')", (300, 1)),
    ],
)
def test_plain_readers_see_an_added_column_for_all_rows_or_none(lake, orders, mnt, filling, expected):
    directory, before = mnt / "prod/silver/orders", objects(lake, orders.name)
    lake.sql(f"ALTER TABLE {orders.name} ADD COLUMN age_bucket STRING")
    assert objects(lake, orders.name) == before
    lake.sql(
        f"""INSERT INTO {orders.name} VALUES (300, 1, 1, '2026-01-01', NULL);
        DELETE FROM {orders.name} WHERE id = 0;
        UPDATE {orders.name} SET amount = 1 WHERE id = 1;
        UPDATE {orders.name} SET age_bucket = 'x' WHERE false"""
    )
    assert plain_readings(directory, "age_bucket") == [None] * 3
    assert rows(lake, f"SELECT count(*), count(age_bucket) FROM {orders.name}") == [(300, 0)]
    lake.sql(filling.format(orders.name))
    assert plain_readings(directory, "age_bucket") == [expected] * 3
    lake.sql(f"INSERT INTO {orders.name} (id, day) VALUES (301, '2025-01-01')")
    assert plain_readings(directory, "age_bucket") == [(expected[0] + 1, expected[1])] * 3


def interrupted_once(monkeypatch, meanwhile):
    """Let another writer in between a statement's work and its landing."""
    land, waiting = row_changes._land, [meanwhile]

    def late(*arguments):
        if waiting:
            waiting.pop()()
        return land(*arguments)

    monkeypatch.setattr(row_changes, "_land", late)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("UPDATE t SET n = n + 1", "UPDATE t SET n = n + 1", [3]),
        ("UPDATE t SET n = n + 1", "INSERT INTO t VALUES (10)", [2, 10]),
        ("UPDATE t SET n = n + 1", "DELETE FROM t", []),
        ("INSERT INTO t VALUES (10)", "UPDATE t SET n = 5", [5, 10]),
        ("INSERT INTO t SELECT max(n) + 1 FROM t", "INSERT INTO t VALUES (2)", [1, 2, 3]),
        ("DELETE FROM t WHERE n = 1", "UPDATE t SET n = 5", [5]),
    ],
)
def test_racing_changes_both_count(lake, monkeypatch, ours, theirs, expected):
    lake.sql("CREATE TABLE t AS SELECT 1 AS n")
    interrupted_once(monkeypatch, lambda: lake.sql(f"{theirs}; COMMENT ON TABLE t IS 'kept'"))
    lake.sql(ours)
    assert lake.sql("FROM t ORDER BY n")["n"].to_pylist() == expected
    assert lake.describe("main.main.t").comment == "kept"


def test_file_written_meanwhile_is_not_overwritten(lake, monkeypatch):
    import_files(lake, "a.b.t", {"f": parquet(n=[1])})
    interrupted_once(monkeypatch, lambda: put(lake, "a.b.t", "f", parquet(n=[7])))
    lake.sql("UPDATE a.b.t SET n = n + 1")
    assert rows(lake, "FROM a.b.t") == [(8,)]


@pytest.mark.parametrize("order", [1, -1])
def test_racing_insert_and_fill_leave_no_mix(lake, monkeypatch, order):
    lake.sql("CREATE TABLE t AS SELECT 1 AS n; ALTER TABLE t ADD x INT")
    ours, theirs = ["INSERT INTO t (n) VALUES (2)", "UPDATE t SET x = 1"][::order]
    interrupted_once(monkeypatch, lambda: lake.sql(theirs))
    lake.sql(ours)
    assert [pq.read_schema(pa.BufferReader(f)).names for f in contents(lake, "main.main.t").values()] == [
        ["n", "x"]
    ] * 2


def test_every_acknowledged_increment_counts(lake):
    lake.sql("CREATE TABLE t AS SELECT 0 AS n")

    def increment(_):
        try:
            return lake.sql("UPDATE t SET n = n + 1").num_rows
        except Conflict:
            return 0

    with ThreadPoolExecutor(3) as pool:
        landed = sum(pool.map(increment, range(9)))
    assert landed > 1 and rows(lake, "FROM t") == [(landed,)]


@pytest.mark.parametrize(("key", "spelled"), [("città", "citt%C3%A0"), ("sold on", "sold on")])
def test_a_new_partition_spells_its_key_as_the_others_do(lake, tmp_path, key, spelled):
    import_files(lake, "a.b.t", {f"{spelled}=x/f.parquet": parquet(n=[1, 2])})
    lake.sql(f"INSERT INTO a.b.t VALUES (3, 'y'); UPDATE a.b.t SET \"{key}\" = 'z' WHERE n = 2")
    lake.export("a.b.t", tmp_path / "out")
    found = duckdb.sql(f"FROM '{tmp_path}/out/*/*.parquet' ORDER BY n").fetchall()
    assert found == [(1, "x"), (2, "z"), (3, "y")]
