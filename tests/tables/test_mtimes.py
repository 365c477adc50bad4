"""A changed file looks changed (rule 10), whichever command changes it."""

import os
import time

import fsspec
import pytest
from lakes import contents, import_files, parquet, put

from clonefs.tables import reading

TABLE = "db.s.t"


def mtimes(lake, name):
    with reading.open_table(lake.engine, lake.resolve(name)) as table:
        return {"/".join(file.path): file.entry.attributes.mtime for file in table.walk()}


def write(lake, data):
    fsspec.filesystem("clonefs", volume=lake).pipe("db/s/t/f", data)


@pytest.mark.parametrize(
    "change",
    [
        lambda lake: lake.cp("clonefs://db/s/t/_other", "clonefs://db/s/t/f"),
        lambda lake: write(lake, parquet(id=[3, 4])),
        lambda lake: lake.sql(f"UPDATE {TABLE} SET id = 5 WHERE id = 1"),
        lambda lake: lake.purge(TABLE, where="id = 1"),
    ],
    ids=["cp", "fsspec", "sql", "purge"],
)
def test_other_bytes_at_a_path_show_a_later_time_in_a_table_and_its_clone(lake, change):
    import_files(lake, TABLE, {"f": parquet(id=[1, 2]), "_other": parquet(id=[3, 4])})
    names = [TABLE, lake.clone(TABLE, "db.s.clone").name]
    put(lake, names[1], "_own", b"so that the heads differ")
    before = {name: (contents(lake, name), mtimes(lake, name)) for name in names}
    change(lake)
    assert contents(lake, TABLE) != before[TABLE][0]
    for name, (files, times) in before.items():
        for path, data in contents(lake, name).items():
            assert files.get(path, data) == data or mtimes(lake, name)[path] > times[path]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_deep_clone_keeps_every_mtime(lake, orders, make_volume, elsewhere):
    target = make_volume("far") if elsewhere else lake
    lake.clone(orders.name, TABLE, to_volume=target)
    assert mtimes(target, TABLE) == mtimes(lake, orders.name)


def test_a_write_through_a_mount_waits_for_the_kernels_coarse_clock(mnt):
    (mnt / "db/s/t").mkdir(parents=True)
    (file := mnt / "db/s/t/f").write_text("0")
    for number in range(10):
        # As a command's time may be: it has a finer clock than the one that stamps writes.
        os.utime(file, ns=(ahead := time.time_ns() + 12_000_000, ahead))
        file.write_text(str(number))
        assert file.stat().st_mtime_ns > ahead
