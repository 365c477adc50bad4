"""What holds for every command: help, exit status, one-line errors, JSON, pipes and Ctrl-C."""

import os
import re
import signal
import subprocess
from pathlib import Path

import click
import pytest
import synthetic
from click.testing import CliRunner
from faulty_proxy import Fault
from lakes import CLONEFS, command, command_json, eventually, files_under, put, shell, write_files

from clonefs.cli.main import cli

COMMANDS = cli.list_commands(click.Context(cli))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_the_reference_has_every_option(name):
    said = CliRunner().invoke(cli, [name, "--help"]).output
    assert f"  clonefs {name}" in said.partition("Example:")[2]
    reference = (
        (Path(__file__).parents[2] / "docs/reference.md")
        .read_text()
        .split("## Commands")[1]
        .split("## JSON")[0]
    )
    [row] = [line for line in reference.splitlines() if re.match(rf"\| `{name}\b", line)]
    for option in cli.get_command(None, name).params:
        if isinstance(option, click.Option) and option.name not in ("volume", "as_json", "as_of"):
            assert any(flag in row for flag in option.opts), option.opts


def test_json_has_the_promised_fields(lake, orders):
    lake.clone(orders.name, "dev.me.c")
    promised = {
        "describe dev.me.c": "name kind version files bytes foreign_bytes rows base columns partition_columns"
        " constraints properties comment retention_seconds",
        "ls": "name kind base files bytes rows",
        "log dev.me.c": "version time kind operation message author transaction files bytes rows",
        "files dev.me.c": "path bytes rows url",
        f"diff dev.me.c {orders.name}": "added removed changed rows_before rows_after",
        "du": "stored_bytes tables",
        "gc": "versions_expired objects_deleted bytes_freed objects_failed",
        "fsck": "problems",
        "status": "store mounts uploads cache_bytes last_gc errors",
    }
    for words, fields in promised.items():
        found = command_json(lake, *words.split())
        assert set(fields.split()) <= set(found[0] if isinstance(found, list) else found), words
    base = command_json(lake, "describe", "dev.me.c")["base"]
    assert (base["name"], base["version"], base["time"][-1]) == (orders.name, 1, "Z")


def test_the_commands_on_names_and_settings_report_as_json(lake, orders):
    assert command_json(lake, "tag", "prod", "q1") == {"tag": "q1", "tables": 1}
    assert command_json(lake, "set", "retention=9d")["retention_seconds"] == 9 * 86400
    lake.clone(orders.name, "dev.me.c")
    before = lake.ls()
    for words in (["rename", "dev.me.c", "dev.me.d"], ["swap", "dev", "prod"], ["drop", "-r", "dev"]):
        transaction = command_json(lake, *words)["transaction"]
        lake.restore(before=transaction)
        assert [(table.name, table.kind) for table in lake.ls()] == [(one.name, one.kind) for one in before]
    lake.drop("dev.me.c")
    assert command_json(lake, "undrop", "dev.me.c")["rows"] == 300


def test_diff_takes_its_first_side_as_of_an_instant(lake, orders):
    instant = orders.log()[0].time
    put(lake, orders.name, "later", b"1")
    assert command_json(lake, "diff", orders.name, orders.name, "--as-of", instant)["added"] == ["later"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["clone", "prod.silver.ordrs", "a.b.c"], "Did you mean prod.silver.orders?"),
        (["clone", "prod.silver.orders", "prod.silver.orders"], "already exists"),
        (["clone", "prod.silver.orders", "dev.copy"], "needs a name like"),
        (["clone", "prod.silver.orders", "a..c"], "name is empty"),
        (["clone", "prod.silver.orders", "a.b." + "c" * 256], "the limit is 255"),
        (["clone", "prod.silver.orders", "a.b.c\nd"], "control character"),
        (["clone", "prod.silver.orders@v7", "a.b.c"], "no version v7"),
        (["clone", "prod.silver.orders", "a.b.c", "--as-of", "03/04/2026"], "day or the month"),
        (["drop", "prod.silver.orders@v1"], "cannot change"),
        (["describe", "/tmp"], "not in a clonefs mount"),
        (["cp", "-r", "/tmp", "clonefs://prod/silver/"], "clonefs import"),
        (["restore", "prod"], "prod@TAG"),
        (["restore", "prod", "--before", "9999"], "nothing to undo in prod"),
        (["set", "prod", "retention=soon"], "not a duration"),
        (["import", "absent", "a.b.c"], "No such file"),
        (["export", "prod.silver.orders", "/proc/x/y"], "/proc/x"),
        (["export", "prod.silver.orders", "s3:/bucket/x"], "mistyped URL"),
        (["init", "--store", "s3:/bucket/x"], "mistyped URL"),
        (["init"], "already a volume"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(lake, orders, words, cause):
    before = lake.log()
    [line] = command(lake, *words, status=1).stderr.splitlines()
    assert line.startswith("clonefs: ") and cause in line
    assert lake.log() == before


def test_misuse_exits_with_2(lake):
    assert "Did you mean 'clone'?" in command(lake, "clon", status=2).stderr
    command(lake, "clone", "only.one.name", status=2)


def test_a_catalog_from_a_newer_release_is_refused(make_volume):
    lake = make_volume(check=False)
    with lake.engine.catalog.exclusive() as db:
        db.run("UPDATE volume SET format = 99")
    [line] = command(lake, "ls", status=1).stderr.splitlines()
    assert "newer release" in line


def test_the_volume_is_the_option_else_the_path_else_the_variable(make_volume, lake, orders, mnt):
    other = make_volume("other")
    elsewhere = {"env": os.environ | {"CLONEFS_VOLUME": str(other.directory)}}
    assert command_json(None, "ls", **elsewhere) == []
    assert command_json(None, "ls", mnt / "prod", **elsewhere) != []
    assert command_json(None, "ls", "--volume", lake.directory, **elsewhere) != []
    assert "is in the volume" in command(other, "ls", mnt / "prod", status=1).stderr
    assert "no volume at" in command(None, "ls", status=1).stderr


def test_an_instant_is_utc_in_any_time_zone_and_is_printed(lake, orders):
    made = orders.log()[0].time
    tokyo = os.environ | {"TZ": "Asia/Tokyo"}
    said = command(lake, "describe", orders.name, "--as-of", made.replace(tzinfo=None), env=tokyo)
    assert f"as of {made.replace(tzinfo=None)} UTC" in said.stderr


def test_names_with_spaces_and_accents_go_in_and_out(lake, tmp_path):
    source = write_files(tmp_path / "mes données", {"année=2026/ü ber.bin": b"x"})
    command(lake, "import", source, "prod.résumé.mon tableau", env=os.environ | {"LC_ALL": "C"})
    command(lake, "export", "prod.résumé.mon tableau", tmp_path / "ça sort")
    assert files_under(tmp_path / "ça sort") == files_under(source)


def test_a_closed_pipe_ends_a_command_quietly(make_volume):
    lake = make_volume(check=False)
    synthetic.fill(lake, "db.s.t", 4000)
    for flags in ("", "--json"):
        script = f"{{ {{ $CLONEFS files db.s.t {flags} || echo $? >&2; }} | true; }} 2>&1"
        assert shell(script, CLONEFS_VOLUME=lake.directory) == "141\n"


def test_ctrl_c_ends_a_stuck_import_at_once_and_nothing_lands(faulty_minio, make_volume, orders_directory):
    lake = make_volume(store="faulty_minio")
    faulty_minio.inject(Fault.HANG, 3, "PUT", "/data/")
    words = [CLONEFS, "--volume", lake.directory, "import", orders_directory, "a.b.c"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as job:
        eventually(lambda: sum(request.fault is Fault.HANG for request in faulty_minio.requests) == 3)
        job.send_signal(signal.SIGINT)
        assert job.stderr.read().strip() == "clonefs: interrupted."
    assert (job.returncode, lake.ls()) == (130, [])
    assert sum("/data/" in request.target for request in faulty_minio.requests) == 3
    assert command_json(lake, "gc")["objects_orphaned"] == 3
    assert lake.gc(orphans=True, dry_run=True).objects_deleted == 3
    assert command_json(lake, "gc", "--orphans")["objects_deleted"] == 3


def test_the_shell_completes_commands_and_options(lake):
    def completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_CLONEFS_COMPLETE": "bash_complete"}
        return re.findall(r"plain,(.*)", shell("$CLONEFS", CLONEFS_VOLUME=lake.directory, **words))

    assert completions("clonefs und") == ["undrop"]
    assert completions("clonefs clone --rep") == ["--replace"]
