"""A mount shows what others change, and an open file keeps its bytes (rule 7)."""

import os
import threading

import pytest
from lakes import command, contents, eventually, files_under, import_files, stored_objects


def drop_pages(file):
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_a_command_shows_in_the_mount_when_it_returns(lake, mnt):
    for number in range(1, 8):
        files = {"same": b"same", "d/grows": b"x" * number, f"d/only{number}": b"y", "flips": bytes([number])}
        import_files(lake, "db.s.t", files, replace=True)
        assert files_under(mnt / "db/s/t") == files_under(mnt / "db/s/t@latest") == files
    lake.rename("db.s.t", "db.s.u")
    assert os.listdir(mnt / "db/s") == ["u"]
    assert not (mnt / "db/s/t").exists() and not (mnt / "db/s/t@latest").exists()
    lake.restore("db.s.u@v1")
    assert files_under(mnt / "db/s/u") == contents(lake, "db.s.u@v1")
    lake.drop("db", recursive=True)
    assert os.listdir(mnt) == []
    lake.undrop("db")
    assert files_under(mnt / "db/s/u") == contents(lake, "db.s.u@v1")


def test_one_mount_follows_another(any_lake, mount_volume):
    here, there = (mount_volume(any_lake).path / "db/s/t" for _ in range(2))
    (here / "d").mkdir(parents=True)
    steps = [
        lambda: (here / "d/f").write_bytes(b"first"),
        lambda: (here / "d/f").write_bytes(b"other"),
        lambda: os.truncate(here / "d/f", 2),
        lambda: (here / "d").rename(here / "e"),
        lambda: (here / "e/f").chmod(0o600),
        lambda: os.utime(here / "e/f", (5, 5)),
        lambda: (here / "e/f").unlink(),
    ]

    def state(top):
        try:
            shown = {p.relative_to(top): (p.stat().st_mode, p.stat().st_mtime_ns) for p in top.rglob("*")}
            return shown, files_under(top)
        except FileNotFoundError:
            return None

    for step in steps:
        step()
        eventually(lambda: state(there) == state(here))


@pytest.mark.parametrize("store", ["directory", "minio"])
def test_an_open_file_keeps_its_bytes_through_overwrite_drop_and_gc(make_volume, mount_volume, store):
    lake = make_volume(store=store, retention="0s")
    old = os.urandom(3_000_000)
    import_files(lake, "db.s.t", {"f": old})
    path = mount_volume(lake).path / "db/s/t/f"
    with open(path, "rb", buffering=0) as file:
        path.write_bytes(b"new")
        assert path.read_bytes() == b"new"
        command(lake, "drop", "db.s.t")
        command(lake, "gc")
        assert list(stored_objects(lake).values()) == [len(old)]
        drop_pages(file)
        assert file.read() == old
        assert os.fstat(file.fileno()).st_size == len(old)
    eventually(lambda: lake.gc() and stored_objects(lake) == {})


def test_a_version_that_was_read_is_collected_once_it_is_no_longer_used(make_volume, mount_volume):
    lake = make_volume(retention="0s")
    import_files(lake, "db.s.t", {"f": b"one", "g": b"two"})
    version = mount_volume(lake).path / "db/s/t@v1"
    inside = os.open(version, os.O_RDONLY)
    lake.drop("db.s.t")
    lake.gc()
    with open("g", "rb", opener=lambda name, flags: os.open(name, flags, dir_fd=inside)) as file:
        assert file.read() == b"two"
    os.close(inside)
    eventually(lambda: lake.gc() and stored_objects(lake) == {})


@pytest.mark.parametrize("way", ["truncating", "renaming", "from outside"])
def test_a_reader_beside_an_overwriting_loop_gets_no_error_and_no_mixture(lake, table, way):
    (table / "f").write_bytes(bytes(300_000))
    done, wrong = threading.Event(), []

    def keep_reading():
        while not done.is_set():
            try:
                data = (table / "f").read_bytes()
                # As on a local disk, a reader that comes during a truncating write sees it under way.
                if way != "truncating" and (len(data), len(set(data))) != (300_000, 1):
                    wrong.append((len(data), set(data)))
            except OSError as error:
                wrong.append(error)

    reader = threading.Thread(target=keep_reading)
    reader.start()
    try:
        for number in range(1, 40):
            data = bytes([number]) * 300_000
            if way == "from outside":
                import_files(lake, "db.s.t", {"f": data}, replace=True)
            elif way == "renaming":
                (table / "next").write_bytes(data)
                (table / "next").rename(table / "f")
            else:
                (table / "f").write_bytes(data)
    finally:
        done.set()
        reader.join()
    assert wrong == []


def test_the_last_close_wins_over_a_change_from_outside(lake, table):
    (table / "f").write_bytes(b"first")
    with open(table / "f", "ab") as file:
        import_files(lake, "db.s.t", {"f": b"outside", "g": b"g"}, replace=True)
        file.write(b" and more")
    assert files_under(table) == contents(lake, "db.s.t") == {"f": b"first and more", "g": b"g"}
    with open(table / "f", "ab"):
        import_files(lake, "db.s.t", {"f": b"outside"}, replace=True)
    eventually(lambda: files_under(table) == {"f": b"outside"})
