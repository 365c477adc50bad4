"""The planner against imaginary tables: what it fetches, and how often a reader has to wait."""

from itertools import accumulate

import pytest

from clonefs.catalog.values import Content, Format, StoredObject
from clonefs.files.blocks import BLOCK_SIZE, covering
from clonefs.files.planner import Planner, widen
from clonefs.parquet.layout import dump_layout
from clonefs.parquet.thrift import Outline

KB, MB = 1 << 10, 1 << 20
WIDTHS = [280 * KB, 700 * KB, 80 * KB, 740 * KB, 50 * KB, 600 * KB, 170 * KB, 1400 * KB]
FOOTER = 20 * KB


class File:
    def __init__(self, path, widths=WIDTHS, groups=6, size=None):
        self.path, self.width, self.groups = tuple(path.split("/")), len(widths), groups
        self.bounds = list(accumulate(widths * groups, initial=4))
        self.size = size or self.bounds[-1] + FOOTER
        names = [b"%d" % i for i in range(len(widths))]
        layout = dump_layout(Outline(0, names, self.bounds[:-1], widths * groups), self.bounds[-1])
        content = Content(self.size, format=Format.PARQUET, layout=b"" if size else layout)
        self.obj = StoredObject(1, path, content)

    def chunk(self, group, column):
        index = group * self.width + column
        return self.bounds[index], self.bounds[index + 1]


class Scan:
    """Plays reads to a planner, as if every prefetch arrived at once."""

    def __init__(self, files):
        self.files = sorted(files, key=lambda file: file.path)
        self.planner = Planner(self.following)
        self.asked, self.fetched, self.prefetched = set(), set(), set()
        self.reads = self.waits = self.requests = 0

    def following(self, path, count):
        return [(file.path, file.obj) for file in self.files if file.path > path][:count]

    def read(self, file, start, end, step=128 * KB):
        start, end = max(0, start), min(end, file.size)
        for at in range(start, end, step):
            stop = min(end, at + step)
            blocks = {(file.obj.key, block) for block in covering(at, stop)}
            self.reads += 1
            self.asked |= blocks
            if not blocks <= self.fetched:
                self.waits += 1
                self.requests += 1
                self.fetched |= {(file.obj.key, block) for block in covering(*widen(file.size, at, stop))}
            self.planner.observe(file.path, file.obj, at, stop)
            for want in self.planner.plan():
                assert 0 <= want.start < want.end <= want.obj.content.size
                new = {(want.obj.key, block) for block in covering(want.start, want.end)} - self.fetched
                self.requests += bool(new)
                self.prefetched |= new
                self.fetched |= new

    def footer(self, file):
        self.read(file, file.size - 64 * KB, file.size)

    def columns(self, file, columns, groups=None, spill=0):
        for group in range(file.groups) if groups is None else groups:
            for column in columns:
                start, end = file.chunk(group, column)
                self.read(file, start - spill // 2, end + spill, 128 * KB if spill else 4 * MB)

    @property
    def unused_bytes(self):
        return len(self.fetched - self.asked) * BLOCK_SIZE

    @property
    def amplification(self):
        return len(self.fetched) / len(self.asked)

    @property
    def keys(self):
        return {key for key, _ in self.fetched}


def partitioned(partitions, files, **shape):
    return [File(f"k={k:02}/{i:02}", **shape) for k in range(partitions) for i in range(files)]


@pytest.mark.parametrize("spill", [0, 128 * KB])
@pytest.mark.parametrize(
    ("widths", "groups", "columns"),
    [
        (WIDTHS, 6, [2, 4]),
        (WIDTHS, 6, [0]),
        (WIDTHS, 1, [1, 6]),
        ([width // 4 for width in WIDTHS], 20, [2, 4]),
        ([20 * KB] * 500, 3, [7, 200, 411]),
    ],
    ids=["narrow", "first", "one group a file", "small groups", "500 columns"],
)
def test_a_scan_of_a_few_columns_seldom_waits_and_fetches_little_else(widths, groups, columns, spill):
    scan = Scan(partitioned(6, 6, widths=widths, groups=groups))
    for file in scan.files:
        scan.footer(file)
        scan.columns(file, columns, spill=spill)
    assert scan.waits < scan.reads / 8
    assert scan.amplification < 1.5


def test_huge_chunks_are_read_ahead_without_their_neighbours():
    scan = Scan([File("a", [width * 100 for width in WIDTHS], groups=2)])
    scan.footer(scan.files[0])
    scan.columns(scan.files[0], [2, 6], spill=256 * KB)
    assert scan.waits < scan.reads / 10
    assert scan.amplification < 1.1


def kernel_reads(file, group, first, last):
    """What a mount is asked for when a program reads adjoining chunks with one call."""
    start, end = file.chunk(group, first)[0] & -4096, file.chunk(group, last)[1] + 128 * KB
    return [(file, at, at + 128 * KB) for at in range(start, end, 128 * KB)]


def test_the_first_short_read_of_a_long_chunk_brings_the_rest():
    scan = Scan([File("a")])
    for read in kernel_reads(scan.files[0], 3, 2, 3):
        scan.read(*read)
    assert scan.waits == 1
    assert scan.unused_bytes <= 128 * KB + BLOCK_SIZE


def test_chunks_that_many_threads_have_only_begun_are_still_fetched_whole():
    scan = Scan(partitioned(1, 10, groups=16))
    for file in scan.files:
        for step in zip(*(kernel_reads(file, group, 2, 3) for group in range(16)), strict=False):
            for read in step:
                scan.read(*read)
    assert scan.requests < 2 * 10 * 16


def test_rounding_to_pages_takes_no_request_of_its_own():
    scan = Scan(partitioned(1, 20, widths=WIDTHS[2:]))
    for file in scan.files:
        for group in range(6):
            start, end = file.chunk(group, 0)
            scan.read(file, start & -4096, -(-end & -4096))
    assert scan.requests < 1.2 * 20 * 6


def test_a_rare_long_spill_is_not_repeated():
    scan = Scan(partitioned(1, 10))
    for file in scan.files:
        for group in range(6):
            start, end = file.chunk(group, 6)
            scan.read(file, start, end, MB)
            scan.read(file, end, end + (300 * KB if group == 2 else 0))
    assert scan.amplification < 1.3


@pytest.mark.parametrize(("step", "spill"), [(128 * KB, 256 * KB), (MB, 2 * MB)])
def test_a_lookup_of_one_row_group_fetches_no_other(step, spill):
    scan = Scan(partitioned(2, 5))
    for file in scan.files:
        scan.footer(file)
    file = scan.files[3]
    scan.read(file, file.chunk(2, 0)[0] - 64 * KB, file.chunk(2, 7)[1] + spill, step)
    assert scan.unused_bytes == 0


@pytest.mark.parametrize("shape", [{"size": 100 * KB}, {}], ids=["small", "large"])
@pytest.mark.parametrize("files", [1, 8])
def test_reading_one_partition_fetches_no_other(shape, files):
    scan = Scan(partitioned(6, files, **shape))
    wanted = [file for file in scan.files if file.path[0] == "k=02"]
    for file in wanted:
        scan.read(file, 0, file.size, MB)
    assert scan.keys == {file.obj.key for file in wanted}


def test_small_files_are_fetched_whole_and_ahead_across_partitions():
    scan = Scan(partitioned(50, 10, size=100 * KB))
    for file in scan.files:
        scan.footer(file)
        scan.read(file, 0, 10 * KB)
    assert scan.waits <= 3


def test_evenly_spaced_samples_of_small_files_start_the_scan():
    scan = Scan(partitioned(50, 10, size=100 * KB))
    for file in scan.files[::33]:
        scan.footer(file)
    assert scan.waits <= 3


def test_scattered_lookups_of_small_files_prefetch_nothing():
    scan = Scan(partitioned(50, 10, size=100 * KB))
    for index in (3, 20, 90, 130, 400, 250):
        scan.footer(scan.files[index])
    assert not scan.prefetched


@pytest.mark.parametrize("shape", [{"size": 30 * MB}, {}], ids=["other", "parquet"])
def test_copying_whole_files_seldom_waits(shape):
    scan = Scan(partitioned(1, 4, **shape))
    for file in scan.files[:2]:
        scan.read(file, 0, file.size)
    waits_while_learning = scan.waits
    for file in scan.files[2:]:
        scan.read(file, 0, file.size)
    assert scan.waits == waits_while_learning < 16


def test_two_queries_at_once_are_both_served():
    scan = Scan(partitioned(1, 20))
    for ours, theirs in zip(scan.files[:10], scan.files[10:], strict=True):
        for group in range(6):
            scan.columns(ours, [2], [group])
            scan.columns(theirs, [6], [group])
    assert scan.waits < scan.reads / 8


def test_columns_that_are_no_longer_read_are_no_longer_fetched():
    scan = Scan(partitioned(1, 30))
    for index, file in enumerate(scan.files):
        scan.columns(file, [1, 4] if index < 5 else [4])
    last = scan.files[-1]
    assert (last.obj.key, last.chunk(0, 4)[0] // BLOCK_SIZE) in scan.prefetched
    assert (last.obj.key, last.chunk(0, 1)[0] // BLOCK_SIZE) not in scan.fetched


def test_a_scan_that_stops_leaves_a_bounded_window_unused():
    scan = Scan(partitioned(1, 50))
    for file in scan.files[:3]:
        scan.read(file, 0, file.size, MB)
    assert 0 < scan.unused_bytes < 48 * MB
