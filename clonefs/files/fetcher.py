"""Requests to the store: many at once, none twice, a demanded one first, and their bytes kept a while."""

import logging
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec import Struct

from clonefs.catalog.values import StoredObject
from clonefs.errors import Damaged, StoreError
from clonefs.files.blocks import BLOCK_SIZE, Blocks, Fetch, consecutive, covering, fetch_verified
from clonefs.files.cache import DiskCache

log = logging.getLogger(__name__)

REQUEST_BLOCKS = (2 << 20) // BLOCK_SIZE
_MOST_REQUESTS = 64
_MOST_PREFETCHES = 48  # the other threads stay free for demanded reads
_MOST_QUEUED_PREFETCHES = 512
_MEMORY = 56 << 20
_DEMAND_RESERVE = 16 << 20
_UNREAD_GRACE = 1.0  # seconds for which prefetched bytes may hold up further prefetching
_SLOW_FAILURE = 0.1  # reads queued behind quicker failures lose nothing by trying for themselves
_LONG_SILENCE = 5.0  # a read that has waited this long on a silent store gets no second try
_IDLE_THREAD_LIFE = 30.0

Answer = bytes | memoryview | Future[bytes | memoryview]


class Source(Struct, frozen=True):
    """An object with its name in the cache, or with None if its bytes are not to be kept."""

    obj: StoredObject
    name: str | None


class _Read:
    """A demanded range, filled as its blocks arrive."""

    __slots__ = ("buffer", "end", "error", "first_use", "future", "lacking", "start")

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, self.lacking = start, end, end - start
        self.buffer: memoryview | None = None
        self.error: Exception | None = None
        self.future: Future[bytes | memoryview] | None = None
        self.first_use = False

    def fill(self, found: Blocks, share: range) -> None:
        start, end = max(self.start, share.start * BLOCK_SIZE), min(self.end, share.stop * BLOCK_SIZE)
        origin = found.first * BLOCK_SIZE
        part = found.data[start - origin : end - origin]
        if len(part) == self.end - self.start:
            self.buffer = part
        else:
            if self.buffer is None:
                self.buffer = memoryview(bytearray(self.end - self.start))
            self.buffer[start - self.start : end - self.start] = part
        self.lacking -= len(part)

    def outcome(self) -> memoryview | Exception | None:
        return self.error or (None if self.lacking else self.buffer)


@dataclass(eq=False, slots=True)
class _Piece:
    """The blocks of one request: queued, under way, or in memory."""

    source: Source
    blocks: range
    speculative: bool
    waiting: list[tuple[_Read, range]] = field(default_factory=list)
    found: Blocks | None = None
    read_mask: int = 0
    awaited_since: float = math.inf
    arrived: float = 0.0
    forgotten: bool = False

    @property
    def size(self) -> int:
        return len(self.blocks) * BLOCK_SIZE

    @property
    def store(self) -> str | None:
        foreign = self.source.obj.foreign
        return foreign.url if foreign else None


class Fetcher:
    """Thread-safe. Its threads are daemons that come and go with the work."""

    def __init__(self, cache: DiskCache, fetch: Fetch, on_damage: Callable[[StoredObject], None]) -> None:
        self._cache, self._fetch, self._on_damage = cache, fetch, on_damage
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._written = threading.Condition(self._lock)
        self._pieces: dict[tuple[str | None, int], _Piece] = {}
        self._demanded: deque[_Piece] = deque()
        self._planned: OrderedDict[_Piece, None] = OrderedDict()
        self._running: set[_Piece] = set()
        self._unwritten: deque[_Piece] = deque()  # arrived, and still counted as running
        self._resident: OrderedDict[_Piece, None] = OrderedDict()  # least recently used first
        self._memory = self._threads = self._idle = self._prefetches = 0
        self._last_success: dict[str | None, float] = {}
        self._closed = False

    def demand(self, source: Source, start: int, end: int, wider: range) -> tuple[Answer, bool]:
        """The bytes or a future of them, and whether this is their first use since the store sent them.

        If the store must be asked, it is asked for all of the blocks `wider`.
        """
        read = _Read(start, end)
        with self._lock:
            gaps = self._attach(source, read, covering(start, end))
            if not read.lacking and read.buffer is not None:
                return read.buffer, read.first_use
        if source.name is not None:
            gaps = [rest for gap in gaps for rest in self._fill_from_disk(source.name, source.obj, read, gap)]
        with self._lock:
            for gap in gaps:
                self._request(source, read, gap, wider)
            outcome = read.outcome()
            if isinstance(outcome, memoryview):
                return outcome, read.first_use
            future: Future[bytes | memoryview] = Future()
            future.set_running_or_notify_cancel()
            if outcome is None:
                read.future = future
            else:
                future.set_exception(outcome)
            return future, read.first_use

    def prefetch(self, source: Source, blocks: range) -> None:
        """Fetch what is not here yet, when there is room. Nobody hears of a failure."""
        assert source.name is not None
        unknown = consecutive([block for block in blocks if (source.name, block) not in self._pieces])
        absent = [block for gap in unknown for block in self._cache.missing(source.name, gap)]
        with self._lock:
            if not self._closed:
                self._enqueue(source, absent, speculative=True)
            while len(self._planned) > _MOST_QUEUED_PREFETCHES:
                self._unlist(self._planned.popitem(last=False)[0])

    def forget(self, names: set[str]) -> None:
        """Drop these objects from memory, and keep what is on its way out of the disk cache."""
        with self._lock:
            for piece in {piece for (name, _), piece in self._pieces.items() if name in names}:
                piece.forgotten = True
                self._unlist(piece)
                self._planned.pop(piece, None)
                if piece in self._resident:
                    del self._resident[piece]
                    self._memory -= piece.size
            self._await_writes()

    def close(self) -> None:
        """Fail the reads that still wait, and let what has arrived reach the disk."""
        with self._lock:
            self._closed = True
            self._drop_planned()
            failed = self._fail([*self._demanded, *self._running], _closed_error())
            self._demanded.clear()
            self._work.notify_all()
            self._await_writes()
            self._pieces.clear()
            self._resident.clear()
        _settle(failed)

    def _await_writes(self) -> None:
        writing = {piece for piece in self._running if piece.found}
        self._written.wait_for(lambda: writing.isdisjoint(self._running), timeout=5)

    def _fill_from_disk(self, name: str, obj: StoredObject, read: _Read, gap: range) -> list[range]:
        rest, first = [], gap.start
        for found in self._cache.read(name, obj, gap):
            share = covering(found.first * BLOCK_SIZE, found.first * BLOCK_SIZE + len(found.data))
            with self._lock:
                read.fill(found, share)
            rest.append(range(first, share.start))
            first = share.stop
        return [blocks for blocks in (*rest, range(first, gap.stop)) if blocks]

    def _attach(self, source: Source, read: _Read, blocks: range) -> list[range]:
        """Serve `read` from the pieces that there are, or have it wait for them. Returns the gaps."""
        absent = []
        block = blocks.start
        while block < blocks.stop:
            if piece := self._pieces.get((source.name, block)):
                share = range(block, min(blocks.stop, piece.blocks.stop))
                self._use(piece, read, share)
                block = share.stop
            else:
                absent.append(block)
                block += 1
        return list(consecutive(absent)) if absent else []

    def _use(self, piece: _Piece, read: _Read, share: range) -> None:
        mask = (1 << len(share)) - 1 << share.start - piece.blocks.start
        read.first_use |= bool(mask & ~piece.read_mask)
        piece.read_mask |= mask
        if piece.found:
            read.fill(piece.found, share)
            if piece in self._resident:
                self._resident.move_to_end(piece)
                if self._planned and piece.read_mask == mask:
                    self._wake()  # it may make room now
            return
        piece.waiting.append((read, share))
        piece.awaited_since = min(piece.awaited_since, time.monotonic())
        if piece in self._planned:
            del self._planned[piece]
            piece.speculative = False
            self._demanded.append(piece)
            self._wake()

    def _request(self, source: Source, read: _Read, gap: range, wider: range) -> None:
        if self._closed:
            read.error = _closed_error()
        elif source.name is None:
            for piece in self._enqueue(source, list(gap), speculative=False):
                self._use(piece, read, piece.blocks)
        else:
            widened = gap if wider == covering(read.start, read.end) else wider
            self._enqueue(source, list(widened), speculative=False)
            self._attach(source, read, gap)

    def _enqueue(self, source: Source, blocks: list[int], *, speculative: bool) -> list[_Piece]:
        pieces = []
        for run in consecutive(block for block in blocks if (source.name, block) not in self._pieces):
            requests = -(-len(run) // REQUEST_BLOCKS)
            step = -(-len(run) // requests)
            pieces += [_Piece(source, run[at : at + step], speculative) for at in range(0, len(run), step)]
        for piece in pieces:
            if source.name is not None:
                self._pieces.update({(source.name, block): piece for block in piece.blocks})
            if speculative:
                self._planned[piece] = None
            else:
                self._demanded.append(piece)
            if not speculative or self._prefetches + len(self._planned) <= _MOST_PREFETCHES:
                self._wake()
        return pieces

    def _unlist(self, piece: _Piece) -> None:
        for block in piece.blocks:
            if self._pieces.get((piece.source.name, block)) is piece:
                del self._pieces[piece.source.name, block]

    def _drop_planned(self) -> None:
        while self._planned:
            self._unlist(self._planned.popitem()[0])

    def _wake(self) -> None:
        if self._idle:
            self._idle -= 1
            self._work.notify()
        elif self._threads < _MOST_REQUESTS:
            self._threads += 1
            threading.Thread(target=self._serve, name="clonefs-fetch", daemon=True).start()

    def _serve(self) -> None:
        while piece := self._take():
            began = time.monotonic()
            try:
                found = fetch_verified(self._fetch, piece.source.obj, piece.blocks)
            except Exception as error:
                self._failed(piece, error, began)
            else:
                self._arrived(piece, found)
                del found
            del piece  # an idle thread must not keep its last bytes alive

    def _take(self) -> _Piece | None:
        with self._lock:
            while not self._closed:
                if piece := self._next_piece():
                    self._running.add(piece)
                    self._memory += piece.size
                    self._prefetches += piece.speculative
                    more = self._demanded or (self._planned and self._prefetches < _MOST_PREFETCHES)
                    if more and self._idle:
                        self._wake()
                    return piece
                self._idle += 1
                if not self._work.wait(_IDLE_THREAD_LIFE):
                    self._idle = max(0, self._idle - 1)
                    if not self._demanded:
                        break
            self._threads -= 1
            if not self._threads:
                self._drop_planned()
            return None

    def _next_piece(self) -> _Piece | None:
        if self._demanded:
            self._make_room(self._demanded[0].size, spare_unread=False)
            return self._demanded.popleft() if self._memory < _MEMORY + _DEMAND_RESERVE else None
        if self._planned and self._prefetches < _MOST_PREFETCHES:
            piece = next(iter(self._planned))
            if self._make_room(piece.size, spare_unread=True):
                del self._planned[piece]
                return piece
        return None

    def _make_room(self, size: int, *, spare_unread: bool) -> bool:
        """Evict first what nobody is about to read."""
        excess = self._memory + size - _MEMORY
        recent = time.monotonic() - _UNREAD_GRACE
        spent: list[_Piece] = []
        awaited: list[_Piece] = []
        freeable = 0
        for piece in self._resident:
            if freeable >= excess:
                break
            mostly_read = piece.read_mask >> len(piece.blocks) // 2
            if mostly_read or piece.arrived < recent:
                spent.append(piece)
                freeable += piece.size
            else:
                awaited.append(piece)
        if freeable < excess and spare_unread:
            return False
        for piece in (*spent, *reversed(awaited)):
            if self._memory + size <= _MEMORY:
                break
            del self._resident[piece]
            self._memory -= piece.size
            self._unlist(piece)
        return True

    def _arrived(self, piece: _Piece, found: Blocks) -> None:
        with self._lock:
            piece.found = found
            piece.arrived = self._last_success[piece.store] = time.monotonic()
            for read, share in piece.waiting:
                read.fill(found, share)
            finished = _detach_futures(piece)
            self._prefetches -= piece.speculative
            piece.forgotten |= self._closed
            self._unwritten.append(piece)
            # One thread at a time: at each of a write's system calls, many would fight for the interpreter.
            is_writer = len(self._unwritten) == 1
            if is_writer and (self._planned or self._demanded):
                self._wake()
        _settle(finished)
        while is_writer:
            is_writer = self._write_next()

    def _write_next(self) -> bool:
        """Says whether more pieces wait."""
        piece = self._unwritten[0]
        if piece.found and piece.source.name is not None and not piece.forgotten:
            self._cache.write(piece.source.name, piece.found)
        with self._lock:
            self._running.remove(self._unwritten.popleft())
            if piece.source.name is None or piece.forgotten:
                self._memory -= piece.size
            else:
                self._resident[piece] = None
            self._written.notify_all()
            if self._unwritten and (self._demanded or self._planned) and self._prefetches < _MOST_PREFETCHES:
                self._wake()
            return bool(self._unwritten)

    def _failed(self, piece: _Piece, error: Exception, began: float) -> None:
        if isinstance(error, Damaged) and not piece.speculative:
            report_damage(self._on_damage, piece.source.obj)
        with self._lock:
            self._running.remove(piece)
            self._prefetches -= piece.speculative
            self._memory -= piece.size
            self._unlist(piece)
            now = time.monotonic()
            silent = isinstance(error, StoreError) and self._last_success.get(piece.store, 0.0) < began
            if silent:
                self._drop_planned()
            if piece.speculative and not (silent and now - piece.awaited_since > _LONG_SILENCE):
                for read, share in piece.waiting:
                    self._request(piece.source, read, share, share)
                return
            victims = [piece]
            # The store has answered nobody for a whole time-out, and each read would wait for its own.
            if silent and now - began > _SLOW_FAILURE:
                victims += [queued for queued in self._demanded if queued.store == piece.store]
                self._demanded = deque(queued for queued in self._demanded if queued.store != piece.store)
            failed = self._fail(victims, error)
        _settle(failed)

    def _fail(self, pieces: list[_Piece], error: Exception) -> list["_Finished"]:
        finished = []
        for piece in pieces:
            self._unlist(piece)
            for read, _ in piece.waiting:
                read.error = error
            finished += _detach_futures(piece)
        return finished


def report_damage(on_damage: Callable[[StoredObject], None], obj: StoredObject) -> None:
    """Tell the owner. The reader must hear of the damage even if it cannot be recorded."""
    try:
        on_damage(obj)
    except Exception:
        log.exception("could not record that object %s is damaged", obj.key)


_Finished = tuple[Future[bytes | memoryview], memoryview | Exception]


def _detach_futures(piece: _Piece) -> list[_Finished]:
    """The futures that this piece completes. Their callbacks must run outside the lock."""
    finished = []
    for read, _ in piece.waiting:
        outcome = read.outcome()
        if read.future and outcome is not None:
            finished.append((read.future, outcome))
            read.future = None
    piece.waiting = []
    return finished


def _settle(finished: list[_Finished]) -> None:
    for future, outcome in finished:
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _closed_error() -> StoreError:
    return StoreError("the volume was closed before this read could finish")
