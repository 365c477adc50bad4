import errno
import os
import shutil
import subprocess
import sys

import duckdb
import fsspec
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from lakes import contents, eventually, files_under, parquet, stored_objects

import clonefs
from clonefs.errors import StoreError
from clonefs.files.staging import StagedFile
from clonefs.files.workspace import kept_files

ORDERS = "prod/silver/orders"
FIRST = f"{ORDERS}/day=2026-03-01/part-0.parquet"


def kinds(lake, name="db.s.t"):
    return [version.kind for version in reversed(lake.log(name))]


def in_another_process(lake, script):
    start = f"import fsspec, os; fs = fsspec.filesystem('clonefs', volume={str(lake.directory)!r})"
    done = subprocess.run([sys.executable, "-c", f"{start}\n{script}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_every_engine_writes(any_lake):
    fs, rows = fsspec.filesystem("clonefs", volume=any_lake), pa.table({"id": [1, 2], "k": ["a", "b"]})
    connection = duckdb.connect()
    connection.register_filesystem(fs)
    for _ in range(2):
        rows.to_pandas().to_parquet("clonefs://db/s/pandas/a.parquet", storage_options={"volume": any_lake})
        ds.write_dataset(
            rows,
            "db/s/arrow",
            filesystem=fs,
            format="parquet",
            partitioning=["k"],
            partitioning_flavor="hive",
            existing_data_behavior="delete_matching",
        )
        connection.sql("copy rows to 'clonefs://db/s/duckdb/a.parquet'")
        connection.sql(
            "copy rows to 'clonefs://db/s/parts' (format parquet, partition_by k, overwrite_or_ignore)"
        )
        with fs.open("db/s/polars/a.parquet", "wb") as file:
            pl.from_arrow(rows).write_parquet(file)
    fs.make_versions()
    for table in ("pandas", "arrow", "duckdb", "parts", "polars"):
        assert (
            any_lake.table(f"db.s.{table}@latest").to_pyarrow_dataset().to_table().to_pylist()
            == rows.to_pylist()
        )


def test_a_file_shows_at_close_and_is_then_in_the_store(s3_lake):
    fs, data = fsspec.filesystem("clonefs", volume=s3_lake), os.urandom(3 << 20)
    fs.pipe("db/s/t/a", b"old")
    with fs.open("db/s/t/a", "wb") as file:
        for piece in (data[:10], data[10:-10], data[-10:]):
            file.write(piece)
        file.flush()
        assert fs.cat("db/s/t/a") == b"old"
    with fs.open("db/s/t/a", "a") as file:
        file.write("more")
    fs.touch("db/s/t/deep/er/empty")
    fs.make_versions()
    assert contents(s3_lake, "db.s.t") == {"a": data + b"more", "deep/er/empty": b""}


def test_a_write_that_fails_or_is_abandoned_leaves_the_old_file(lake, fs, monkeypatch):
    fs.pipe("db/s/t/a", b"old")
    with pytest.raises(KeyError), fs.open("db/s/t/a", "wb") as file:
        file.write(b"half")
        raise KeyError
    fs.open("db/s/t/a", "wb").write(b"PAR1 and no footer")

    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = fs.open("db/s/t/a", "wb")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(StagedFile, "write", disk_full)
        file.write(bytes(2 << 20))
    file.write(b"the rest")
    with pytest.raises(OSError, match="No space"):
        file.close()
    in_another_process(lake, "file = fs.open('db/s/t/a', 'wb'); file.write(b'never closed')")
    assert contents(lake, "db.s.t") == {"a": b"old"}
    assert not files_under(lake.engine.staging)


def test_a_failed_upload_fails_close_and_keeps_the_bytes(lake, fs, monkeypatch):
    def refuse(*_):
        raise StoreError("the store is down.")

    fs.pipe("db/s/t/a", b"old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="store is down") as failure:
        patch.setattr(lake.engine.store, "put", refuse)
        fs.pipe("db/s/t/a", b"only copy")
    [kept] = kept_files(lake.engine.staging)
    assert str(kept) in str(failure.value) and kept.read_bytes() == b"only copy"
    assert fs.cat("db/s/t/a") == b"old"


def test_only_one_exclusive_create_wins(fs):
    first, second = fs.open("db/s/t/a", "xb"), fs.open("db/s/t/a", "xb")
    first.write(b"1"), second.write(b"2")
    first.close()
    with pytest.raises(FileExistsError):
        second.close()
    assert fs.cat("db/s/t/a") == b"1"


def test_a_job_becomes_one_version_once_it_is_quiet_and_no_file_is_open(lake, fs):
    fs.pipe("db/s/t/a", parquet(id=[1]))
    fs.pipe("db/s/other/a", parquet(id=[1]))
    with fs.open("db/s/t/b", "wb") as file:
        lake.clock.advance(seconds=6)
        eventually(lambda: kinds(lake, "db.s.other"))
        assert kinds(lake) == []
        file.write(parquet(id=[2]))
    lake.clock.advance(seconds=6)
    assert eventually(lambda: kinds(lake)) == ["auto"]
    assert set(contents(lake, "db.s.t@v1")) == {"a", "b"}


def test_an_exit_makes_a_version_that_outlives_the_catalog(lake, tmp_path):
    in_another_process(lake, "fs.pipe('db/s/t/a', b'1'); fs.pipe('db/s/t/b', b'2')")
    shutil.copytree(lake.directory / "store", tmp_path / "store")
    clonefs.recover(tmp_path / "recovered", store=tmp_path / "store", take_over=True)
    with clonefs.open(tmp_path / "recovered") as recovered:
        assert kinds(recovered) == ["auto"]
        assert contents(recovered, "db.s.t") == {"a": b"1", "b": b"2"}


def test_the_work_of_a_forked_worker_becomes_a_version_when_a_reader_asks(lake, fs):
    in_another_process(lake, "if not os.fork(): fs.pipe('db/s/t/a', b'1'); os._exit(0)\nos.wait()")
    lake.clock.advance(seconds=6)
    assert fs.cat("db/s/t@latest/a") == b"1"


@pytest.mark.parametrize(
    "destroy",
    [
        lambda fs: fs.pipe("db/s/t/d/a", b"mine"),
        lambda fs: fs.rm("db/s/t/d/a"),
        lambda fs: fs.rm("db/s/t/d", recursive=True),
        lambda fs: fs.cp("db/s/mine/a", "db/s/t/d/a"),
        lambda fs: fs.mv("db/s/mine/a", "db/s/t/d/a"),
    ],
)
def test_another_process_s_work_becomes_a_version_before_it_is_destroyed(lake, fs, destroy):
    fs.pipe("db/s/mine/a", b"mine")
    in_another_process(lake, "fs.pipe('db/s/t/d/a', b'theirs'); os._exit(0)")
    destroy(fs)
    assert kinds(lake) == ["auto"]
    assert contents(lake, "db.s.t@v1") == {"d/a": b"theirs"}


def test_a_changed_file_looks_changed_even_to_duckdb_s_cache(fs):
    connection = duckdb.connect()
    connection.register_filesystem(fs)
    looks = set()
    for value in range(1, 5):
        fs.pipe("db/s/t/a.parquet", parquet(id=[value]))
        looks.add((fs.size("db/s/t/a.parquet"), fs.modified("db/s/t/a.parquet")))
        assert connection.sql("from 'clonefs://db/s/t/a.parquet'").fetchall() == [(value,)]
    assert len(looks) == 4 and len({size for size, _ in looks}) == 1


def test_copies_share_their_data_and_a_table_s_copy_is_a_clone(lake, orders, orders_directory, fs):
    files, before = files_under(orders_directory), stored_objects(lake)
    fs.cp(ORDERS, "dev/me/orders", recursive=True)
    fs.cp(f"{ORDERS}@v1/day=2026-03-01", "dev/me/part/day=1", recursive=True)
    fs.cp(FIRST, "dev/me/part/day=2/")
    assert lake.describe("dev.me.orders").base.name == orders.name
    assert contents(lake, "dev.me.orders") == files
    assert contents(lake, "dev.me.part") == dict.fromkeys(
        ("day=1/part-0.parquet", "day=2/part-0.parquet"), fs.cat(FIRST)
    )
    assert stored_objects(lake) == before


def test_a_moved_table_takes_its_history_along(lake, orders, fs):
    data = fs.cat(FIRST)
    fs.mv(f"{ORDERS}/day=2026-03-0[12]", f"{ORDERS}/old/")
    fs.mv(ORDERS, "prod/gold/moved")
    assert fs.ls("prod/gold/moved/old", detail=False) == [
        f"prod/gold/moved/old/day=2026-03-0{n}" for n in (1, 2)
    ]
    assert fs.cat("prod/gold/moved@v1/day=2026-03-01/part-0.parquet") == data
    assert not fs.exists(ORDERS)


def test_a_removed_table_can_be_undropped_and_one_written_anew_continues_its_history(lake, orders, fs):
    fs.pipe(f"{ORDERS}/unversioned", b"1")
    whole = contents(lake, orders.name)
    fs.rm("prod", recursive=True)
    assert fs.ls("") == []
    lake.undrop("prod")
    assert contents(lake, orders.name) == whole
    fs.rm(ORDERS, recursive=True)
    fs.pipe(f"{ORDERS}/new", parquet(id=[1]))
    assert set(contents(lake, orders.name)) == {"new"}
    assert contents(lake, f"{orders.name}@v2") == whole


def test_a_name_that_looks_like_a_pattern_removes_only_itself(lake, fs):
    for name in ("k=[a]", "k=a"):
        fs.pipe_file(f"db/s/t/{name}/f", b"1")
    fs.rm("db/s/t/k=[a]", recursive=True)
    assert set(contents(lake, "db.s.t")) == {"k=a/f"}


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda fs: fs.open("prod/silver/file.parquet", "wb"), errno.EPERM),
        (lambda fs: fs.open(f"{ORDERS}@v1/a", "wb"), errno.EROFS),
        (lambda fs: fs.open(f"{ORDERS}@delta/a", "wb"), errno.EROFS),
        (lambda fs: fs.open("prod/silver/frozen/a", "wb"), errno.EROFS),
        (lambda fs: fs.open(f"{ORDERS}/day=2026-03-01", "wb"), errno.EISDIR),
        (lambda fs: fs.open(f"{ORDERS}/../a", "wb"), errno.EINVAL),
        (lambda fs: fs.open(f"{ORDERS}/{'n' * 256}", "wb"), errno.ENAMETOOLONG),
        (lambda fs: fs.open("a.b/s/t/a", "wb"), errno.EINVAL),
        (lambda fs: fs.open(ORDERS), errno.EISDIR),
        (lambda fs: fs.pipe(f"{FIRST}/a", b"1"), errno.ENOTDIR),
        (lambda fs: fs.mkdir(ORDERS), errno.EEXIST),
        (lambda fs: fs.mkdir("new/s", create_parents=False), errno.ENOENT),
        (lambda fs: fs.rmdir(f"{ORDERS}/day=2026-03-01"), errno.ENOTEMPTY),
        (lambda fs: fs.rm([FIRST, f"{ORDERS}/missing"]), errno.ENOENT),
        (lambda fs: fs.rm(f"{ORDERS}@v1", recursive=True), errno.EROFS),
        (lambda fs: fs.rm("prod", recursive=True), errno.EPERM),
        (lambda fs: fs.rm("", recursive=True), errno.EPERM),
        (lambda fs: fs.mv(f"{ORDERS}/day=2026-03-01", "prod/silver/day"), errno.EXDEV),
        (lambda fs: fs.cp(FIRST, f"{ORDERS}@v1/a"), errno.EROFS),
    ],
)
def test_what_cannot_be_done_is_the_usual_oserror_and_changes_nothing(lake, orders, fs, call, code):
    lake.clone(orders.name, "prod.silver.frozen", read_only=True)
    lake.set(orders.name, protected=True)
    before = fs.find("", withdirs=True, detail=True)
    with pytest.raises(OSError) as failure:
        call(fs)
    assert failure.value.errno == code
    assert fs.find("", withdirs=True, detail=True) == before


def test_writes_are_refused_inside_run(lake, orders, fs, monkeypatch):
    monkeypatch.setenv("CLONEFS_RUN", lake.engine.config.id)
    with pytest.raises(PermissionError, match="inside `clonefs run`"):
        fs.open(FIRST, "wb")


def test_a_mount_shows_a_write_when_close_returns(fs, mnt):
    fs.pipe("db/s/t/a", b"old")
    assert (mnt / "db/s/t/a").read_bytes() == b"old"
    fs.pipe("db/s/t/a", b"new")
    assert (mnt / "db/s/t/a").read_bytes() == b"new"
    fs.rm("db/s/t/a")
    assert not (mnt / "db/s/t/a").exists()
