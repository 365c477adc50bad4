import fsspec
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from lakes import contents, import_files, put, write_files

from clonefs.files.workspace import kept_files
from clonefs.tables import paths

OLD = {"d/a": b"old a", "d/b": b"old b", "next/a": b"next a"}


def everything(lake):
    return fsspec.filesystem("clonefs", volume=lake).find("", withdirs=True, detail=True)


def test_files_land_as_one_version_of_each_table(lake, fs):
    with fs.transaction:
        fs.pipe({"db/s/t/a": b"1", "db/s/t/b": b"2", "db/s/other/c": b"3"})
        assert fs.find("db") == []
    assert contents(lake, "db.s.t@v1") == {"a": b"1", "b": b"2"}
    assert lake.log("db.s.t")[0].transaction == lake.log("db.s.other")[0].transaction


def overwrite_a_directory(fs, local):
    fs.rm("db/s/t/d", recursive=True)
    fs.put(str(local), "db/s/t/d", recursive=True)
    return {"d/new": b"new", "next/a": b"next a"}


def overwrite_the_table(fs, local):
    fs.rm("db/s/t", recursive=True)
    fs.pipe_file("db/s/t/d/a", b"new", mode="create")
    return {"d/a": b"new"}


def move_into_place(fs, local):
    fs.rm("db/s/t/d", recursive=True)
    fs.mv("db/s/t/next", "db/s/t/d")
    assert fs.cat("db/s/t/d/*") == {"db/s/t/d/a": b"next a"}
    return {"d/a": b"next a"}


def move_a_new_table_into_place(fs, local):
    fs.pipe("db/s/aside/a", b"new")
    fs.mv("db/s/t", "db/old/t")
    fs.mv("db/s/aside", "db/s/t")
    return {"a": b"new"}


def copy_then_append(fs, local):
    fs.cp("db/s/t/d/a", "db/s/t/c")
    fs.mv("db/s/t/c", "db/s/t/e")
    with fs.open("db/s/t/e", "ab") as file:
        file.write(b"!")
    return OLD | {"e": b"old a!"}


def only_remove(fs, local):
    fs.rm("db/s/t/*/a")
    with pytest.raises(FileNotFoundError):
        fs.rm("db/s/t/d/a")
    return {"d/b": b"old b"}


@pytest.mark.parametrize(
    "job",
    [
        overwrite_a_directory,
        overwrite_the_table,
        move_into_place,
        move_a_new_table_into_place,
        copy_then_append,
        only_remove,
    ],
)
def test_every_change_waits_for_the_end_and_none_outlives_a_failure(lake, fs, tmp_path, job):
    import_files(lake, "db.s.t", OLD)
    local, before = write_files(tmp_path / "local", {"new": b"new"}), everything(lake)
    with pytest.raises(KeyError), fs.transaction:
        job(fs, local)
        raise KeyError
    assert everything(lake) == before == fs.find("", withdirs=True, detail=True)
    with fs.transaction:
        wanted = job(fs, local)
        assert everything(lake) == before
    assert contents(lake, "db.s.t") == contents(lake, "db.s.t@latest") == wanted
    assert [contents(lake, f"db.s.t@v{old.version}") for old in lake.log("db.s.t")[1:]] in ([], [OLD])


def test_a_clone_waits_too(lake, fs):
    import_files(lake, "db.s.t", OLD)
    with fs.transaction:
        fs.cp("db/s/t", "db/s/c", recursive=True)
        assert fs.cat("db/s/c/d/a") == b"old a" and len(lake.ls("db.s")) == 1
        fs.rm("db/s/c/d", recursive=True)
    assert contents(lake, "db.s.c@latest") == {"next/a": b"next a"}
    assert (lake.describe("db.s.c").base.name, contents(lake, "db.s.t")) == ("db.s.t", OLD)


def test_a_table_moved_in_the_transaction_is_cloned_as_it_would_be_outside(lake, fs):
    import_files(lake, "db.s.plain", OLD)
    import_files(lake, "db.s.shallow", {"_delta_log/0.json": b'{"add": {"path": "/lake/f"}}'})
    with fs.transaction:
        fs.mv(["db/s/plain", "db/s/shallow"], ["db/s/a", "db/s/b"])
        with pytest.raises(PermissionError, match="does not hold"):
            fs.cp("db/s/b", "db/s/c", recursive=True)
    with fs.transaction:
        fs.mv("db/s/a", "db/s/moved")
        fs.cp("db/s/moved", "db/s/c", recursive=True)
    assert contents(lake, "db.s.c") == OLD


def test_work_that_no_version_held_becomes_one_first(lake, fs):
    import_files(lake, "db.s.t", OLD)
    put(lake, "db.s.t", "d/c", b"unversioned")
    with fs.transaction:
        fs.rm("db/s/t/d", recursive=True)
    assert contents(lake, "db.s.t@v2") == OLD | {"d/c": b"unversioned"}


def test_if_a_step_no_longer_fits_nothing_lands_and_the_bytes_are_kept(lake, fs):
    import_files(lake, "db.s.t", OLD)
    with pytest.raises(FileNotFoundError, match="bytes are kept"), fs.transaction:
        fs.pipe("db/s/t/new", b"only copy")
        fs.mv("db/s/t/d/a", "db/s/t/d/c")
        fsspec.filesystem("clonefs", volume=lake).rm("db/s/t/d/a")
    assert set(contents(lake, "db.s.t")) == {"d/b", "next/a"}
    assert [kept.read_bytes() for kept in kept_files(lake.engine.staging)] == [b"only copy"]


@pytest.mark.parametrize("losing", [lambda fs: fs.open("db/s/t/a", "ab"), lambda fs: fs.transaction.start()])
def test_what_would_lose_an_earlier_write_is_refused(lake, fs, losing):
    with fs.transaction:
        fs.pipe("db/s/t/a", b"1")
        with pytest.raises(PermissionError):
            losing(fs)
    assert contents(lake, "db.s.t") == {"a": b"1"}


def test_overwriting_partitions_costs_each_the_same_however_many_there_are(lake, fs, monkeypatch):
    def write(value):
        rows = pa.table({"k": range(20), "v": [value] * 20})
        options = {"partitioning": ["k"], "partitioning_flavor": "hive", "format": "parquet"}
        ds.write_dataset(rows, "db/s/t", filesystem=fs, existing_data_behavior="delete_matching", **options)

    write(1)
    removals, remove = [], paths.remove
    monkeypatch.setattr(paths, "remove", lambda *args, **more: removals.append(1) or remove(*args, **more))
    with fs.transaction:
        write(2)
    assert 20 <= len(removals) <= 20 * 6
    assert lake.table("db.s.t@latest").to_pyarrow_dataset().to_table()["v"].to_pylist() == [2] * 20


@pytest.mark.parametrize(
    "step",
    [
        lambda fs: fs.mv("db/s/t/d/a", "db/s/t/moved"),
        lambda fs: fs.mv("db/s/t/d", "db/s/t/moved"),
        lambda fs: fs.mv("db/s/t/next/a", "db/s/t/d/a"),
        lambda fs: fs.cp("db/s/t/d/a", "db/s/t/copy"),
        lambda fs: fs.cp("db/s/t", "db/s/copy", recursive=True),
        lambda fs: fs.rm("db/s/t/d", recursive=True),
        lambda fs: fs.rm_file("db/s/t/d/a"),
    ],
)
def test_no_step_acts_on_the_old_bytes_of_a_file_that_has_been_written(lake, fs, step):
    import_files(lake, "db.s.t", OLD)
    with pytest.raises(PermissionError, match="has written db/s/t/d/a"), fs.transaction:
        fs.pipe("db/s/t/d/a", b"new")
        step(fs)
    assert contents(lake, "db.s.t") == OLD
