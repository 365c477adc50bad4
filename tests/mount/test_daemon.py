"""Starting and ending a mount, and what goes wrong there."""

import errno
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from lakes import (
    CLONEFS,
    command,
    contents,
    eventually,
    fails_with,
    files_under,
    import_files,
    shell,
    write_files,
)

from clonefs.catalog import leases
from clonefs.tables import mounts

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it makes mounts of its own")


def refusal(*args, **options):
    [line] = command(*args, status=1, **options).stderr.splitlines()
    return line


def is_mounted(path):
    return any(mount.point == path for mount in mounts.mounted())


def test_mount_makes_the_default_volume_and_its_directory(tmp_path):
    point = tmp_path / "a dir, é/mnt"
    said = command(None, "mount", point).stdout
    try:
        assert f"Its data lives in {tmp_path}/data-home/clonefs/default/store" in said
        write_files(point / "db/s/t", {"f": b"x"})
        assert "db.s.t" in command(None, "ls").stdout
    finally:
        command(None, "umount", point)
    assert os.listdir(point) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_foreground_mount_ends_in_order_on_a_signal(lake, tmp_path, ending):
    point = tmp_path / "mnt"
    arguments = [CLONEFS, "mount", point, "--foreground", "--volume", lake.directory]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
        assert b"Mounted" in daemon.stdout.readline()
        write_files(point / "db/s/t", {"f": b"x"})
        daemon.send_signal(ending)
    assert (daemon.returncode, is_mounted(point)) == (0, False)
    assert contents(lake, "db.s.t@v1") == {"f": b"x"}


def test_a_busy_mount_point_is_refused(lake, mnt, tmp_path):
    assert "already serves" in refusal(lake, "mount", mnt)
    assert "inside a clonefs mount" in refusal(lake, "mount", mnt / "db")
    assert "not an empty directory" in refusal(lake, "mount", write_files(tmp_path / "full", {"f": b""}))
    assert "would cover" in refusal(lake, "mount", tmp_path / "m", "--cache-dir", tmp_path / "m/cache")
    assert "not a clonefs mount" in refusal(None, "umount", tmp_path)
    assert "is busy" in refusal(None, "umount", mnt, cwd=mnt)


@pytest.mark.parametrize("then", ["mount", "umount"])
def test_a_stale_mount_is_cleared(lake, mount_volume, then):
    dead = mount_volume(lake)
    dead.kill_children()
    dead.kill()
    with pytest.raises(OSError, match=r"not connected|abort"):
        os.statvfs(dead.path)
    if then == "mount":
        mount_volume(lake, path=dead.path)
    else:
        dead.umount()
    assert os.listdir(dead.path) == []


def test_a_store_that_cannot_be_used_is_named(make_volume, minio, refusing_endpoint, tmp_path):
    lake = make_volume(store="minio")
    point, settings = tmp_path / "mnt", lake.directory / "clonefs.toml"
    wrong_key = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "credentials" in refusal(lake, "mount", point, env=wrong_key)
    right = settings.read_text()
    settings.write_text(right.replace("s3://", "s3://absent-"))
    assert "bucket" in refusal(lake, "mount", point)
    settings.write_text(right.replace(minio.endpoint, refusing_endpoint))
    assert refusing_endpoint in refusal(lake, "mount", point)
    assert not is_mounted(point)


@needs_root
def test_without_fuse_only_mount_and_run_are_refused(lake, orders, tmp_path):
    script = """mount -t tmpfs none /dev
    $CLONEFS clone prod dev; $CLONEFS mount m 2>&1; $CLONEFS run -- true 2>&1; $CLONEFS ls dev"""
    said = shell('unshare -m sh -c "$SCRIPT"', cwd=tmp_path, SCRIPT=script, CLONEFS_VOLUME=lake.directory)
    assert said.count("this machine has no /dev/fuse") == 2
    assert "dev.silver.orders" in said


@pytest.fixture
def small_disk(tmp_path):
    (path := tmp_path / "small").mkdir()
    shell("mount -t tmpfs -o size=2m none $P", P=path)
    yield path
    shell("umount -l $P", P=path)


@needs_root
def test_a_full_staging_disk_gives_enospc_and_leaves_the_old_file(small_disk, lake, mount_volume):
    (lake.directory / "staging").symlink_to(small_disk)
    table = write_files(mount_volume(lake).path / "db/s/t", {"f": b"old"})
    with fails_with(errno.ENOSPC):
        (table / "f").write_bytes(os.urandom(5_000_000))
    assert "No space left" in lake.status().errors[-1]
    assert contents(lake, "db.s.t") == files_under(table) == {"f": b"old"}
    eventually(lambda: not any(files_under(small_disk).values()))
    (table / "g").write_bytes(b"room again")


@needs_root
def test_bytes_that_cannot_be_stored_are_kept_even_on_a_full_disk(small_disk, lake, mount_volume):
    (lake.directory / "staging").symlink_to(small_disk)
    mounted = mount_volume(lake)
    (table := mounted.path / "db/s/t").mkdir(parents=True)
    with fails_with(errno.EIO), open(table / "f", "wb", buffering=0) as file:
        file.write(b"PAR1 precious")
        os.close(os.dup(file.fileno()))
        lake.drop("db.s.t")
        shell('mount -o remount,nr_inodes=$(df --output=iused $P | tail -1 | tr -d " ") $P', P=small_disk)
        os.fsync(file.fileno())
    assert [Path(kept).read_bytes() for kept in lake.status().kept_files] == [b"PAR1 precious"]
    assert mounted.is_alive


@needs_root
def test_a_full_cache_disk_only_makes_reads_slower(small_disk, s3_lake, mount_volume):
    files = {"f": os.urandom(9_000_000)}
    import_files(s3_lake, "db.s.t", files)
    assert files_under(mount_volume(s3_lake, "--cache-dir", small_disk).path / "db/s/t") == files


def test_a_caller_that_is_killed_while_it_asks_does_not_stop_the_daemon(lake, mnt):
    [control] = [lease.holder.control for lease in lake.engine.read(leases.everyone) if lease.holder.control]
    for _ in range(80):
        loop = 'echo; while :; do [ -e "$0" ]; done'
        with subprocess.Popen(["sh", "-c", loop, mnt / "absent"], stdout=subprocess.PIPE) as caller:
            caller.stdout.readline()
            time.sleep(0.003)
            caller.kill()
        assert mounts.ask(control, "status") is not None
