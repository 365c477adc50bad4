"""When a mount makes versions, and the `@` paths that show them."""

import errno
import os
import shutil
from datetime import UTC, datetime

from lakes import contents, eventually, fails_with, files_under, parquet, shell, write_files


def kinds(lake, name):
    return [version.kind for version in reversed(lake.log(name))]


def test_a_quiet_table_gets_a_version_and_one_with_an_open_file_does_not(lake, mnt, table):
    (mnt / "db/s/busy").mkdir()
    with open(mnt / "db/s/busy/f", "wb"):
        write_files(table, {"a": b"1", "b": b"2"})
        assert eventually(lambda: kinds(lake, "db.s.t")) == ["auto"]
        assert kinds(lake, "db.s.busy") == []
    assert files_under(mnt / "db/s/t@v1") == {"a": b"1", "b": b"2"}


def test_the_end_of_a_mount_makes_a_version_that_is_in_the_journal(lake, mount_volume):
    mounted = mount_volume(lake)
    write_files(mounted.path / "db/s/t", {"f": b"x"})
    mounted.umount()
    assert kinds(lake, "db.s.t") == ["auto"]
    assert lake.status().journal_backlog == 0


def test_what_one_process_wrote_is_a_version_before_another_overwrites_it(lake, table):
    for text in ("one", "two"):
        (table / "f").write_text(text)
    shell("printf three > f", cwd=table)
    assert kinds(lake, "db.s.t") == ["auto"]
    assert contents(lake, "db.s.t@v1") == {"f": b"two"}


def test_versions_open_by_number_tag_and_instant_and_are_never_listed(lake, mnt, orders, orders_path):
    first = files_under(orders_path)
    lake.tag(orders.name, "q1-close")
    before = datetime.now(UTC)
    (orders_path / "new").write_bytes(b"x")
    after = datetime.now(UTC)
    for suffix in ("v1", "latest", "q1-close", f"{before:%Y%m%dT%H%M%S.%f}Z"):
        assert files_under(mnt / f"prod/silver/orders@{suffix}") == first
    assert files_under(mnt / f"prod/silver/orders@{after:%Y%m%dT%H%M%S.%f}Z") == first | {"new": b"x"}
    for suffix in ("v9", "v0", "nothing", "2020-01-01", "2199-01-01", "", "-"):
        assert not (mnt / f"prod/silver/orders@{suffix}").exists()
    assert os.listdir(mnt / "prod/silver") == ["orders"]


def test_latest_passes_over_a_job_that_is_half_done(lake, mnt, orders, orders_path):
    whole = files_under(orders_path)
    for path, data in {"_temporary/0/part": parquet(id=[1]), "cut.parquet": parquet(id=[1])[:40]}.items():
        write_files(orders_path, {path: data})
        assert "partial" in lake.clone(orders.name, "dev.me.c", replace=True).notes[0]
        assert kinds(lake, orders.name)[-1] == "partial"
        assert files_under(mnt / "prod/silver/orders@latest") == whole
        assert [waiting.table for waiting in lake.status().waiting] == [orders.name]
        (orders_path / path).unlink()
    lake.commit(orders.name)
    assert lake.status().waiting == []


def test_rm_r_is_a_drop_that_undrop_takes_back_whole(lake, table):
    files = {f"day={day}/f{n}": parquet(a=[day, n]) for day in range(3) for n in range(3)}
    write_files(table, files)
    shell("rm -r $T", T=table)
    assert [listed.name for listed in lake.ls(dropped=True)] == ["db.s.t"]
    lake.undrop("db.s.t")
    assert files_under(table) == files


def test_a_table_that_takes_a_removed_name_continues_it(lake, mnt, orders, orders_path):
    lake.set(orders.name, retention="30d")
    orders_path.chmod(0o750)
    first = files_under(orders_path)
    shutil.rmtree(orders_path)
    write_files(orders_path, {"second": parquet(id=[2])})
    write_files(mnt / "prod/silver/aside", {"third": parquet(id=[3])})
    shell("rm -r orders && mv aside orders", cwd=orders_path.parent)
    (orders_path / "fourth").write_bytes(b"4")
    assert (
        files_under(orders_path) == contents(lake, orders.name) == {"third": parquet(id=[3]), "fourth": b"4"}
    )
    assert files_under(mnt / "prod/silver/orders@v1") == first
    assert {"second": parquet(id=[2])} in [
        contents(lake, f"{orders.name}@v{v.version}") for v in orders.log()
    ]
    assert (orders.describe().retention_seconds, orders_path.stat().st_mode & 0o777) == (30 * 86_400, 0o750)


def test_rm_r_of_a_protected_table_puts_it_back(lake, orders, orders_path):
    lake.set(orders.name, protected=True)
    whole = files_under(orders_path)
    with fails_with(errno.EPERM):
        shutil.rmtree(orders_path)
    assert files_under(orders_path) == whole


def test_mv_takes_the_history_along(lake, mnt, orders_path):
    (mnt / "prod/silver").rename(mnt / "prod/gold")
    (mnt / "prod/gold/orders").rename(mnt / "prod/gold/sales")
    assert files_under(mnt / "prod/gold/sales@v1") == files_under(mnt / "prod/gold/sales") != {}
    assert [listed.name for listed in lake.ls()] == ["prod.gold.sales"]
