"""Several hosts on one PostgreSQL catalog."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import chaos
import pytest
from lakes import command, eventually
from local_servers import Minio, Postgres

import clonefs


@pytest.mark.timeout(420)
def test_three_mounts_lose_nothing_while_everything_is_killed_and_paused(tmp_path):
    # Servers of its own, since it restarts them.
    with Postgres() as postgres, Minio() as minio:
        tally = chaos.run(tmp_path, postgres, minio, seconds=60, seed=1)
    happened = {name for name, count in tally.items() if count}
    assert happened >= {"daemons killed", "daemons paused", "PostgreSQL restarts", "S3 restarts"}
    assert happened >= {"write", "read_own", "read_any", "clone", "drop", "collect"}


@pytest.mark.xdist_group("minio")
def test_hosts_see_each_others_files_and_one_wins_each_name(make_volume, mount_volume, tmp_path):
    lake = make_volume(store="minio", catalog="postgres")
    with clonefs.init(tmp_path / "second", catalog=lake.engine.config.catalog) as second:
        here, there = (mount_volume(volume).path / "db/s/t" for volume in (lake, second))
    here.mkdir(parents=True)

    delays = []
    for data in (b"new", b"longer", b"LONGER", b"less", b"least"):
        (here / "file").write_bytes(data)
        closed = time.monotonic()
        eventually(lambda: (there / "file").exists() and (there / "file").read_bytes() == data)  # noqa: B023
        delays.append(time.monotonic() - closed)
    assert statistics.median(delays) < 1

    together = Barrier(2)

    def claim(table, mine, name):
        together.wait()
        try:
            if name.startswith("link"):
                os.link(table / mine, table / name)
            else:
                with open(table / name, "x") as file:
                    file.write(mine)
        except FileExistsError:
            return None
        return mine

    for table, mine in ((here, "here"), (there, "there")):
        (table / mine).write_text(mine)
    with ThreadPoolExecutor(2) as pool:
        for name in (f"{kind}{round}" for kind in ("link", "create") for round in range(8)):
            [winner] = filter(None, pool.map(claim, (here, there), ("here", "there"), (name, name)))
            eventually(lambda: (here / name).read_text() == (there / name).read_text() == winner)  # noqa: B023


def test_a_mounted_volume_is_neither_moved_nor_replaced(lake, mnt, postgres):
    assert "Unmount it" in command(lake, "migrate", "--catalog", postgres.new_database(), status=1).stderr
    assert "is mounted" in command(lake, "recover", "--take-over", status=1).stderr
    (mnt / "still-writable").mkdir()
