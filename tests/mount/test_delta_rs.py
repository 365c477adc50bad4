"""Delta tables kept as files, written by delta-rs."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from lakes import command, import_files

from clonefs.errors import Refused


def rows(start, end, value="old"):
    return pa.table({"id": range(start, end), "value": [value] * (end - start)})


def read(path, version=None):
    return {
        row["id"]: row["value"]
        for row in DeltaTable(path, version=version).to_pyarrow_table(engine="datafusion").to_pylist()
    }


def exercise(path, first):
    """Append, merge, optimize and travel. Returns the rows."""
    start, before = DeltaTable(path).version(), read(path)
    write_deltalake(path, rows(first, first + 5), mode="append")
    merge = DeltaTable(path).merge(
        rows(first + 3, first + 7, "new"), "s.id = t.id", source_alias="s", target_alias="t"
    )
    merge.when_matched_update_all().when_not_matched_insert_all().execute()
    DeltaTable(path).optimize.compact()
    assert read(path, start) == before
    expected = before | {n: "old" if n < first + 3 else "new" for n in range(first, first + 7)}
    assert read(path) == expected
    return expected


def test_a_delta_table_and_its_clone_live_apart(lake, mnt, table):
    write_deltalake(table, rows(0, 10))
    cloned = exercise(table, 10)
    lake.clone("db.s.t", "db.s.c")
    base = exercise(table, 100)
    assert DeltaTable(table).vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    lake.set("db.s.t", retention="0s")
    lake.gc()
    clone = mnt / "db/s/c"
    assert (read(table), read(clone), len(read(clone, 0))) == (base, cloned, 10)
    changed = exercise(clone, 200)
    DeltaTable(clone).vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    assert (read(table), read(clone)) == (base, changed)
    lake.restore("db.s.c@v1")
    assert read(clone) == cloned
    assert (lake.describe("db.s.c").format, lake.describe("db.s.c").rows) == ("Delta", None)


@pytest.mark.parametrize("mounts", [1, 2])
def test_racing_writers_lose_no_commit(lake, table, mount_volume, mounts):
    script = """
import sys, pyarrow as pa
from deltalake import CommitProperties, write_deltalake
print(flush=True), input()
for n in range(int(sys.argv[2]), int(sys.argv[2]) + 10):
    retries = CommitProperties(max_commit_retries=200)
    row = pa.table({"id": [n], "value": ["x"]})
    write_deltalake(sys.argv[1], row, mode="append", commit_properties=retries)
"""
    write_deltalake(table, rows(0, 1))
    lake.clone("db.s.t", "db.s.c")
    paths = [
        table.with_name("c"),
        mount_volume(lake).path / "db/s/c" if mounts == 2 else table.with_name("c"),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", script, path, first], **pipes)
        for path, first in zip(paths, ("1", "11"), strict=True)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0]
    lake.commit("db.s.c")
    assert (sorted(read(paths[0])), DeltaTable(paths[0]).version()) == (list(range(21)), 20)


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"metadata/v1.metadata.json": b'{"location": "/lake/t"}'}, "Iceberg"),
        ({"_delta_log/0.json": json.dumps({"add": {"path": "file:///lake/t/f"}}).encode()}, "absolute path"),
    ],
)
def test_a_table_that_would_write_into_its_base_is_not_cloned(lake, mnt, files, why):
    import_files(lake, "db.s.t", files)
    for source, target in (("db.s.t", "db.s.c"), ("db.s", "db.c")):
        with pytest.raises(Refused, match=why):
            lake.clone(source, target)
    assert why in command(None, "cp", "-r", mnt / "db/s/t", mnt / "db/s/c", status=1).stderr
