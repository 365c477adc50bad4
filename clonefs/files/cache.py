"""The disk cache: blocks of objects in a directory that any number of processes share.

An object is cut into segments, each a sparse file: a page with the checksum of each block that is
there, then the blocks. Nothing is synced and readers take no lock, because a block counts only if it
matches its checksum. A file that was just uploaded joins the cache as it is, in place of segments.

The length of the ledger file is an upper bound on the space in use. A writer appends to it first,
which is atomic between processes, and holds its lock shared until it has written. Whoever finds it
over the limit takes the lock alone, removes the least recently used segments, and sets it exactly.
"""

import fcntl
import heapq
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from blake3 import blake3

from clonefs.catalog.values import StoredObject
from clonefs.files.blocks import (
    BLOCK_SIZE,
    CHECKSUM_SIZE,
    Blocks,
    checksum_blocks,
    checksums_of,
    consecutive,
    covering,
)

log = logging.getLogger(__name__)

_SEGMENTS = "blocks-1"
_LEDGER = "blocks-1.ledger"
_SEGMENT_BLOCKS = 512
_HEADER_SIZE = 4096
_LEDGER_UNIT = 8192
_FULL_AFTER_EVICTION = 0.85
_MOST_EVICTED_AT_ONCE = 50_000
_LOCK_PATIENCE = 1.0  # a stopped process may hold the lock for ever
_TOUCH_INTERVAL = 10.0


def cache_name(obj: StoredObject) -> str:
    """What an object's bytes are cached under. Ids will not do: volumes may share a cache."""
    return blake3(msgspec.msgpack.encode((obj.key, obj.foreign))).hexdigest(16)


class DiskCache:
    """Thread-safe. When the disk fails or is full, blocks are simply not there."""

    def __init__(self, directory: Path, limit: int) -> None:
        self._directory = directory
        self._segments = str(directory / _SEGMENTS)
        self._ledger = str(directory / _LEDGER)
        self._limit_units = limit // (_LEDGER_UNIT + 1)
        self._evicting = threading.Lock()
        self._touched: dict[str, float] = {}
        self._warned = False

    def read(self, name: str, obj: StoredObject, blocks: range) -> Iterator[Blocks]:
        """Those of the blocks that are here and whole, in order."""
        if found := self._read_whole(self._whole(name), obj, blocks):
            yield found
            return
        for path, part in self._split(name, blocks):
            try:
                yield from self._read_segment(path, obj, part)
            except OSError:
                continue

    def missing(self, name: str, blocks: range) -> list[int]:
        """Those of the blocks that were never written or are gone, without reading any."""
        if os.path.exists(self._whole(name)):
            return []
        absent: list[int] = []
        for path, part in self._split(name, blocks):
            try:
                with _opened(path, os.O_RDONLY) as fd:
                    listed = _read_checksums(fd, part)
            except OSError:
                absent += part
            else:
                absent += [
                    block for block, kept in zip(part, _each_checksum(listed), strict=True) if not kept
                ]
        return absent

    def write(self, name: str, blocks: Blocks) -> None:
        """Keep verified blocks if there is, or can be made, room."""
        span = range(blocks.first, blocks.first + len(blocks.checksums) // CHECKSUM_SIZE)
        for path, part in self._split(name, span):
            first, stop = part.start - span.start, part.stop - span.start
            data = blocks.data[first * BLOCK_SIZE : stop * BLOCK_SIZE]
            piece = Blocks(part.start, data, checksums_of(blocks.checksums, first, stop))
            try:
                self._add(_HEADER_SIZE + len(data), partial(_write_segment, path, piece))
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    log.warning("cannot write to the cache in %s: %s", self._directory, error)

    def link(self, name: str, path: Path, size: int) -> None:
        """Keep a file that will not change again, without copying it. Raises `OSError`."""
        with suppress(FileExistsError):
            self._add(size, partial(os.link, path, self._whole(name)))

    def forget(self, name: str, size: int) -> None:
        """Remove every block of an object."""
        for path in (self._whole(name), *(path for path, _ in self._split(name, covering(0, size)))):
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(path)

    def _whole(self, name: str) -> str:
        return f"{self._segments}/{name}.whole"

    def _read_whole(self, path: str, obj: StoredObject, blocks: range) -> Blocks | None:
        start, end = blocks.start * BLOCK_SIZE, min(blocks.stop * BLOCK_SIZE, obj.content.size)
        try:
            with _opened(path, os.O_RDONLY) as fd:
                data = memoryview(os.pread(fd, end - start, start))
                self._touch(path, fd)
            recorded = checksums_of(obj.content.checksums, blocks.start, blocks.stop)
            if len(data) == end - start and checksum_blocks(data) == recorded:
                return Blocks(blocks.start, data, recorded)
            os.unlink(path)
        except OSError:
            pass
        return None

    def _split(self, name: str, blocks: range) -> Iterator[tuple[str, range]]:
        first = blocks.start
        while first < blocks.stop:
            segment = first // _SEGMENT_BLOCKS
            stop = min(blocks.stop, (segment + 1) * _SEGMENT_BLOCKS)
            yield f"{self._segments}/{name}.{segment}", range(first, stop)
            first = stop

    def _read_segment(self, path: str, obj: StoredObject, part: range) -> list[Blocks]:
        fd = os.open(path, os.O_RDONLY)
        try:
            listed = _read_checksums(fd, part)
            if not any(listed):
                return []
            length = min(part.stop * BLOCK_SIZE, obj.content.size) - part.start * BLOCK_SIZE
            data = memoryview(os.pread(fd, length, _data_offset(part.start)))
            self._touch(path, fd)
        finally:
            os.close(fd)
        actual = checksum_blocks(data)
        recorded = checksums_of(obj.content.checksums, part.start, part.stop) or listed
        if actual == listed == recorded:
            return [Blocks(part.start, data, actual)]
        each = zip(_each_checksum(actual), _each_checksum(listed), _each_checksum(recorded), strict=False)
        whole = (i for i, (ours, kept, known) in enumerate(each) if ours == kept == known)
        return [
            Blocks(
                part.start + run.start,
                data[run.start * BLOCK_SIZE : run.stop * BLOCK_SIZE],
                checksums_of(actual, run.start, run.stop),
            )
            for run in consecutive(whole)
        ]

    def _touch(self, path: str, fd: int) -> None:
        now = time.monotonic()
        if self._touched.get(path, 0.0) < now:
            if len(self._touched) > 4096:
                self._touched.clear()
            self._touched[path] = now + _TOUCH_INTERVAL
            with suppress(OSError):
                os.utime(fd)

    def _add(self, size: int, write: Callable[[], None]) -> None:
        try:
            self._write_within_limit(write, _units(size))
        except FileNotFoundError:
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            Path(self._segments).mkdir(0o700, exist_ok=True)
            self._write_within_limit(write, _units(size))

    def _write_within_limit(self, write: Callable[[], None], units: int) -> None:
        if units > self._limit_units or self._write_if_room(write, units):
            return
        if self._evicting.acquire(timeout=_LOCK_PATIENCE):
            try:
                if not self._write_if_room(write, units):
                    self._evict(units)
                    self._write_if_room(write, units)
            finally:
                self._evicting.release()

    def _write_if_room(self, write: Callable[[], None], units: int) -> bool:
        with _opened(self._ledger, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as ledger:
            if not _try_lock(ledger, fcntl.LOCK_SH):
                return False
            try:
                if os.write(ledger, bytes(units)) < units:
                    return False
                if os.lseek(ledger, 0, os.SEEK_CUR) > self._limit_units:
                    return False
                write()
                return True
            finally:
                # Closing would not be enough: a child forked meanwhile shares the lock.
                fcntl.flock(ledger, fcntl.LOCK_UN)

    def _evict(self, needed_units: int) -> None:
        target = min(self._limit_units * _FULL_AFTER_EVICTION, self._limit_units - needed_units)
        with _alone(self._ledger) as ledger:
            if ledger is None:
                return
            used = 0

            def tally() -> Iterator[tuple[int, int, str]]:
                nonlocal used
                for path, status in _list_segments(self._segments):
                    units = _units(status.st_blocks * 512)
                    used += units
                    yield status.st_mtime_ns, units, path

            for _, units, path in heapq.nsmallest(_MOST_EVICTED_AT_ONCE, tally()):
                if used <= target:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= units
            os.ftruncate(ledger, used)


def cache_usage(cache_dir: Path) -> int:
    """The bytes of disk that cached blocks take."""
    return sum(status.st_blocks * 512 for _, status in _list_segments(str(cache_dir / _SEGMENTS)))


def clear_cache(cache_dir: Path) -> None:
    """Remove every cached block, whoever else is using the cache."""
    if not (cache_dir / _SEGMENTS).is_dir():
        return
    with _alone(str(cache_dir / _LEDGER)) as ledger:
        for path, _ in _list_segments(str(cache_dir / _SEGMENTS)):
            with suppress(FileNotFoundError):
                os.unlink(path)
        if ledger is not None:
            os.ftruncate(ledger, 0)


def _write_segment(path: str, blocks: Blocks) -> None:
    with _opened(path, os.O_WRONLY | os.O_CREAT) as fd:
        if os.pwrite(fd, blocks.data, _data_offset(blocks.first)) == len(blocks.data):
            os.pwrite(fd, blocks.checksums, blocks.first % _SEGMENT_BLOCKS * CHECKSUM_SIZE)


def _units(size: int) -> int:
    return max(1, -(-size // _LEDGER_UNIT))


def _data_offset(block: int) -> int:
    return _HEADER_SIZE + block % _SEGMENT_BLOCKS * BLOCK_SIZE


def _each_checksum(checksums: bytes) -> list[int]:
    return memoryview(checksums).cast("I").tolist()


def _read_checksums(fd: int, part: range) -> bytes:
    length = len(part) * CHECKSUM_SIZE
    return os.pread(fd, length, part.start % _SEGMENT_BLOCKS * CHECKSUM_SIZE).ljust(length, b"\0")


def _list_segments(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                yield entry.path, entry.stat()


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _alone(ledger_path: str) -> Iterator[int | None]:
    """The ledger, with no write under way anywhere, or None if one does not end."""
    deadline = time.monotonic() + _LOCK_PATIENCE
    with _opened(ledger_path, os.O_WRONLY | os.O_CREAT) as ledger:
        while not (locked := _try_lock(ledger, fcntl.LOCK_EX)) and time.monotonic() < deadline:
            time.sleep(0.002)
        try:
            yield ledger if locked else None
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)
