"""`clonefs sql`: where statements come from, and how rows are printed."""

import json
import os
import pty
import signal
import subprocess
import time
from decimal import Decimal

import pytest
from lakes import CLONEFS, command, command_json, eventually

SCRIPT = "-- größe\r\nCREATE TABLE s.t AS\r\nSELECT 'a;\r\nb' AS text;\r\nFROM dev.s.t;\r\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_runs_as_windows_saves_it(lake, tmp_path, encoding):
    (tmp_path / "x.sql").write_bytes(SCRIPT.encode(encoding))
    assert command_json(lake, "sql", "--database", "dev", "-f", tmp_path / "x.sql") == [{"text": "a;\nb"}]


def test_standard_input_prints_each_result(lake, orders):
    script = f"CREATE TABLE a.b.c CLONE {orders.name}; SELECT max(id) AS top, NULL AS none FROM a.b.c"
    lines = command(lake, "sql", input=script).stdout.splitlines()
    assert lines[0] == "Cloned prod.silver.orders to a.b.c."
    assert [line.split() for line in lines[1:]] == [["top", "none"], ["299", "NULL"]]


def test_failure_is_one_line(lake, tmp_path):
    assert command(lake, "sql", "SELECT 1 +", status=1).stderr.count("\n") == 1
    (tmp_path / "x.sql").write_bytes("SELECT 1;\n-- größe".encode("latin-1"))
    assert "line 2" in command(lake, "sql", "-f", tmp_path / "x.sql", status=1).stderr
    command(lake, "sql", "--jsn", status=2)


def test_json_keeps_every_value(lake):
    query = """-- a leading comment is no option
        SELECT 12345678901234567890.123 AS n, 1 AS n, 'NaN'::DOUBLE AS nan, 'ab'::BLOB AS bytes,
        TIMESTAMPTZ '2026-03-01 12:00:00+02' AS instant,
        [{'at': TIMESTAMP_NS '2026-03-01 00:00:00.000000001'}] AS deep,
        MAP {1: DATE '2026-03-01'} AS map, INTERVAL 90 MINUTE AS span, NULL::INT[] AS none"""
    assert json.loads(command(lake, "sql", query, "--json").stdout, parse_float=Decimal) == [
        {
            "n": Decimal("12345678901234567890.123"),
            "n_1": 1,
            "nan": "NaN",
            "bytes": "YWI=",
            "instant": "2026-03-01T10:00:00Z",
            "deep": [{"at": "2026-03-01T00:00:00.000000001"}],
            "map": {"1": "2026-03-01"},
            "span": "P0M0DT5400S",
            "none": None,
        }
    ]


def test_interrupt_ends_a_query_cleanly(lake):
    endless = "CREATE TABLE t AS SELECT count(*) FROM range(1000000000000) WHERE range % 7 = 1"
    arguments = [CLONEFS, "--volume", lake.directory, "sql", endless]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: list(lake.engine.staging.glob("work-*")), 60)
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read().strip()) == (130, "clonefs: interrupted.")
        finally:
            process.kill()
    assert lake.ls() == [] and not list(lake.engine.staging.glob("work-*"))


def test_prompt_goes_on_after_an_error(lake, orders):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"USE prod;\nFROM nope;\nSELECT count(*) || ';\n' AS n\nFROM silver.orders;\nquit\n")
    done = command(lake, "sql", stdin=terminal, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert "no table prod.main.nope" in done.stderr and "300;" in done.stdout
