import errno
import fcntl
import os
import stat
import subprocess
import sys

import pytest

from clonefs.errors import InvalidInput, NoSpace, StoreError
from clonefs.store.locate import open_store


@pytest.fixture
def store(tmp_path):
    return open_store(f"{tmp_path}/store/")


def files_under(path):
    return sorted(str(found.relative_to(path)) for found in path.rglob("*") if found.is_file())


@pytest.mark.parametrize(
    ("private", "modes"), [(True, [0o700, 0o700, 0o600]), (False, [0o755, 0o755, 0o644])]
)
def test_only_an_export_is_readable_by_others(tmp_path, private, modes):
    (tmp_path / "source").write_bytes(b"x")
    before = os.umask(0o022)
    try:
        open_store(f"{tmp_path}/s", private=private).put("a/b", tmp_path / "source")
    finally:
        os.umask(before)
    assert [stat.S_IMODE((tmp_path / path).stat().st_mode) for path in ("s", "s/a", "s/a/b")] == modes


def test_bytes_are_synced_before_the_name_and_the_name_before_returning(store, tmp_path, monkeypatch):
    final, synced = tmp_path / "store/data/key", []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, final.exists()))
    )
    store.put("data/key", b"x")
    expected = [(tmp_path, False), (tmp_path / "store", False), (final, False), (final.parent, True)]
    assert synced == [(path.stat().st_ino, named) for path, named in expected]


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_on_macos_the_drive_is_flushed_too_where_there_is_one(store, tmp_path, monkeypatch, failure):
    def flush(descriptor, command):
        flushed.append((os.fstat(descriptor).st_ino, command))
        if failure:
            raise OSError(failure, os.strerror(failure))

    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", flush)
    if failure == errno.EIO:
        with pytest.raises(StoreError):
            store.put("key", b"x")
    else:
        store.put("key", b"x")
        assert flushed[-2:] == [((tmp_path / path).stat().st_ino, 51) for path in ("store/key", "store")]


def test_emptying_takes_one_sync_and_spares_a_backup_of_hard_links(store, tmp_path, monkeypatch):
    store.put("journal/0", b"x")
    os.link(tmp_path / "store/journal/0", tmp_path / "backup")
    monkeypatch.setattr(os, "fsync", (synced := []).append)
    store.empty([f"journal/{number}" for number in range(5)])
    assert [listed.size for listed in store.list()] == [0] * 5
    assert (len(synced), (tmp_path / "backup").read_bytes()) == (1, b"x")


def test_a_full_disk_keeps_the_old_bytes_and_no_debris(store, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.put("key", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(NoSpace, match="store/key"):
        store.put("key", b"new")
    assert store.get("key") == b"old"
    assert files_under(tmp_path) == ["store/key"]


def test_a_killed_put_is_unlisted_and_can_be_aborted(store, tmp_path):
    store.put("data/other", b"x")
    killed = (
        "import os; from clonefs.store.locate import open_store; os.fsync = lambda _: os._exit(9);"
        f"open_store({store.url!r}).put('key', b'x')"
    )
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    assert [listed.key for listed in store.list()] == ["data/other"]
    store.abort_uploads("another")
    assert len(files_under(tmp_path)) == 2
    store.abort_uploads("key")
    assert files_under(tmp_path) == ["store/data/other"]


def test_a_folder_sorts_as_its_keys_do(store):
    every = ["a.b", "a/b", "a0", "x" * 255]
    for key in every:
        store.put(key, b"")
    assert [listed.key for listed in store.list()] == every


@pytest.mark.parametrize("key", ["../out", "/etc/out", "a//b", "dir/", "", "a\0"])
def test_a_key_cannot_leave_the_directory(store, key):
    with pytest.raises(InvalidInput):
        store.get(key)


@pytest.mark.parametrize("url", ["relative/dir", "gs://bucket", "s3://", "s3://a b/c", ""])
def test_other_urls_are_refused(url):
    with pytest.raises(InvalidInput, match="is not a store"):
        open_store(url)
