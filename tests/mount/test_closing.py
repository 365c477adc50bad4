"""What `close` promises (rule 2), and that a changed file looks changed (rule 10)."""

import errno
import math
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from faulty_proxy import Fault
from lakes import command, contents, eventually, fails_with, files_under, parquet, write_files


def test_a_closed_file_is_in_the_store_and_the_catalog(lake, table):
    (table / "f").write_bytes(b"closed")
    assert contents(lake, "db.s.t") == {"f": b"closed"}


def test_a_parquet_file_without_its_footer_waits_for_the_last_close(lake, table):
    old, new = parquet(a=[1]), parquet(a=[2, 3])
    (table / "f").write_bytes(old)
    with open(table / "f", "wb", buffering=0) as file:
        for piece in (b"", new[:30]):
            file.write(piece)
            os.close(os.dup(file.fileno()))
            assert contents(lake, "db.s.t") == {"f": old}
        file.write(new[30:])
    assert contents(lake, "db.s.t") == {"f": new}


def test_fsync_stores_even_an_unfinished_file(lake, table):
    with open(table / "f", "wb", buffering=0) as file:
        file.write(b"PAR1 and so on")
        os.fsync(file.fileno())
        assert contents(lake, "db.s.t") == {"f": b"PAR1 and so on"}


def test_a_command_sees_an_empty_file_that_was_just_closed(lake, table):
    for count in range(1, 30):
        (table / f"f{count}").write_bytes(b"")
        assert lake.describe("db.s.t").files == count


def test_of_two_mounts_that_claim_a_name_one_wins(lake, table, mount_volume):
    other = mount_volume(lake).path / "db/s/t"
    (table / "source").write_bytes(b"x")
    claims = [
        lambda path: path.touch(exist_ok=False),
        Path.mkdir,
        lambda p: os.link(p.with_name("source"), p),
    ]
    for number, claim in enumerate(claims * 5):
        won, start = [], threading.Barrier(2)

        def race(path, claim=claim, won=won, start=start):
            start.wait()
            with suppress(FileExistsError):
                claim(path)
                won.append(path)

        racers = [threading.Thread(target=race, args=[top / f"n{number}"]) for top in (table, other)]
        [racer.start() for racer in racers]
        [racer.join() for racer in racers]
        assert len(won) == 1


@pytest.mark.parametrize("store", ["directory", "minio"])
def test_killing_the_daemon_loses_no_closed_file(make_volume, mount_volume, store):
    lake = make_volume(store=store)
    first = mount_volume(lake)
    (table := first.path / "db/s/t").mkdir(parents=True)
    closed = {"old": parquet(a=[1])}
    (table / "old").write_bytes(closed["old"])
    half = os.open(table / "old", os.O_WRONLY | os.O_TRUNC)
    os.write(half, b"PAR1" + bytes(3_000_000))

    def keep_writing():
        with suppress(OSError):
            while True:
                (table / (name := f"f{len(closed)}")).write_bytes(data := os.urandom(50_000))
                closed[name] = data

    writer = threading.Thread(target=keep_writing)
    writer.start()
    eventually(lambda: len(closed) > 20)
    first.kill()
    writer.join()
    with suppress(OSError):
        os.close(half)
    # The directory under the dead mount has no `db/s/t`, so nothing can have been written there.
    found = files_under(mount_volume(lake, path=first.path).path / "db/s/t")
    assert {name: found.get(name) for name in closed} == closed
    assert len(list((lake.directory / "staging").glob("work-*"))) == 1


def test_a_failed_upload_fails_close_and_keeps_both_files(faulty_minio, make_volume, mount_volume):
    lake = make_volume(store="faulty_minio")
    mounted = mount_volume(lake)
    (table := mounted.path / "db/s/t").mkdir(parents=True)
    (table / "f").write_bytes(b"old")
    faulty_minio.inject(Fault.DENIED, math.inf, "PUT", "/data/")
    with fails_with(errno.EIO):
        (table / "f").write_bytes(b"precious")
    faulty_minio.heal()
    assert (table / "f").stat().st_size == 3
    assert files_under(table) == {"f": b"old"}
    [kept] = lake.status().kept_files
    assert Path(kept).read_bytes() == b"precious"
    assert kept in command(lake, "status").stdout
    assert kept in mounted.umount(status=1).stderr


def test_a_file_whose_table_was_dropped_under_it_is_kept(lake, table):
    with fails_with(errno.EIO), open(table / "f", "wb") as file:
        file.write(b"precious")
        lake.drop("db.s.t")
    assert [Path(kept).read_bytes() for kept in lake.status().kept_files] == [b"precious"]


def test_a_file_whose_table_was_removed_and_made_again_under_it_is_kept(lake, table, mount_volume):
    elsewhere = mount_volume(lake).path / "db/s/t"
    with fails_with(errno.EIO), open(table / "f", "wb") as file:
        file.write(b"precious")
        elsewhere.rmdir()
        eventually(lambda: not table.exists())
        table.mkdir()
    assert [Path(kept).read_bytes() for kept in lake.status().kept_files] == [b"precious"]


def test_an_append_starts_from_what_another_mount_has_just_closed(lake, table, mount_volume):
    (table / "f").write_bytes(b"")
    for turn, directory in enumerate([mount_volume(lake).path / "db/s/t", table] * 5):
        with open(directory / "f", "a") as file:
            file.write(str(turn))
    assert contents(lake, "db.s.t") == {"f": b"0123456789"}


def test_a_file_that_is_open_for_writing_is_not_in_a_clone(lake, orders, orders_path):
    with open(orders_path / "new.parquet", "wb", buffering=0) as file:
        file.write(parquet(id=[1])[:-8])
        said = command(lake, "clone", orders.name, "dev.me.c").stderr
    assert "new.parquet in prod.silver.orders is open for writing" in said
    assert contents(lake, "dev.me.c") == contents(lake, f"{orders.name}@v1")


def test_new_bytes_never_show_the_size_and_mtime_of_older_ones(lake):
    # Under `run` closes return at once, so that many fit into one tick of the kernel's clock.
    script = """
import os, pathlib
(table := pathlib.Path(os.environ["CLONEFS_ROOT"], "db/s/t")).mkdir(parents=True)
seen = set()
for number in range(100):
    if number % 2:
        (table / "f").unlink()
    (table / "f").write_text(f"{number:03}")
    seen.add((table / "f").stat().st_mtime_ns)
print(len(seen))
"""
    assert command(lake, "run", "--", sys.executable, "-c", script).stdout == "100\n"


def test_a_clone_keeps_every_mtime(lake, mnt, orders, orders_path):
    lake.clone(orders.name, "dev.me.c")
    for file in orders_path.rglob("*"):
        assert (
            mnt / "dev/me/c" / file.relative_to(orders_path)
        ).stat().st_mtime_ns == file.stat().st_mtime_ns


@pytest.mark.parametrize("written", [b"", b"PAR1 half"])
def test_a_mount_that_is_ended_under_an_open_file_leaves_the_old_one(lake, mount_volume, written):
    mounted = mount_volume(lake)
    table = write_files(mounted.path / "db/s/t", {"f": b"old"})
    with suppress(OSError), open(table / "f", "wb", buffering=0) as file:
        file.write(written)
        # As a shell does when it redirects.
        os.close(os.dup(file.fileno()))
        os.kill(mounted.pid, signal.SIGTERM)
        eventually(lambda: not mounted.is_alive)
    assert contents(lake, "db.s.t") == {"f": b"old"}
    assert b"".join(Path(kept).read_bytes() for kept in lake.status().kept_files) == written
