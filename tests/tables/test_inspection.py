import datetime
import decimal

import pyarrow as pa
import synthetic
from catalog_work import catalog_rows
from instants import now
from lakes import command, command_json, import_files, parquet, put, remove

import clonefs

ORDERS = "prod.silver.orders"


def test_diff_shows_files_rows_and_columns_between_any_two_tables(lake):
    same = parquet(id=[1])
    import_files(lake, ORDERS, {"same": same, "d/changed": parquet(id=[2]), "d/gone": same, "kind": same})
    new = {"same": same, "d/changed": parquet(id=[2, 3], note=["a", "b"]), "kind/now-inside": same}
    import_files(lake, "dev.me.other", new | {"day=1/x": same})
    assert command_json(lake, "diff", f"{ORDERS}@v1", "dev.me.other") == {
        "added": ["day=1/x", "kind/now-inside"],
        "removed": ["d/gone", "kind"],
        "changed": ["d/changed"],
        "rows_before": 4,
        "rows_after": 5,
        "columns": [
            {"name": "note", "before": None, "after": "string"},
            {"name": "day", "before": None, "after": "string"},
        ],
    }


def test_diff_rows_prints_values_of_any_type(lake):
    def row(number):
        return parquet(
            id=[0, number],
            at=pa.array([1, 1], pa.timestamp("ns")),
            price=[decimal.Decimal("1.10")] * 2,
            raw=[b"\xff"] * 2,
            span=[datetime.timedelta(1)] * 2,
        )

    import_files(lake, ORDERS, {"a": row(1)})
    put(lake, ORDERS, "a", row(2))
    found = command_json(lake, "diff", f"{ORDERS}@v1", ORDERS, "--rows")
    assert sorted(list(changed.values())[:2] for changed in found["rows"]) == [["+", 2], ["-", 1]]
    lines = command(lake, "diff", f"{ORDERS}@v1", ORDERS, "--rows").stdout.splitlines()
    assert lines[:2] == ["~ a", "rows: 2 -> 2"]
    assert sorted(line.split()[:2] for line in lines[-2:]) == [["+", "2"], ["-", "1"]]


def test_diff_reads_only_the_nodes_that_differ(make_volume):
    lake, rows_read = make_volume(check=False), []
    for name, files in (("a.s.small", 10), ("a.s.large", 10_000)):
        synthetic.fill(lake, name, files)
        remove(lake, name, *synthetic.path_of(7))
        lake.commit(name)
        with clonefs.open(lake.directory) as cold:
            rows_read.append(catalog_rows(lambda: cold.diff(f"{name}@v1", f"{name}@v2")))  # noqa: B023
            assert cold.diff(f"{name}@v1", f"{name}@v2").removed == [*synthetic.path_of(7)]
    assert rows_read[1] <= rows_read[0] + 2 * 3 * 64


def test_ls_draws_who_was_cloned_from_whom(lake, orders):
    for base, clone in ((ORDERS, "a.s.first"), ("a.s.first", "a.s.inner"), (ORDERS, "z.s.last")):
        lake.clone(base, clone, read_only=clone == "z.s.last")
    lines = command(lake, "ls", "--tree").stdout.splitlines()
    assert [line[: lines[0].index("KIND") + 8].split() for line in lines[1:]] == [
        [ORDERS, "table"],
        ["├─", "a.s.first", "clone"],
        ["│", "└─", "a.s.inner", "clone"],
        ["└─", "z.s.last", "snapshot"],
    ]
    lake.clone("a.s.inner", ORDERS, replace=True)
    assert len(command(lake, "ls", "--tree").stdout.splitlines()) == 5


def test_reports_have_the_promised_fields(lake, orders, orders_directory):
    lake.clone(ORDERS, clone := "dev.me.orders")
    put(lake, clone, "_SUCCESS", b"")
    assert command_json(lake, "commit", clone, "-m", "done\nfor today")["version"] == 2
    size = sum(path.stat().st_size for path in orders_directory.rglob("*.parquet"))
    totals = {"files": 4, "bytes": size, "rows": 300}
    described = command_json(lake, "describe", clone)
    assert described.items() >= (totals | {"kind": "clone", "version": 2, "foreign_bytes": 0}).items()
    assert described["base"].items() >= {"name": ORDERS, "version": 1}.items()
    assert described["columns"][-1] == {"name": "day", "type": "string", "nullable": True, "comment": None}
    assert described.keys() >= {
        "partition_columns",
        "constraints",
        "properties",
        "comment",
        "retention_seconds",
    }
    [listed] = command_json(lake, "ls", "dev")
    assert listed.items() >= (totals | {"name": clone, "kind": "clone", "base": described["base"]}).items()
    newest, first = command_json(lake, "log", clone)
    assert newest.items() >= (totals | {"kind": "commit", "message": "done\nfor today"}).items()
    assert (first["operation"], first["time"][-1]) == ("clone", "Z")
    assert newest["transaction"] > first["transaction"] and newest["author"]
    empty, file, *_ = command_json(lake, "files", clone)
    assert (empty["path"], empty["rows"], file["rows"]) == ("_SUCCESS", None, 100)
    with open(file["url"], "rb") as stored:
        assert stored.read() == (orders_directory / file["path"]).read_bytes()
    for name, lines in (("log", 3), ("files", 5), ("describe", 16)):
        assert len(command(lake, name, clone).stdout.splitlines()) == lines


def test_a_schemas_log_as_of_an_instant_passes_over_younger_tables(lake, orders):
    instant = now(lake)
    lake.commit(ORDERS)
    lake.clone(ORDERS, "prod.silver.younger")
    assert [(v.table, v.version) for v in lake.log("prod", as_of=instant)] == [(ORDERS, 1)]
    assert [(v.table, v.version) for v in lake.log(limit=2)] == [("prod.silver.younger", 1), (ORDERS, 2)]
    assert (lake.describe("prod").files, lake.describe("prod").rows) == (6, 600)
