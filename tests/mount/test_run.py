"""`clonefs run`: all of a job's writes, or none."""

import math
import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from faulty_proxy import Fault
from lakes import CLONEFS, command, contents, eventually, import_files, stored_objects

from clonefs.tables import mounts

TABLES = ("a", "b", "c")


@pytest.fixture
def lake(make_volume):
    lake = make_volume(retention="1h")
    for name in TABLES:
        import_files(lake, f"db.s.{name}", {"old": b"old"})
    return lake


def run(lake, script, *flags, **options):
    return command(lake, "run", *flags, "--", "sh", "-ec", script, **options)


@contextmanager
def paused_run(lake, script, *flags, afterwards=""):
    """A run in `db/s` that has done `script`, and ends when the block does."""
    words = [
        "sh",
        "-ec",
        f"cd {{root}}/db/s; {script}; echo $$ $CLONEFS_ROOT; read line || true; {afterwards}",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [CLONEFS, "--volume", lake.directory, "run", *flags, *words], text=True, **pipes
    ) as job:
        pid, root = job.stdout.readline().split()
        job.command_pid, job.root = int(pid), Path(root)
        yield job
        job.said, job.complaint = job.communicate()


def state(lake):
    return {listed.name: contents(lake, listed.name) for listed in lake.ls()}


def test_a_looping_reader_sees_nothing_and_then_everything(lake, mnt):
    seen, done = [], threading.Event()

    def keep_reading():
        while not done.is_set():
            seen.extend(len(os.listdir(mnt / "db/s" / name)) for name in TABLES)

    reader = threading.Thread(target=keep_reading)
    reader.start()
    try:
        for number in range(4):
            with paused_run(lake, f"for t in a b c; do echo $t > $t/new{number}; done", "-m", "load"):
                assert max(seen) == 1 + number
            assert [len(os.listdir(mnt / "db/s" / name)) for name in TABLES] == [2 + number] * 3
    finally:
        done.set()
        reader.join()
    assert seen == sorted(seen)
    newest = [lake.log(f"db.s.{name}")[0] for name in TABLES]
    assert len({(version.transaction, version.kind, version.message) for version in newest}) == 1


def test_a_job_sees_the_volume_as_of_its_start(lake):
    with paused_run(lake, "true", afterwards="ls; cat b/old c/old") as job:
        import_files(lake, "db.s.b", {"old": b"changed"}, replace=True)
        lake.drop("db.s.c")
        lake.set(None, retention="0s")
        lake.clone("db.s.a", "db.s.d")
        lake.gc()
    assert (job.returncode, job.said) == (0, "a\nb\nc\noldold")


def test_tables_are_made_dropped_and_renamed_with_the_rest(lake):
    run(
        lake,
        "cd $CLONEFS_ROOT; mkdir -p x/y/z; echo > x/y/z/f; rm -r db/s/a; mv db/s/b db/s/bb; cp -r db/s/c x/y",
    )
    old = {"old": b"old"}
    assert state(lake) == {"db.s.bb": old, "db.s.c": old, "x.y.c": old, "x.y.z": {"f": b"\n"}}


def test_fixed_and_relative_paths_reach_the_private_mount(lake, mnt):
    script = f"echo 1 > relative; echo 2 > {mnt}/db/s/b/fixed; test -e {{root}}/db/s/a/relative; exit $STATUS"
    before = state(lake)
    run(None, script, cwd=mnt / "db/s/a", env=os.environ | {"STATUS": "5"}, status=5)
    assert state(lake) == before
    run(None, script, cwd=mnt / "db/s/a", env=os.environ | {"STATUS": "0"})
    assert ((mnt / "db/s/a/relative").read_text(), (mnt / "db/s/b/fixed").read_text()) == ("1\n", "2\n")


@pytest.mark.parametrize("end", ["fails", "is killed", "loses its run", "loses its mount"])
def test_a_job_that_does_not_end_well_changes_nothing_and_leaks_nothing(lake, end):
    before, objects = state(lake), stored_objects(lake)
    with paused_run(lake, "echo new > a/f; rm b/old; mkdir d", afterwards="exit 4" * (end == "fails")) as job:
        eventually(lambda: len(stored_objects(lake)) > len(objects) and not lake.status().uploads)
        [daemon] = [mount.pid for mount in lake.status().mounts]
        if victim := {"is killed": job.command_pid, "loses its run": job.pid, "loses its mount": daemon}.get(
            end
        ):
            os.kill(victim, signal.SIGKILL)
    assert job.returncode == {"fails": 4, "is killed": 137, "loses its run": -9, "loses its mount": 1}[end]
    eventually(lambda: not job.root.parent.exists() and not lake.status().mounts)
    lake.gc()
    assert (state(lake), stored_objects(lake)) == (before, objects)
    assert [path.name for path in (lake.directory / "staging").rglob("*")] == ["kept"]
    assert not any(mount.volume == lake.directory for mount in mounts.mounted())


def test_a_failed_job_does_not_wait_for_uploads_that_have_not_begun(faulty_minio, make_volume):
    lake = make_volume("distant", store="faulty_minio")
    faulty_minio.inject(Fault.LATE, math.inf, "PUT", "/data/")
    run(
        lake,
        "mkdir -p {root}/db/s/t; for n in $(seq 320); do echo $n > {root}/db/s/t/$n; done; exit 4",
        status=4,
    )
    assert 0 < sum("/data/" in request.target for request in faulty_minio.requests) < 320


def test_keep_makes_clones_of_a_failed_jobs_tables(lake):
    said = run(lake, "echo half > {root}/db/s/a/f; exit 9", "--keep", status=9).stderr
    [kept] = [listed for listed in lake.ls() if listed.kind == "clone"]
    assert kept.name in said
    assert (contents(lake, kept.name), contents(lake, "db.s.a")) == (
        {"old": b"old", "f": b"half\n"},
        {"old": b"old"},
    )


@pytest.mark.parametrize("flags", [[], ["--merge"]])
@pytest.mark.parametrize(
    "overwrite", ["rm a/*; echo {} > a/part-{}", "rm -r a; mkdir a; echo {} > a/part-{}", "echo {} > a/old"]
)
def test_two_overwrites_never_both_land(lake, flags, overwrite):
    with paused_run(lake, overwrite.replace("{}", "loser") + "; echo > b/too", *flags) as loser:
        run(lake, "cd {root}/db/s; " + overwrite.replace("{}", "winner"), *flags)
    assert loser.returncode == 3
    assert list(contents(lake, "db.s.a").values()) == [b"winner\n"]
    assert contents(lake, "db.s.b") == {"old": b"old"}
    kept = [listed.name for listed in lake.ls() if listed.kind == "clone"]
    assert len(kept) == 2 and all(name in loser.complaint for name in kept)
    assert list(contents(lake, kept[0]).values()) == [b"loser\n"]


def test_two_appends_both_land_only_with_merge(lake):
    for number, (flags, status) in enumerate([(["--merge"], 0), ([], 3)]):
        with paused_run(lake, f"mkdir -p a/d; echo > a/d/second{number}", *flags) as second:
            run(lake, f"mkdir -p {{root}}/db/s/a/d; echo > {{root}}/db/s/a/d/first{number}")
        assert second.returncode == status
    assert set(contents(lake, "db.s.a")) == {"old", "d/first0", "d/second0", "d/first1"}
    [kept] = [listed.name for listed in lake.ls() if listed.kind == "clone"]
    lake.publish(kept, merge=True)
    assert "d/second1" in contents(lake, "db.s.a")


def test_other_ways_to_change_the_volume_are_refused_inside(lake):
    inside = f"{CLONEFS} --volume {lake.directory}"
    for nested in ("drop db.s.a", "run true", f"mount {lake.directory}-mnt"):
        assert "inside `clonefs run`" in run(lake, f"{inside} {nested}", status=1).stderr
    assert "db.s.a" in run(lake, f"{inside} ls").stdout
    assert "no command 'absent'" in command(lake, "run", "absent", status=1).stderr


def test_a_signal_reaches_the_command(lake):
    trap = "trap 'echo caught > a/f; exit 0' TERM"
    with paused_run(lake, trap, afterwards="while :; do sleep 0.05; done") as job:
        job.terminate()
    assert (job.returncode, contents(lake, "db.s.a")["f"]) == (0, b"caught\n")


def test_the_terminal_and_one_ctrl_c_reach_the_command(lake):
    script = """
import signal, time
caught = []
signal.signal(signal.SIGINT, lambda *_: caught.append(1))
input("ready")
time.sleep(0.5)
print("caught", len(caught), open("/dev/tty", "rb").isatty())
"""
    ours, theirs = pty.openpty()
    words = ["setsid", "-c", CLONEFS, "--volume", lake.directory, "run", sys.executable, "-c", script]
    with (
        subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as job,
        open(ours, "r+b", 0) as terminal,
    ):
        said = b""
        while b"ready" not in said:
            said += terminal.read(999)
        terminal.write(b"\x03\n")
        while not said.endswith((b"True\r\n", b"False\r\n")):
            said += terminal.read(999)
        job.wait()
    os.close(theirs)
    assert (job.returncode, said.split()[-3:]) == (0, [b"caught", b"1", b"True"])


def test_a_user_who_is_not_root_mounts_and_runs(as_ordinary_user):
    said = as_ordinary_user(
        """
        $CLONEFS init && $CLONEFS mount mnt && trap '$CLONEFS umount $HOME/mnt' EXIT
        mkdir -p mnt/db/s/t
        (cd mnt/db/s/t; $CLONEFS run -- sh -c 'echo > lost; exit 1' || $CLONEFS run -- sh -c 'id -u > f')
        ls mnt/db/s/t; test $(cat mnt/db/s/t/f) = $(id -u) -a $(id -u) != 0
        """
    )
    assert said.splitlines()[-1] == "f" and "lost" not in said
