"""What every store promises, on a directory, moto, MinIO and SeaweedFS."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from clonefs.errors import Damaged, KeyMissing, KeyTaken
from clonefs.store import s3_bucket, s3_multipart
from clonefs.store.locate import open_store
from clonefs.store.probe import require_conditional_writes

LARGE = os.urandom((11 << 20) + 17)
ODD_KEYS = ["a b", "a+b", "k=a%2Fb/p", "k=a%20b", "año/数据", "q?x=1#y", "<&>'\"", "t~[*]{^}"]


def keys(store, *where):
    return [listed.key for listed in store.list(*where)]


def test_a_range_is_exact(store):
    store.put("data/ab/cd", b"0123456789")
    for start, end in [(0, None), (3, None), (10, None), (0, 1), (2, 7), (9, 10), (0, 0), (10, 10)]:
        assert store.get("data/ab/cd", start, end) == b"0123456789"[start:end]


def test_a_short_key_is_damaged(store):
    store.put("short", b"0123456789")
    for start, end in [(5, 11), (10, 11), (20, 30), (11, 11), (11, None)]:
        with pytest.raises(Damaged):
            store.get("short", start, end)


def test_an_empty_key_is_a_key(store, tmp_path):
    (tmp_path / "empty").touch()
    store.put("empty", tmp_path / "empty")
    store.copy(store, "empty", "copy", 0)
    assert store.get("copy") == b""
    assert store.stat("empty").size == 0


def test_a_missing_key_is_named(store):
    store.put("folder/key", b"x")
    for read in (
        store.get,
        store.stat,
        lambda key: store.get(key, 0, 0),
        lambda key: store.copy(store, key, "to", 1),
    ):
        with pytest.raises(KeyMissing, match=f"{store.url}/absent"):
            read("absent")


@pytest.mark.parametrize("size", [100, 6 << 20, len(LARGE)])
def test_a_file_comes_back_whole(store, tmp_path, size):
    (tmp_path / "file").write_bytes(LARGE[:size])
    store.put("file", tmp_path / "file")
    assert store.get("file") == LARGE[:size]


def test_create_never_overwrites(store):
    store.create("journal/1", b"first")
    with pytest.raises(KeyTaken):
        store.create("journal/1", b"second")
    assert store.get("journal/1") == b"first"


# moto checks and writes in two steps, so it can let two win. SeaweedFS has each loser wait a second or so.
@pytest.mark.parametrize(
    ("store_at", "creators"),
    [
        ("directory", 8),
        ("minio", 8),
        pytest.param("seaweedfs", 3, marks=pytest.mark.xdist_group("seaweedfs")),
    ],
    indirect=["store_at"],
)
def test_one_of_many_creators_wins(store, creators):
    def wins(number):
        try:
            store.create("journal/1", b"%d" % number)
        except KeyTaken:
            return False
        return True

    with ThreadPoolExecutor(creators) as pool:
        results = list(pool.map(wins, range(creators)))
    assert results.count(True) == 1
    assert store.get("journal/1") == b"%d" % results.index(True)


def test_an_overwritten_revision_is_never_read_or_copied(store):
    store.put("theirs", b"old")
    (listed,) = store.list()
    assert listed == store.stat("theirs")
    assert store.get("theirs", 1, 3, listed.revision) == b"ld"
    store.put("theirs", b"new")
    with pytest.raises(Damaged):
        store.get("theirs", 1, 3, listed.revision)
    with pytest.raises(Damaged):
        store.copy(store, "theirs", "ours", 3, listed.revision)
    assert keys(store) == ["theirs"]


def test_a_truncated_key_is_not_copied(store):
    store.put("cut", b"12")
    with pytest.raises(Damaged):
        store.copy(store, "cut", "copy", 3)
    assert keys(store) == ["cut"]


def test_odd_keys_keep_their_spelling(store_at):
    store, other = store_at("my lake+%41"), store_at("other")
    for key in ODD_KEYS:
        store.put(key, key.encode())
        other.copy(store, key, key, len(key.encode()))
    assert keys(store) == keys(other) == sorted(ODD_KEYS)
    assert [other.get(key) for key in ODD_KEYS] == [key.encode() for key in ODD_KEYS]
    assert store.delete(ODD_KEYS) == {}
    assert keys(store) == []


def test_listing_is_ordered_paged_and_resumable(store, monkeypatch):
    monkeypatch.setattr(s3_bucket, "KEYS_PER_REQUEST", 2)
    every = [
        "data/00/a",
        "data/00/b",
        "data/ff/a",
        "data2/a",
        "journal/1",
        "journal/2",
        "journal/3",
        "v.json",
    ]
    for key in reversed(every):
        store.put(key, b"x")
    assert keys(store) == every
    assert keys(store, "data") == every[:3]
    assert keys(store, "journal", "journal/1") == ["journal/2", "journal/3"]
    assert keys(store, "journal", "data/00/a") == every[4:7]
    assert keys(store, "", "data/00/a") == every[1:]
    assert keys(store, "journal", "journal/3") == keys(store, "absent") == []
    assert store.delete([*every[1:], "never/there"]) == {}
    assert keys(store) == every[:1]


def test_neighbouring_prefixes_never_touch(store_at):
    lake, lake2 = store_at("lake"), store_at("lake2")
    lake2.put("key", b"two")
    assert keys(lake) == []
    lake.create("key", b"one")
    lake.delete(["key", "2/key"])
    assert lake2.get("key") == b"two"


def test_a_large_key_is_copied_in_parts(store, monkeypatch):
    monkeypatch.setattr(s3_multipart, "COPY_PART_BYTES", 5 << 20)
    store.put("large", LARGE)
    store.copy(store, "large", "copy", len(LARGE))
    assert store.get("copy") == LARGE


@pytest.mark.parametrize("data", [b"small", LARGE], ids=len)
def test_a_copy_streams_to_and_from_a_directory(store, tmp_path, data):
    local = open_store(f"{tmp_path}/local")
    local.put("out", data)
    store.copy(local, "out", "key", len(data))
    local.copy(store, "key", "back", len(data))
    assert local.get("back") == data


def test_the_probe_passes_and_leaves_nothing(store):
    require_conditional_writes(store)
    assert keys(store) == []
    assert not store.keeps_deleted()
