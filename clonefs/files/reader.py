"""Reading objects: verified, through the cache, and ahead of the reader."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from clonefs.catalog.values import StoredObject
from clonefs.errors import Damaged
from clonefs.files.blocks import BLOCK_SIZE, Blocks, Fetch, checksums_of, covering, fetch_verified
from clonefs.files.cache import DiskCache, cache_name
from clonefs.files.fetcher import REQUEST_BLOCKS, Answer, Fetcher, Source, report_damage
from clonefs.files.planner import widen
from clonefs.files.prefetcher import Place, Prefetcher
from clonefs.forks import reset_in_child

__all__ = ["OpenObject", "Place", "Reader"]

_REQUEST_SIZE = REQUEST_BLOCKS * BLOCK_SIZE
_STREAM_DEPTH = 12
_STREAM_SPARE_REQUESTS = 24
_COLD_SPELL = 1.0


class Reader:
    """Thread-safe, and cheap until it is used.

    `on_damage` is called, on any thread, when a read finds an object missing or altered in its store.
    """

    def __init__(
        self, cache_dir: Path, cache_size: int, fetch: Fetch, on_damage: Callable[[StoredObject], None]
    ) -> None:
        self._fetch, self._on_damage = fetch, on_damage
        self._cache_dir, self._cache_size = cache_dir, cache_size
        self._start()
        reset_in_child(self, Reader._start)

    def _start(self) -> None:
        self._cache = DiskCache(self._cache_dir, self._cache_size)
        self._fetcher = Fetcher(self._cache, self._fetch, self._on_damage)
        self._prefetcher = Prefetcher(self._fetcher)
        self._streams: set[object] = set()

    def open(self, obj: StoredObject, place: Place | None = None, *, direct: bool = False) -> "OpenObject":
        """Never blocks. `direct` is for a store that is as fast as the cache: no cache, no prefetch."""
        if direct:
            return OpenObject(self, Source(obj, None), None)
        name = cache_name(obj)
        return OpenObject(self, Source(obj, name), place or Place(name, (name,), lambda path, count: []))

    def stream(self, obj: StoredObject) -> Iterator[memoryview]:
        """The whole object in order, from the store itself and verified."""
        source, size = Source(obj, None), obj.content.size
        if size <= _REQUEST_SIZE:
            if size:
                yield self._fetch_here(obj, 0, size)
            return
        pending: deque[Answer] = deque()
        self._streams.add(token := object())
        try:
            for start in range(0, size, _REQUEST_SIZE):
                end = min(size, start + _REQUEST_SIZE)
                pending.append(self._fetcher.demand(source, start, end, covering(start, end))[0])
                # Streams share the spare requests, so that many at once take little more memory than one.
                while len(pending) > min(_STREAM_DEPTH, _STREAM_SPARE_REQUESTS // len(self._streams)):
                    yield memoryview(_awaited(pending.popleft()))
            while pending:
                yield memoryview(_awaited(pending.popleft()))
        finally:
            self._streams.discard(token)

    def adopt(self, obj: StoredObject, path: Path) -> None:
        """Cache a file that was just uploaded and will not change, unless it would push much else out."""
        if obj.content.size > self._cache_size // 4 or not obj.content.checksums:
            return
        name = cache_name(obj)
        with suppress(OSError):
            self._cache.link(name, path, obj.content.size)
            return
        # The cache is on another file system.
        with suppress(OSError), path.open("rb", buffering=0) as file:
            for first in covering(0, obj.content.size)[::REQUEST_BLOCKS]:
                checksums = checksums_of(obj.content.checksums, first, first + REQUEST_BLOCKS)
                data = file.read(min(_REQUEST_SIZE, obj.content.size - first * BLOCK_SIZE))
                self._cache.write(name, Blocks(first, memoryview(data), checksums))

    def forget(self, objs: Iterable[StoredObject]) -> None:
        """Remove the objects' bytes from the disk cache and from this process's memory."""
        sizes = {cache_name(obj): obj.content.size for obj in objs}
        self._fetcher.forget(set(sizes))
        for name, size in sizes.items():
            self._cache.forget(name, size)

    def close(self) -> None:
        """Stop prefetching, and fail the reads that still wait for the store."""
        self._prefetcher.close()
        self._fetcher.close()

    def _fetch_here(self, obj: StoredObject, start: int, end: int) -> memoryview:
        try:
            found = fetch_verified(self._fetch, obj, covering(start, end))
        except Damaged:
            report_damage(self._on_damage, obj)
            raise
        origin = found.first * BLOCK_SIZE
        return found.data[start - origin : end - origin]


class OpenObject:
    """Thread-safe. A read is short only at the end of the object."""

    __slots__ = ("_cold_until", "_place", "_reader", "_size", "_source")

    def __init__(self, reader: Reader, source: Source, place: Place | None) -> None:
        self._reader, self._source, self._place = reader, source, place
        self._size = source.obj.content.size
        self._cold_until = 0.0

    def read(self, offset: int, size: int) -> bytes | memoryview:
        """Wait for the bytes. Raises `StoreError` or `Damaged`."""
        end = min(offset + size, self._size)
        if self._source.name is None and offset < end:
            return self._reader._fetch_here(self._source.obj, offset, end)
        return _awaited(self.request(offset, size))

    def request(self, offset: int, size: int) -> Answer:
        """The bytes if they are at hand, or else a future of them, which another thread completes."""
        end = min(offset + size, self._size)
        if offset >= end:
            return b""
        wider = covering(*widen(self._size, offset, end))
        answer, cold = self._reader._fetcher.demand(self._source, offset, end, wider)
        if self._place:
            # Reads between cold ones belong to the same scan, even where they share a cached block.
            now = time.monotonic()
            if cold:
                self._cold_until = now + _COLD_SPELL
            if now < self._cold_until:
                self._reader._prefetcher.note(self._place, self._source.obj, offset, end)
        return answer


def _awaited(answer: Answer) -> bytes | memoryview:
    return answer.result() if isinstance(answer, Future) else answer
