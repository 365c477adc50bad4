"""Each statement runs as the warehouses write it, and does what its command does."""

import os
import pwd
import re
import struct
from datetime import UTC, datetime, timedelta

import pytest
from lakes import contents, import_files, parquet, stored_objects

from clonefs.errors import AlreadyExists, InvalidInput, NotEmpty, NotFound, ReadOnly, Refused, TooLarge
from clonefs.sql.session import Session
from clonefs.tables import times

ORDERS = "prod.silver.orders"


def rows(lake, sql, **options):
    return list(zip(*(column.to_pylist() for column in lake.sql(sql, **options).columns), strict=True))


def now(lake):
    return times.to_datetime(lake.engine.now())


@pytest.fixture
def history(lake):
    """`prod.silver.orders` has `n` = 1 to 6, a version each, 45 minutes apart and up to now."""
    for n in range(1, 7):
        lake.clock.advance(minutes=45)
        import_files(lake, ORDERS, {"f": parquet(n=[n])}, replace=True)
    return {version.version: version.time for version in lake.log(ORDERS)}


CLONES = [
    ("CREATE TABLE dev.sandbox.o DEEP CLONE prod.silver.orders VERSION AS OF 5", 5),
    ("CREATE TABLE dev.sandbox.o SHALLOW CLONE prod.silver.orders TIMESTAMP AS OF '{t}'", 3),
    ("CREATE OR REPLACE TABLE dev.sandbox.o DEEP CLONE prod.silver.orders", 6),
    ("CREATE TABLE [dev].[sandbox].[o] AS CLONE OF prod.silver.orders AT '{iso}'", 3),
    (
        "CREATE TABLE IF NOT EXISTS `dev.sandbox.o` CLONE `prod.silver.orders`\n"
        "  FOR SYSTEM_TIME AS OF TIMESTAMP_SUB(CURRENT_TIMESTAMP(), INTERVAL 1 HOUR)",
        4,
    ),
    ("create table dev.sandbox.o clone PROD.Silver.orders at (offset => -60*50) copy grants", 4),
    ("CREATE TABLE dev.sandbox.o CLONE prod.silver.orders@v2", 2),
    (
        "CREATE SCHEMA dev.sandbox CLONE prod.silver AT (OFFSET => -3600);"
        "ALTER TABLE dev.sandbox.orders RENAME TO o",
        4,
    ),
]


def spelled(sql, instant):
    instant += timedelta(seconds=1)
    paris = f"{instant + timedelta(hours=2):%Y-%m-%d %H:%M:%S} +0200"
    return sql.format(t=f"{instant:%Y-%m-%d %H:%M:%S}", iso=f"{instant:%Y-%m-%dT%H:%M:%S}.000", paris=paris)


@pytest.mark.parametrize(("sql", "version"), CLONES)
def test_clone_takes_the_version_that_it_names(lake, history, sql, version):
    before = len(stored_objects(lake))
    lake.sql(spelled(sql, history[3]))
    assert contents(lake, "dev.sandbox.o") == {"f": parquet(n=[version])}
    found = lake.describe("dev.sandbox.o")
    assert (found.kind, found.base.name, found.base.version) == ("clone", ORDERS, version)
    assert len(stored_objects(lake)) - before == ("DEEP" in sql)


def test_query_reads_the_past_in_every_spelling(lake, history):
    lake.tag(f"{ORDERS}@v3", "q1-close")
    for clause in [
        "@v3",
        "@q1-close",
        " VERSION AS OF 3",
        " FOR VERSION AS OF 'q1-close' AS o",
        " AT (VERSION => 3) o",
        " TIMESTAMP AS OF '{t}' o",
        " o FOR SYSTEM_TIME AS OF TIMESTAMP '{t}'",
        " AT(TIMESTAMP => '{paris}'::timestamp_tz)",
        " TIMESTAMP AS OF current_timestamp() - INTERVAL 2 HOURS",
        " BEFORE(TIMESTAMP => to_timestamp_tz('{paris}'))",
        " AT(TIMESTAMP => DATEADD(hour, -2, CURRENT_TIMESTAMP()))",
        " TIMESTAMP AS OF '2h ago'",
        " BEFORE(OFFSET => -7200)",
        " AT(TIMESTAMP => CONVERT_TIMEZONE('Asia/Tokyo', '{paris}'::timestamp_tz))",
        " FOR SYSTEM_TIME AS OF PARSE_TIMESTAMP('%Y-%m-%dT%H:%M:%S.000', '{iso}')",
        " SYSTEM_VERSION AS OF 3",
        " SYSTEM_TIME AS OF '{t}'",
        f"@{history[3] + timedelta(seconds=1):%Y%m%d%H%M%S}500",
        ' FOR SYSTEM_TIME AS OF TIMESTAMP("{t}")',
        " TIMESTAMP AS OF DATEADD(minute, -100, GETDATE())",
    ]:
        assert rows(lake, spelled(f"SELECT n FROM {ORDERS}{clause} WHERE n > 0", history[3])) == [(3,)], (
            clause
        )
    assert rows(
        lake, f"SELECT a.n, b.n, c.n FROM {ORDERS}@v1 a, `{ORDERS}@v2` b JOIN {ORDERS} c ON true"
    ) == [(1, 2, 6)]


@pytest.mark.parametrize(
    ("instant", "named"), [("CAST('{t} CEST' AS TIMESTAMP)", "CEST"), ("DATEADD(m, -1, GETDATE())", "unit M")]
)
def test_an_instant_that_could_be_another_is_refused(lake, history, instant, named):
    with pytest.raises(InvalidInput, match=named):
        lake.sql(spelled(f"RESTORE {ORDERS} TO TIMESTAMP AS OF {instant}", history[3]))


def test_a_date_is_its_midnight(lake):
    import_files(lake, "dbo.x.t", {"f": parquet(n=[1])})
    lake.clock.advance(days=2)
    import_files(lake, "dbo.x.t", {"f": parquet(n=[2])}, replace=True)
    lake.sql(f"CREATE TABLE x.c SHALLOW CLONE x.t TIMESTAMP AS OF '{now(lake):%Y-%m-%d}'", database="dbo")
    assert rows(lake, "FROM dbo.x.c") == [(1,)]


def test_snapshot_is_read_only_and_expires(lake, orders):
    year = now(lake).year + 3
    lake.sql(
        f"CREATE SNAPSHOT TABLE p.d.s CLONE {ORDERS}"
        f" OPTIONS (expiration_timestamp = TIMESTAMP '{year}-01-01',"
        ' description = "year end", labels = [("team", "fin")])'
    )
    found = lake.describe("p.d.s")
    assert (found.kind, found.expires) == ("snapshot", datetime(year, 1, 1, tzinfo=UTC))
    assert (found.version, found.comment, found.properties) == (1, "year end", {"label.team": "fin"})
    for sql in [
        "DELETE FROM p.d.s",
        "UPDATE p.d.s SET id = 1",
        "ALTER TABLE p.d.s ADD x INT",
        "INSERT INTO p.d.s FROM p.d.s",
    ]:
        with pytest.raises(ReadOnly):
            lake.sql(sql)
    with pytest.raises(Refused, match="not a snapshot"):
        lake.sql(f"DROP SNAPSHOT TABLE {ORDERS}")
    lake.sql("DROP SNAPSHOT TABLE p.d.s")
    assert [table.name for table in lake.ls()] == [ORDERS]


def test_a_clone_with_a_bad_option_is_not_made(lake, orders):
    with pytest.raises(InvalidInput):
        lake.sql(
            f"CREATE TABLE p.d.c CLONE {ORDERS} TBLPROPERTIES ('delta.deletedFileRetentionDuration' = 'soon')"
        )
    assert [table.name for table in lake.ls()] == [ORDERS]


def test_existing_table_is_replaced_only_when_asked(lake, orders):
    lake.sql("CREATE TABLE a.b.t AS SELECT 1 AS id")
    for tail in [f"CLONE {ORDERS}", "AS SELECT 2 AS id", "(id INT)"]:
        with pytest.raises(AlreadyExists, match="OR REPLACE"):
            lake.sql(f"CREATE TABLE a.b.T {tail}")
        lake.sql(f"CREATE TABLE IF NOT EXISTS a.b.t {tail}")
    lake.sql("CREATE OR REPLACE TABLE a.b.t COMMENT 'next' AS SELECT id + 1 AS n FROM a.b.t")
    assert rows(lake, "FROM a.b.t, a.b.t@v1 old") == [(2, 1)] and lake.describe("a.b.t").version == 2
    lake.set("a.b.t", protected=True)
    with pytest.raises(Refused, match="protected"):
        lake.sql("CREATE OR REPLACE TABLE a.b.t (id INT)")


def test_settings_are_those_of_set(lake, orders):
    lake.sql(
        f"ALTER TABLE {ORDERS}\n  SET TBLPROPERTIES"
        " ('delta.deletedFileRetentionDuration' = 'interval 30 days', a.b = 1);"
        f"  -- sets retention\nALTER SCHEMA prod.silver SET DATA_RETENTION_TIME_IN_DAYS = 2 COMMENT = 'clean'"
    )
    assert lake.describe(ORDERS).retention_seconds == 30 * 86400
    assert (lake.describe("prod.silver").comment, lake.describe("prod.silver").retention_seconds) == (
        "clean",
        2 * 86400,
    )
    lake.sql(f"ALTER TABLE {ORDERS} UNSET TBLPROPERTIES ('delta.deletedFileRetentionDuration')")
    assert lake.describe(ORDERS).retention_seconds == 2 * 86400
    assert rows(lake, f"SHOW TBLPROPERTIES {ORDERS}") == [("a.b", "1")]


def test_create_table_takes_each_warehouses_types(lake):
    lake.sql(
        """CREATE TABLE a.b.t (
            [id] [bigint] NOT NULL COMMENT 'the key', s STRING OPTIONS (description = "text"),
            v NVARCHAR(MAX),
            n NUMBER(10, 2) CHECK (n >= 0), f FLOAT64, z TIMESTAMP_LTZ, d DATETIME2(6),
            l ARRAY<STRUCT<a: INT, b MAP<STRING, INT[]>>>,
            CONSTRAINT pk PRIMARY KEY (ID) NOT ENFORCED, UNIQUE (s, v)
        ) USING DELTA PARTITIONED BY (day DATE) COMMENT 'facts' TBLPROPERTIES (team = 'fin')"""
    )
    found = lake.describe("a.b.t")
    assert [(c.name, c.type) for c in found.columns] == [
        ("id", "int64"), ("s", "string"), ("v", "string"), ("n", "decimal128(10, 2)"), ("f", "double"),
        ("z", "timestamp[us, tz=UTC]"), ("d", "timestamp[us]"),
        ("l", "list<element: struct<a: int32, b: map<string, list<element: int32>>>>"),
        ("day", "date32[day]"),
    ]  # fmt: skip
    assert [(c.nullable, c.comment) for c in found.columns[:2]] == [(False, "the key"), (True, "text")]
    assert [(c.kind, c.columns) for c in found.constraints] == [
        ("not_null", ("id",)), ("check", ("n",)), ("primary_key", ("id",)), ("unique", ("s", "v")),
    ]  # fmt: skip
    assert (found.version, found.partition_columns, found.comment, found.properties) == (
        1,
        ["day"],
        "facts",
        {"team": "fin"},
    )
    assert lake.sql("FROM a.b.t").shape == (0, 9)


def test_rename_swap_drop_undrop_and_restore(lake, history):
    lake.sql("USE prod.silver; CREATE TABLE other AS SELECT 0 AS n; ALTER TABLE orders SWAP WITH other")
    assert rows(lake, f"FROM {ORDERS}, prod.silver.other") == [(0, 6)]
    lake.sql(
        "RESTORE TABLE prod.silver.other TO VERSION AS OF 2; ALTER TABLE prod.silver.other RENAME TO Other"
    )
    lake.sql(
        "DROP TABLE prod.silver.other; DROP TABLE IF EXISTS prod.silver.other; UNDROP TABLE prod.silver.OTHER"
    )
    assert contents(lake, "prod.silver.Other") == {"f": parquet(n=[2])}
    with pytest.raises(NotEmpty, match="CASCADE"):
        lake.sql("DROP SCHEMA prod.silver")
    lake.sql("DROP DATABASE prod CASCADE")
    assert lake.ls() == [] and len(rows(lake, "SHOW TABLES DROPPED")) == 2
    lake.sql("UNDROP DATABASE prod; CREATE SCHEMA prod.gold; CREATE DATABASE IF NOT EXISTS prod")
    assert [row[0] for row in rows(lake, "SHOW SCHEMAS IN prod")] == ["prod.gold", "prod.silver"]
    assert [row[0] for row in rows(lake, "SHOW TABLES IN prod.silver LIKE 'OR%'")] == [ORDERS]


def test_vacuum_is_gc(lake, history):
    lake.clock.advance(days=8)
    assert lake.sql(f"VACUUM {ORDERS} DRY RUN")["objects_deleted"].to_pylist() == [5]
    assert len(stored_objects(lake)) == 6
    lake.sql(f"VACUUM {ORDERS}")
    assert len(stored_objects(lake)) == 1


def test_describe_and_information_schema_agree_with_the_commands(lake, orders):
    lake.clone(ORDERS, "dev.me.c")
    base = lake.describe("dev.me.c").base
    assert [row[:2] for row in rows(lake, "DESCRIBE dev.me.c")] == [
        (c.name, c.type) for c in orders.describe().columns
    ]
    [detail] = lake.sql("DESCRIBE DETAIL dev.me.c").to_pylist()
    assert (detail["kind"], detail["base"], detail["rows"], detail["partition_columns"]) == (
        "clone",
        ORDERS,
        300,
        ["day"],
    )
    assert [row[:4] for row in rows(lake, "DESCRIBE HISTORY dev.me.c")] == [
        (v.version, v.time, v.kind, v.operation) for v in lake.log("dev.me.c")
    ]
    wanted = "table_name, table_type, base_table_catalog, base_table_schema, base_table_name, clone_time"
    clone = ("c", "CLONE", "prod", "silver", "orders", base.time)
    assert rows(lake, f"SELECT {wanted} FROM INFORMATION_SCHEMA.TABLES") == [
        clone,
        ("orders", "BASE TABLE", *[None] * 4),
    ]
    for view in [
        "dev.information_schema.tables",
        "`dev.me.INFORMATION_SCHEMA.TABLES`",
        "dev.me.INFORMATION_SCHEMA.TABLES",
    ]:
        assert rows(lake, f"SELECT {wanted} FROM {view}") == [clone]
    assert rows(lake, "SELECT count(*) FROM information_schema.columns", database="dev") == [(4,)]


def test_grants_are_acl_entries(lake, orders):
    def privileges(sql):
        return {grantee: held for _, grantee, owner, held in rows(lake, sql) if not owner}

    assert privileges(f"GRANT SELECT ON TABLE {ORDERS} TO 4001, GROUP 4002") == {
        "4001": "SELECT", "4002": "SELECT", "PUBLIC": "SELECT",
    }  # fmt: skip
    assert privileges(f"GRANT MODIFY ON {ORDERS} TO USER 4001")["4001"] == "ALL"
    assert privileges(f"REVOKE INSERT ON {ORDERS} FROM 4001")["4001"] == "SELECT"
    assert (
        privileges(f"DENY SELECT ON {ORDERS} TO 4001; REVOKE INSERT ON {ORDERS} FROM 4001")["4001"] == "NONE"
    )
    lake.sql(f"REVOKE ALL PRIVILEGES ON {ORDERS} FROM ROLE 4002, PUBLIC; CREATE TABLE d.s.c CLONE {ORDERS}")
    assert privileges("SHOW GRANTS ON d.s.c") == {"4001": "NONE", "PUBLIC": "NONE"}
    with pytest.raises(InvalidInput, match="no user or group 'no-such-one'"):
        lake.sql(f"GRANT SELECT ON {ORDERS} TO `no-such-one`")
    with pytest.raises(Refused, match="owner"):
        lake.sql(f'DENY ALL ON {ORDERS} TO "{pwd.getpwuid(os.geteuid()).pw_name}"')


def test_grant_shows_in_a_mount_as_an_acl(lake, orders, mnt):
    lake.sql(f"GRANT ALL ON {ORDERS} TO 4001; DENY SELECT ON {ORDERS} TO GROUP 4002")
    entries = set(
        struct.iter_unpack("<HHI", os.getxattr(mnt / "prod/silver/orders", "system.posix_acl_access")[4:])
    )
    assert {(0x02, 7, 4001), (0x08, 0, 4002)} <= entries


def test_short_names_lie_in_the_chosen_database(lake):
    lake.sql("CREATE TABLE dbo.orders AS SELECT 1 AS n; CREATE TABLE default.order AS SELECT 3 AS n")
    lake.sql("CREATE TABLE dbo.orders AS SELECT 2 AS n", database="dev")
    assert [table.name for table in lake.ls()] == ["dev.dbo.orders", "main.dbo.orders", "main.default.order"]
    session = Session(lake)
    session.run("USE dev")
    assert session.run("FROM dbo.orders").to_pylist() == [{"n": 2}]
    assert rows(lake, "SELECT main.dbo.orders.n, dev.dbo.orders.n FROM main.dbo.orders, dev.dbo.orders") == [
        (1, 2)
    ]
    assert rows(lake, "SELECT order.n, default.order.* FROM default.order") == [(3, 3)]
    assert rows(lake, "USE dev.dbo; WITH orders AS (SELECT n * 5 AS n FROM orders) FROM orders") == [(10,)]
    with pytest.raises(NotFound):
        lake.sql("USE nowhere")


def test_letter_case_matters_only_when_it_must(lake):
    for n, name in enumerate(["Events", "EVENTS", "Users", "x.parquet"]):
        import_files(lake, f"a.b.{name}", {"f": parquet(n=[n])})
    assert rows(lake, 'FROM A.B.users, a.b.EVENTS e, a.b."Events", a.b.x.parquet') == [(2, 1, 0, 3)]
    with pytest.raises(InvalidInput, match=r"could mean a\.b\.EVENTS or a\.b\.Events"):
        lake.sql("DROP TABLE a.b.events")
    with pytest.raises(NotFound):
        lake.sql('FROM a.b."users"')


def test_names_and_comments_stay_text(lake):
    text = 'it\'s; "DROP" `x` -- é /* \\'
    name, column = 'o\'; DROP "x" --', "a\"; b'"
    lake.sql(
        f"""CREATE TABLE a.b.[{name}] (`{column}` TEXT, [order id] INT) PARTITIONED BY (`{column}`);
        COMMENT ON TABLE a.b.`{name}` IS '{text.replace("'", "''")}';
        COMMENT ON COLUMN a.b.[{name}].`{column}` IS $${text}$$;
        INSERT INTO a.b.[{name}] VALUES ($t${text}$t$, 1);
        UPDATE a.b.[{name}] SET [order id] = [order id] + [10, 20][2] WHERE `{column}` LIKE '%;%'"""
    )
    found = lake.describe(f"a.b.{name}")
    assert (found.comment, found.columns[0].name, found.columns[0].comment) == (text, column, text)
    assert rows(lake, f"FROM a.b.[{name}]") == [(text, 21)]


def test_a_string_means_the_same_in_a_comment_as_in_a_query(lake):
    for text in [r"E'it\'s\n\xC3\xA9\101\b\q\\'", r"'C:\new'"]:
        lake.sql(f"CREATE OR REPLACE TABLE a.b.t COMMENT {text} AS SELECT {text} AS text")
        assert rows(lake, "FROM a.b.t") == [(lake.describe("a.b.t").comment,)]
    lake.sql('ALTER TABLE a.b.t SET OPTIONS (description = """as dbt writes it""")')
    assert lake.describe("a.b.t").comment == "as dbt writes it"


def test_values_that_arrow_has_no_type_for_come_as_text(lake):
    values = f"{2**128 - 1}::UHUGEINT AS a, 5::BIGNUM AS a, '101'::BIT, TIMETZ '10:00:00+02', [1]::VARIANT, 7"
    assert rows(lake, f"SELECT {values}") == [(str(2**128 - 1), "5", "101", "10:00:00+02", "[1]", 7)]


def test_bom_crlf_and_comments_change_nothing(lake):
    script = "\ufeff-- größe; 'x\r\nCREATE TABLE a.b.t /* 日本; /* ' */ */ AS\r\n"
    script += "SELECT\u00a01 AS n;;\r\nFROM a.b.t -- end"
    assert rows(lake, script) == [(1,)]


@pytest.mark.parametrize(
    ("sql", "named"),
    [
        ("CREATE VIEW a.b.v CLONE {t}", "VIEW"),
        ("CREATE TABLE a.b.c CLONE INFORMATION_SCHEMA.TABLES", "is a view"),
        ("INSERT INTO {t} SHALLOW CLONE {t}", "append by CLONE"),
        ("CREATE TABLE a.b.c CLONE {t} OPTIONS (kms_key_name = 'k')", "kms_key_name"),
        ("CREATE TABLE a.b.c CLONE {t} LOCATION 's3://b'", "LOCATION"),
        ("CREATE TABLE a.b.c CLONE {t} CHANGE_TRACKING = TRUE", "CHANGE_TRACKING"),
        ("CREATE TABLE a.b.c CLONE {t} BEFORE (STATEMENT => 'x')", "STATEMENT"),
        ("CREATE TRANSIENT TABLE a.b.c CLONE {t}", "TRANSIENT"),
        ("CREATE TABLE a.b.c (x INT DEFAULT 1)", "DEFAULT"),
        ("CREATE TABLE a.b.c (x INT REFERENCES {t})", "REFERENCES"),
        ("CREATE TABLE a.b.c (x INTERVAL)", "INTERVAL"),
        ("CREATE TABLE a.b.c (x INT) USING CSV", "CSV"),
        ("ALTER TABLE {t} DROP COLUMN id", "DROP COLUMN"),
        ("MERGE INTO {t} USING {t} ON true", "MERGE"),
        ("BEGIN", "BEGIN"),
        ("INSTALL httpfs", "INSTALL"),
        ("VACUUM {t} RETAIN 0 HOURS", "RETAIN"),
        ("DELETE FROM {t} WHERE id > 1 LIMIT 1", "LIMIT"),
        ("DELETE FROM {t} RETURNING id", "RETURNING"),
        ("DELETE FROM {t}@v1", "version"),
        ("INSERT INTO {t} FROM {t} ON CONFLICT DO NOTHING", "ON CONFLICT"),
        ("GRANT SELECT (id) ON {t} TO PUBLIC", "columns"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(lake, orders, sql, named):
    with pytest.raises(Refused, match=named):
        lake.sql(sql.format(t=ORDERS))
    assert [(table.name, table.version) for table in lake.ls()] == [(ORDERS, 1)]


@pytest.mark.parametrize(
    "marked",
    [
        "CREATE TABLE a.b.c DEEP CLONE a.b.t VERSION AS OF ^five",
        "CREATE TABLE a.b.c (id INT,\r\n  name^)",
        "SELECT 'é', /* ü */ id\nFROM a.b.t@v1 WHERE 'ü' = ^WHERE",
        "UPDATE a.b.t SET x = 1 ^2",
        "DELETE FROM a.b.t WHERE x AND^",
        "INSERT INTO a.b.t VALUES (1) ^(2)",
        "^SELEKT 1",
        "SELECT 1 FROM t" + " JOIN t" * 40 + " JOIN ^t",
        "COMMENT ON TABLE a.b.t IS ^'open",
        "DROP TABLE a.b.t ^now",
        "SELECT ^x VERSION AS OF 1",
    ],
)
def test_syntax_error_points_at_its_place_and_nothing_runs(lake, marked):
    script = "CREATE SCHEMA a.b;\n" + marked
    lines = script.partition("^")[0].splitlines() + [""] * marked.startswith("^")
    with pytest.raises(
        InvalidInput, match=f"syntax error at line {len(lines)}, column {len(lines[-1]) + 1}:"
    ):
        lake.sql(script.replace("^", ""))
    assert rows(lake, "SHOW DATABASES") == []


def test_script_stops_at_the_failing_statement_and_names_it(lake):
    with pytest.raises(InvalidInput, match=re.escape('line 2, column 13: Referenced column "nope"')):
        lake.sql("CREATE TABLE a.b.t (n INT);\nSELECT 'é', nope FROM a.b.t;\nDROP TABLE a.b.t")
    with pytest.raises(NotFound, match=r"line 2, column 3: there is no table a\.b\.u"):
        lake.sql("SELECT 1;\n  FROM a.b.u")
    assert [table.name for table in lake.ls()] == ["a.b.t"]


@pytest.mark.parametrize(
    "sql", ["SELECT '" + "é" * 600_000 + "'", "SELECT " + "(" * 5000], ids=["long", "deep"]
)
def test_statement_past_a_limit_is_refused(lake, sql):
    with pytest.raises(TooLarge):
        lake.sql(sql)


def test_no_extension_is_ever_fetched(lake):
    settings = (
        "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    )
    assert rows(lake, settings) == [(False, False)]


def test_local_files_can_be_loaded(lake, tmp_path):
    (tmp_path / "n.csv").write_text("n\n1\n2\n")
    lake.sql(
        f"CREATE TABLE a.b.t AS FROM read_csv('{tmp_path}/n.csv'); INSERT INTO a.b.t FROM '{tmp_path}/n.csv'"
    )
    assert rows(lake, "SELECT sum(n) FROM a.b.t") == [(6,)]


def test_a_hyphen_in_a_name_is_explained(lake):
    with pytest.raises(InvalidInput, match="needs quotes"):
        lake.sql("CREATE TABLE my-project.d.t (n INT)")
