"""What the catalog must allow for in SQLite itself."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from lakes import command, eventually, import_files

import clonefs
from clonefs.catalog import sqlite
from clonefs.errors import CatalogUnavailable


def test_no_write_begins_while_another_commit_may_still_checkpoint(lake, monkeypatch):
    monkeypatch.setattr(sqlite, "PATIENCE_SECONDS", 0.05)
    database = lake.engine.catalog.database
    with closing(database.connect()) as first:
        first.begin_write()
        # SQLite's own lock is now free, as it is during the checkpoint that ends a commit.
        first.run("COMMIT")
        with closing(database.connect()) as second, pytest.raises(CatalogUnavailable, match="lock"):
            second.begin_write()
        first.rollback()
        with closing(database.connect()) as second:
            second.begin_write()


def test_a_child_forked_inside_a_snapshot_leaves_the_file_alone(lake):
    script = f"""import clonefs.catalog.catalog, os
clonefs.catalog.catalog._FORK_WAITS_SECONDS = 0
lake = clonefs.open({str(lake.directory)!r})
with lake.engine.catalog.snapshot():
    if not os.fork():
        lake.ls()
    os.wait()"""
    assert (
        "forked in the middle"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_a_child_forked_while_a_lease_waits_for_another_process_can_use_the_volume(lake):
    import_files(lake, "db.s.t", {"a": b"apple"})
    script = f"""import clonefs, os, threading, time
lake = clonefs.open({str(lake.directory)!r})
threading.Thread(target=lake.engine.lease.renew).start()
time.sleep(0.2)
print(flush=True)
if not os.fork():
    raise SystemExit(10 + len(lake.ls()))
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))"""
    with lake.engine.catalog.exclusive():
        parent = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
        parent.stdout.readline()
        time.sleep(5.5)
    parent.communicate()
    assert parent.returncode == 11


def test_a_restored_backup_still_lets_a_writer_pass_a_reader(make_volume, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "PATIENCE_SECONDS", 0.5)
    import_files(lake := make_volume(check=False), "db.s.t", {"a": b"apple"})
    lake.close()
    with closing(sqlite3.connect(path := lake.directory / "catalog.sqlite")) as db:
        db.execute("VACUUM INTO ?", [str(tmp_path / "backup")])
    (tmp_path / "backup").replace(path)
    with clonefs.open(lake.directory) as restored, restored.engine.catalog.snapshot() as snap:
        assert snap.volume.id
        assert restored.commit("db.s.t").version == 2


def test_a_network_file_system_is_refused(lake, tmp_path):
    (share := tmp_path / "share").mkdir()
    with subprocess.Popen(["rclone", "mount", "--config", os.devnull, tmp_path / "lake", share]) as rclone:
        try:
            eventually(share.is_mount)
            for directory, verb in ((share, "ls"), (share / "new", "init")):
                assert "network file system" in command(None, "--volume", directory, verb, status=1).stderr
        finally:
            rclone.terminate()
    assert not (lake.directory / "new").exists()


def test_a_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(CatalogUnavailable, match=r"3\.35 or later"):
        clonefs.init(tmp_path / "lake")
