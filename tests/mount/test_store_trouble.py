"""What programs see through a mount while its store misbehaves."""

import errno
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from faulty_proxy import Fault
from lakes import eventually, import_files
from local_servers import ACCESS_KEY, SECRET_KEY

from clonefs.tables import mounts

TABLE = "db.s.t"


def data(seed, size=300_000):
    return random.Random(seed).randbytes(size)


@pytest.fixture
def lake(faulty_minio, make_volume):
    yield make_volume(store="faulty_minio")
    faulty_minio.heal()


@pytest.fixture
def impatient(tmp_path):
    """The environment of a daemon that gives up on the store after a second or two, not thirty."""
    (tmp_path / "sitecustomize.py").write_text(
        "from clonefs.store import s3_access\n"
        "s3_access.STALL_SECONDS = 1\n"
        "from clonefs.store import s3_requests\n"
        "s3_requests.OUTAGE_SECONDS = 2.5\n"
    )
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def one_file(mount, table):
    """Each in a table of its own, so that none is fetched ahead."""
    return mount.path / "db/s" / table / "file"


def test_passing_faults_are_ridden_out(lake, faulty_minio, mount_volume, impatient):
    reading = [Fault.SLOW_DOWN, Fault.CUT, Fault.SHORT_BODY, Fault.FLIPPED_BYTE, Fault.HANG]
    writing = [Fault.SLOW_DOWN, Fault.CUT, Fault.LOST_REPLY, Fault.HANG]
    for fault in {*reading, *writing}:
        import_files(lake, f"db.s.{fault.name}", {"file": data(fault.name)})
    mount = mount_volume(lake, env=impatient)
    for fault in reading:
        faulty_minio.inject(fault, 1 if fault in (Fault.FLIPPED_BYTE, Fault.HANG) else 2, "GET", "/data/")
        assert one_file(mount, fault.name).read_bytes() == data(fault.name)
    for fault in writing:
        faulty_minio.inject(fault, 1 if fault is Fault.HANG else 2, "PUT", "/data/")
        one_file(mount, fault.name).write_bytes(data(f"new {fault.name}"))
    assert set(faulty_minio.faults_met) == {*reading, *writing}
    mount.umount()
    assert lake.fsck(deep=True).problems == []


def test_credentials_that_expire_are_read_again(lake, faulty_minio, mount_volume, tmp_path):
    def log_in(key):
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET_KEY}\n"
        )

    import_files(lake, TABLE, {"file": data(1)})
    log_in(ACCESS_KEY)
    unkeyed = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    mount = mount_volume(lake, env=unkeyed | {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys")})
    faulty_minio.inject(Fault.EXPIRED_TOKEN, 2, "GET", "/data/")
    assert one_file(mount, "t").read_bytes() == data(1)
    faulty_minio.inject(Fault.EXPIRED_TOKEN, 2, "PUT", "/data/")
    one_file(mount, "t").write_bytes(data(2))
    assert faulty_minio.faults_met == [Fault.EXPIRED_TOKEN] * 4


def test_an_outage_is_eio_and_the_mount_works_after_it(lake, faulty_minio, mount_volume, impatient):
    import_files(lake, TABLE, {"file": data(1)})
    mount = mount_volume(lake, env=impatient)
    file = one_file(mount, "t")
    faulty_minio.outage = True
    for action in (file.read_bytes, lambda: file.write_bytes(data(2))):
        with pytest.raises(OSError) as failure:
            action()
        assert failure.value.errno == errno.EIO
    assert os.listdir(file.parent) == ["file"]
    faulty_minio.heal()
    eventually(lambda: subprocess.run(["cat", file], capture_output=True).stdout == data(1))
    status = lake.status()
    assert [Path(path).read_bytes() for path in status.kept_files] == [data(2)]
    assert any("was not stored" in error for error in status.errors)
    file.write_bytes(data(3))


def test_a_read_from_a_silent_store_can_be_interrupted(lake, faulty_minio, mount_volume):
    import_files(lake, TABLE, {"file": data(1)})
    mount = mount_volume(lake)
    faulty_minio.inject(Fault.HANG, math.inf, "GET", "/data/")
    with subprocess.Popen(["cat", one_file(mount, "t")], stdout=subprocess.DEVNULL) as reader:
        eventually(lambda: faulty_minio.faults_met)
        reader.terminate()
        assert reader.wait(10) == -signal.SIGTERM
    mount.kill()


def test_a_flipped_byte_in_the_cache_or_the_store_is_never_returned(make_volume, minio, mount_volume):
    lake = make_volume(store="minio", check=False)
    for table in ("cached", "stored"):
        import_files(lake, f"db.s.{table}", {"file": data(table)})
    mount = mount_volume(lake)
    assert one_file(mount, "cached").read_bytes() == data("cached")
    mount.umount()
    [segment] = [path for path in (lake.directory / "cache").rglob("*") if path.stat().st_size > 200_000]
    segment.write_bytes(flipped(segment.read_bytes()))
    bucket, _, key = lake.files("db.s.stored")[0].url.removeprefix("s3://").partition("/")
    minio.client().put_object(Bucket=bucket, Key=key, Body=flipped(data("stored")))

    mount = mount_volume(lake)
    assert one_file(mount, "cached").read_bytes() == data("cached")
    reader = subprocess.run(["cat", one_file(mount, "stored")], capture_output=True)
    assert b"Input/output error" in reader.stderr and data("stored").startswith(reader.stdout)
    assert [problem.affects[0].table for problem in lake.fsck().problems] == ["db.s.stored"]


def flipped(original):
    return original[:100_000] + bytes([original[100_000] ^ 1]) + original[100_001:]


def test_keys_that_the_store_will_not_delete_are_reported_and_go_next_time(lake, faulty_minio):
    import_files(lake, TABLE, {"a": b"apple", "b": b"banana"})
    lake.drop(TABLE)
    lake.clock.advance(days=8)
    faulty_minio.inject(Fault.KEY_DENIED, 1, "POST")
    first, second = lake.gc(), lake.gc()
    assert (first.objects_deleted, first.objects_failed, second.objects_deleted) == (1, 1, 1)


@pytest.mark.parametrize(
    "server",
    [
        pytest.param(name, marks=pytest.mark.xdist_group(name))
        for name in ("moto_server", "minio", "seaweedfs")
    ],
)
def test_each_server_takes_a_mount_from_first_write_to_collection(make_volume, mount_volume, server):
    lake = make_volume(store=server, retention="0s")
    mount = mount_volume(lake)
    (file := one_file(mount, "t")).parent.mkdir(parents=True)
    file.write_bytes(large := data(1, 20 << 20))
    mount.umount()
    lake.clone(TABLE, "db.s.clone")
    lake.drop(TABLE)
    assert lake.gc().objects_deleted == 0
    mount = mount_volume(lake, "--cache-dir", file.parents[4] / "cold")
    assert one_file(mount, "clone").read_bytes() == large
    mount.umount()
    lake.drop("db.s.clone")
    assert lake.gc().bytes_freed == len(large)


def stuck_threads(pid):
    """Those that stay in an uninterruptible sleep for longer than a disk takes."""

    def asleep():
        return {path for path in Path(f"/proc/{pid}/task").glob("*/stat") if ") D " in path.read_text()}

    before = asleep()
    time.sleep(0.3)
    return before & asleep()


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it aborts the connection")


@pytest.mark.parametrize("freed_by", ["its watchdog", pytest.param("umount", marks=needs_root)])
def test_a_daemon_killed_inside_the_kernel_hangs_nobody(lake, faulty_minio, mount_volume, freed_by):
    import_files(lake, TABLE, {"file": data(1)})
    doomed, other = mount_volume(lake), mount_volume(lake)
    faulty_minio.inject(Fault.HANG, math.inf, "PUT", "/data/")
    # The rename holds the directory's lock while it waits for the upload, and the invalidation needs that.
    script = "import os; f = open('a', 'wb', 0); f.write(b'PAR1'); os.close(os.dup(3)); os.rename('a', 'b')"
    user = subprocess.Popen(
        [sys.executable, "-c", script], cwd=doomed.path / "db/s/t", stderr=subprocess.PIPE
    )
    eventually(lambda: faulty_minio.faults_met)
    (other.path / "db/s/t/directory").mkdir()
    eventually(lambda: stuck_threads(doomed.pid))
    if freed_by == "umount":
        doomed.kill_children()
    doomed.kill()
    if freed_by == "umount":
        with pytest.raises(subprocess.TimeoutExpired):
            user.wait(1)
        doomed.umount()
    assert re.search(b"not connected|abort", user.communicate(timeout=20)[1])
    eventually(lambda: not any(mount.point == doomed.path for mount in mounts.mounted()))
