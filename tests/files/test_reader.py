import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from clonefs.catalog.values import Content, Foreign, StoredObject
from clonefs.errors import CatalogUnavailable, Damaged, KeyMissing, StoreError
from clonefs.files.cache import cache_usage, clear_cache
from clonefs.files.content import inspect_file
from clonefs.files.reader import Place, Reader
from clonefs.store.interface import Revision

KB, MB = 1 << 10, 1 << 20


class Bucket:
    """A store in memory that records its requests. `before` may delay or fail one."""

    def __init__(self, directory):
        self.directory, self.cache = directory, directory / "cache"
        self.data, self.requests, self.damaged, self.readers = {}, [], [], []
        self.before = lambda obj, start, end: None

    def add(self, size, foreign=False):
        key = f"key{len(self.data)}"
        self.data[key] = random.Random(key).randbytes(size)
        (self.directory / key).write_bytes(self.data[key])
        obj = StoredObject(1, key, inspect_file(self.directory / key).content)
        if foreign:
            content = replace(obj.content, digest=b"", checksums=b"")
            obj = StoredObject(1, key, content, Foreign("s3://theirs", None, Revision("etag")))
        return obj, self.data[key]

    def fetch(self, obj, start, end):
        self.requests.append((obj.key, start, end))
        self.before(obj, start, end)
        if obj.key not in self.data:
            raise KeyMissing(obj.key)
        return memoryview(self.data[obj.key])[start:end]

    def reader(self, cache_size=64 * MB):
        self.readers.append(Reader(self.cache, cache_size, self.fetch, self.damaged.append))
        return self.readers[-1]

    def read_once(self, obj, cache_size=64 * MB):
        with closing(self.reader(cache_size)) as reader:
            return reader.open(obj).read(0, obj.content.size)

    def cached_files(self):
        return [path for path in self.cache.glob("*/*") if path.is_file()]


@pytest.fixture
def bucket(tmp_path):
    bucket = Bucket(tmp_path)
    yield bucket
    for reader in bucket.readers:
        reader.close()


def places(objs):
    files = [((f"{i:03}",), obj) for i, obj in enumerate(objs)]
    return [
        Place("table", path, lambda after, count: [file for file in files if file[0] > after][:count])
        for path, _ in files
    ]


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("cache_size", [0, 3 * MB, 64 * MB])
def test_any_range_from_many_threads_is_the_files_own(bucket, direct, cache_size):
    files = [bucket.add(size, foreign=size % 2) for size in (0, 1, 64 * KB, 300_001, 9 * MB + 2, 9 * MB + 1)]

    def read_at_random(reader, seed):
        rng = random.Random(seed)
        for _ in range(40):
            obj, data = rng.choice(files)
            offset, size = rng.randrange(len(data) + 9), rng.choice([0, 7, 128 * KB, 3 * MB])
            answer = reader.open(obj, direct=direct).request(offset, size)
            answer = answer.result() if isinstance(answer, Future) else answer
            assert bytes(answer) == data[offset : offset + size]
            assert bytes(reader.open(obj, direct=direct).read(offset, size)) == data[offset : offset + size]

    readers = [bucket.reader(cache_size), bucket.reader(cache_size)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_at_random, readers * 2, range(4)))
    for reader in readers:
        reader.close()
    assert cache_usage(bucket.cache) <= (0 if direct else cache_size)


@pytest.mark.parametrize("foreign", [False, True])
def test_warm_read_asks_neither_store_nor_catalog(bucket, foreign):
    obj, data = bucket.add(9 * MB, foreign)
    bucket.read_once(obj)
    bucket.requests.clear()
    place = Place("clone", ("a",), lambda *query: bucket.requests.append(query))
    with closing(bucket.reader()) as reader:
        assert bytes(reader.open(replace(obj, id=2), place).request(0, len(data))) == data
    assert bucket.requests == []
    assert bucket.cache.stat().st_mode & 0o777 == 0o700


def test_another_revision_of_a_foreign_key_is_not_served_from_the_cache(bucket):
    obj, _ = bucket.add(1000, foreign=True)
    bucket.read_once(obj)
    bucket.data[obj.key] = b"n" * 1000
    newer = replace(obj, foreign=replace(obj.foreign, revision=Revision("other")))
    assert bucket.read_once(newer) == b"n" * 1000


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("harm", ["flip", "truncate", "zero"])
def test_damage_in_the_cache_is_fetched_again(bucket, foreign, harm):
    obj, data = bucket.add(MB, foreign)
    bucket.read_once(obj)
    [path] = bucket.cached_files()
    kept = bytearray(path.read_bytes())
    if harm == "flip":
        kept[500 * KB] ^= 1
    else:
        kept[500 * KB :] = b"" if harm == "truncate" else bytes(len(kept) - 500 * KB)
    path.write_bytes(kept)
    bucket.requests.clear()
    assert bytes(bucket.read_once(obj)) == data
    assert min(start for _, start, _ in bucket.requests) == 496 * KB
    assert bucket.damaged == []


@pytest.mark.parametrize("harm", ["flip", "short", "gone"])
@pytest.mark.parametrize("size", [100 * KB, 3 * MB])
@pytest.mark.parametrize("way", ["cached", "direct", "stream"])
def test_damage_in_the_store_is_reported_and_raised(bucket, harm, size, way):
    obj, data = bucket.add(size)
    bucket.data[obj.key] = data[:-1] + (bytes([data[-1] ^ 1]) if harm == "flip" else b"")
    if harm == "gone":
        del bucket.data[obj.key]
    reader = bucket.reader()
    with pytest.raises(Damaged, match=obj.key):
        list(reader.stream(obj)) if way == "stream" else reader.open(obj, direct=way == "direct").read(
            0, size
        )
    assert obj in bucket.damaged


def test_bytes_garbled_once_in_transit_are_not_damage(bucket):
    obj, data = bucket.add(1000)
    replies = [bytes(1000), data]
    bucket.before = lambda *_: bucket.data.update({obj.key: replies.pop(0)})
    assert bucket.read_once(obj) == data
    assert bucket.damaged == []


def test_small_files_are_fetched_ahead_and_a_failed_prefetch_fails_no_read(bucket):
    files = [bucket.add(1000) for _ in range(4)]
    prefetching, demanded = threading.Event(), threading.Event()

    def fail_the_prefetch(obj, start, end):
        if obj == files[2][0] and not prefetching.is_set():
            prefetching.set()
            demanded.wait(10)
            raise StoreError("reset")

    bucket.before = fail_the_prefetch
    reader = bucket.reader()
    objs = [obj for obj, _ in files]
    handles = list(map(reader.open, objs, places(objs)))
    handles[0].read(0, 10)
    handles[1].read(0, 10)
    assert prefetching.wait(10)
    answer = handles[2].request(0, 1000)
    demanded.set()
    assert answer.result(10) == files[2][1]


def test_reads_go_on_when_the_catalog_cannot_list(bucket, caplog):
    obj, data = bucket.add(1000)
    asked = threading.Event()

    def following(path, count):
        asked.set()
        raise CatalogUnavailable("locked")

    with closing(bucket.reader()) as reader:
        assert reader.open(obj, Place("table", ("a",), following)).read(0, 1000) == data
        assert asked.wait(10)
    assert not caplog.records


def test_in_an_outage_queued_reads_share_one_time_out(bucket):
    obj, data = bucket.add(1000)
    timed_out = threading.Event()

    def hang(*_):
        timed_out.wait(10)
        raise StoreError("timed out")

    bucket.before = hang
    reader = bucket.reader()
    answers = [reader.open(replace(obj, key=f"other{i}")).request(0, 10) for i in range(300)]
    threading.Timer(0.3, timed_out.set).start()
    assert all(isinstance(answer.exception(10), StoreError) for answer in answers)
    assert len(bucket.requests) < 100
    bucket.before = lambda *_: None
    assert reader.open(obj).read(0, 1000) == data


def test_concurrent_reads_of_a_block_share_a_request_and_close_fails_them(bucket):
    obj, _ = bucket.add(1000)
    asked, never = threading.Event(), threading.Event()
    bucket.before = lambda *_: (asked.set(), never.wait(10))
    reader = bucket.reader()
    answers = [reader.open(obj).request(offset, 10) for offset in range(20)]
    assert asked.wait(10)
    reader.close()
    assert all(isinstance(answer.exception(10), StoreError) for answer in answers)
    never.set()
    assert len(bucket.requests) == 1


def test_one_huge_read_has_a_bounded_number_of_bytes_on_their_way(bucket):
    obj = StoredObject(1, "huge", Content(1 << 30), Foreign("s3://theirs", None, Revision("etag")))
    timed_out = threading.Event()

    def hang(*_):
        timed_out.wait(10)
        raise StoreError("timed out")

    bucket.before = hang
    threading.Timer(0.3, timed_out.set).start()
    with pytest.raises(StoreError):
        bucket.reader().open(obj, direct=True).request(0, 1 << 30).result(10)
    assert sum(end - start for _, start, end in bucket.requests) <= 90 * MB


def test_stream_bypasses_the_cache_and_stays_near_its_consumer(bucket):
    obj, data = bucket.add(40 * MB + 5)
    pieces = bucket.reader().stream(obj)
    first = next(pieces)
    assert max(end for _, _, end in bucket.requests) < 30 * MB
    assert b"".join([first, *pieces]) == data
    assert cache_usage(bucket.cache) == 0


def test_the_least_recently_read_leaves_the_cache_first(bucket):
    objs = [bucket.add(MB)[0] for _ in range(4)]
    for obj in objs[:3]:
        bucket.read_once(obj, 4 * MB)
    for path in bucket.cached_files():
        os.utime(path, (1, 1))
    bucket.read_once(objs[0], 4 * MB)
    bucket.read_once(objs[3], 4 * MB)
    bucket.read_once(bucket.add(MB)[0], 4 * MB)
    bucket.requests.clear()
    bucket.read_once(objs[0], 4 * MB)
    assert bucket.requests == []
    assert cache_usage(bucket.cache) <= 4 * MB


def test_a_cache_that_cannot_be_written_or_vanishes_only_costs_speed(bucket):
    obj, data = bucket.add(MB)
    bucket.cache.write_text("in the way")
    assert bytes(bucket.read_once(obj)) == data
    bucket.cache.unlink()
    reader = bucket.reader()
    reader.adopt(obj, bucket.directory / obj.key)
    shutil.rmtree(bucket.cache)
    assert bytes(reader.open(obj).read(0, MB)) == data
    reader.close()
    assert cache_usage(bucket.cache) >= MB


@pytest.mark.parametrize("harm", ["flip", "truncate"])
def test_damage_to_an_adopted_file_is_fetched_again(bucket, harm):
    obj, data = bucket.add(MB)
    bucket.reader().adopt(obj, bucket.directory / obj.key)
    [path] = bucket.cached_files()
    path.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if harm == "flip" else b""))
    assert bytes(bucket.read_once(obj)) == data
    assert bucket.damaged == []


def test_a_file_from_another_file_system_is_adopted_and_forgotten_like_any(bucket):
    (near, _), (far, data) = bucket.add(MB), bucket.add(9 * MB)
    reader = bucket.reader()
    reader.adopt(near, bucket.directory / near.key)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        Path(file.name).write_bytes(data)
        reader.adopt(far, Path(file.name))
    assert bytes(reader.open(far).read(0, 9 * MB)) == data
    assert bucket.requests == []
    reader.forget([near, far])
    assert bucket.cached_files() == []


def test_an_adopted_file_is_warm_until_forgotten_or_cleared(bucket):
    (kept, data), (dropped, _) = bucket.add(9 * MB), bucket.add(9 * MB)
    reader = bucket.reader()
    reader.adopt(kept, bucket.directory / kept.key)
    assert bytes(reader.open(kept).read(0, 9 * MB)) == data
    assert bucket.requests == []
    reader.open(dropped).read(0, 9 * MB)
    reader.forget([dropped])
    assert 9 * MB <= cache_usage(bucket.cache) < 10 * MB
    del bucket.data[dropped.key]
    with pytest.raises(Damaged):
        reader.open(dropped).read(0, 1)
    clear_cache(bucket.cache)
    assert bucket.cached_files() == []


def test_a_hung_store_does_not_hold_up_exit_and_reading_needs_no_pyarrow(tmp_path):
    script = """
import pathlib, sys, threading
import clonefs.files.content
from clonefs.catalog.values import Content, StoredObject
from clonefs.files.reader import Reader
reader = Reader(pathlib.Path(sys.argv[1]), 1 << 20, lambda *_: threading.Event().wait(), print)
reader.open(StoredObject(1, "key", Content(10))).request(0, 10)
assert "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=30)


def test_processes_that_share_a_cache_keep_it_within_its_limit(tmp_path):
    script = """
import pathlib, sys
from clonefs.files.blocks import Blocks, checksum_blocks
from clonefs.files.cache import DiskCache
cache, data = DiskCache(pathlib.Path(sys.argv[1]), 4 << 20), memoryview(b"x" * 200_000)
for i in range(int(sys.argv[2]), 600, 3):
    cache.write(f"object{i}", Blocks(0, data, checksum_blocks(data)))
"""
    writers = [subprocess.Popen([sys.executable, "-c", script, tmp_path, str(i)]) for i in range(3)]
    assert [writer.wait(30) for writer in writers] == [0, 0, 0]
    assert 2 * MB < cache_usage(tmp_path) <= 4 * MB
