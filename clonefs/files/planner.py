"""Decides what to fetch before it is asked for. It does no I/O and knows no clock.

One planner follows the reads of one table, in three ways: along a run of adjoining reads, from a stripe
to the same columns of the next stripes, and from a footer or a small file to the next files'. Each
step is first only predicted, and fetched once a prediction has come true, so a lookup costs nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cachetools import LRUCache
from msgspec import Struct

from clonefs.catalog.values import StoredObject
from clonefs.files.pattern import Pattern
from clonefs.files.shape import SMALL_FILE, Shape, shape_of

FilePath = tuple[str, ...]
Following = Callable[[FilePath, int], list[tuple[FilePath, StoredObject]]]

_SPILL = 320 << 10  # how far past a program's read the kernel may go
_SPILL_BACK = 128 << 10
_FOOTER_GUESS = 64 << 10
_RUN_SLACK = 32 << 10
_RUNS_PER_FILE = 64
_LONG_RUN = 1536 << 10
_LONGEST_READAHEAD = 24 << 20
_FIRST_WINDOW = 6
_WIDEST_WINDOW = 64
_WINDOW_BYTES = 40 << 20
_PREDICTED_BEYOND_WINDOW = 2


class Want(Struct, frozen=True):
    """The bytes `[start, end)` of an object."""

    obj: StoredObject
    start: int
    end: int


def widen(size: int, start: int, end: int) -> tuple[int, int]:
    """What to ask the store for when `[start, end)` of a file is demanded."""
    if size <= SMALL_FILE:
        return 0, size
    if end > size - _FOOTER_GUESS:
        return min(start, size - _FOOTER_GUESS), size
    return start, end


@dataclass(slots=True)
class _Run:
    start: int
    end: int
    planned_end: int = 0


@dataclass(eq=False, slots=True)
class _File:
    path: FilePath
    obj: StoredObject
    next_path: FilePath | None = None
    is_last: bool = False
    footer_read: bool = False
    edges_planned: tuple[int, int] | None = None
    runs: list[_Run] = field(default_factory=list)
    stripes_planned: dict[int, tuple[int, int]] = field(default_factory=dict)  # revision, bytes

    @property
    def size(self) -> int:
        return self.obj.content.size

    @property
    def weight(self) -> int:
        return min(2048 + len(self.obj.content.checksums) + len(self.obj.content.layout), 256 << 10)


class _Track:
    """How far a series of steps, each a stripe or a file, can be trusted to go on.

    `reach` is how many levels up the path a step has been seen to go: 0 within a file, 1 within a
    directory. Nothing farther is fetched, so reading one partition leaves the others alone.
    """

    def __init__(self) -> None:
        self.window = 0
        self.reach = 0
        self._predicted: LRUCache[tuple[FilePath, int], int] = LRUCache(4096)
        self._taken: LRUCache[tuple[FilePath, int], bool] = LRUCache(4096)

    def predict(self, path: FilePath, index: int, levels: int) -> None:
        if levels < self._predicted.get((path, index), levels + 1):
            self._predicted[path, index] = levels

    def take(self, path: FilePath, index: int) -> bool:
        """Note a step, and say whether it is new."""
        if (path, index) in self._taken:
            return False
        levels = self._predicted.pop((path, index), None)
        self._taken[path, index] = levels is not None
        if levels is None:
            self.window //= 2
        else:
            self.window = min(_WIDEST_WINDOW, max(_FIRST_WINDOW, 3 * self.window))
            self.reach = max(self.reach, levels)
        return True

    def window_at(self, path: FilePath, index: int) -> int:
        """How many steps to fetch from this one on: none, if it came as a surprise."""
        return self.window if self._taken.get((path, index)) else 0


class Planner:
    """Give it reads with `observe`, then collect its answer to them with `plan`."""

    def __init__(self, following: Following) -> None:
        self.following = following
        self._files: LRUCache[FilePath, _File] = LRUCache(6 << 20, lambda file: file.weight)
        self._shapes: LRUCache[_File, Shape] = LRUCache(4 << 20, _shape_weight)
        self._pattern = Pattern()
        self._stripes = _Track()
        self._openings = _Track()
        self._head_read = self._tail_read = 0
        self._stripes_to_plan: dict[tuple[_File, int], None] = {}
        self._openings_to_plan: list[_File] = []
        self._wants: list[Want] = []

    def observe(self, path: FilePath, obj: StoredObject, start: int, end: int) -> None:
        """Note a read of `[start, end)`."""
        file = self._file(path, obj)
        if file.size <= SMALL_FILE:
            self._opened(file)
            return
        shape = self._shape(file)
        run = _extend_run(file.runs, start, end)
        # Readers guess at a footer's length, and check the magic. Neither says that a column is wanted.
        if run.start >= min(shape.footer_start - _SPILL_BACK, file.size - _SPILL):
            file.footer_read = True
            self._tail_read = max(self._tail_read, min(_SPILL, file.size - start))
            self._opened(file)
        elif end <= _FOOTER_GUESS:
            self._head_read = max(self._head_read, end)
            self._opened(file)
        else:
            self._read_ahead(file, shape, run)
            self._read_columns(file, shape, run, start, end)

    def plan(self) -> Iterator[Want]:
        """What to fetch for the reads observed since the last call, the most pressing first."""
        yield from self._drain()
        stripes, self._stripes_to_plan = self._stripes_to_plan, {}
        files, self._openings_to_plan = self._openings_to_plan, []
        for file, stripe in stripes:
            self._plan_stripes(file, stripe)
            yield from self._drain()
        for file in files:
            self._plan_openings(file)
            yield from self._drain()

    def _drain(self) -> list[Want]:
        wants, self._wants = self._wants, []
        return wants

    def _opened(self, file: _File) -> None:
        if self._openings.take(file.path, 0):
            self._openings_to_plan.append(file)
        if file.footer_read and file.edges_planned is None:
            file.edges_planned = (0, 0)
            self._want(file, self._shape(file).footer_start, file.size)

    def _read_ahead(self, file: _File, shape: Shape, run: _Run) -> None:
        length = run.end - run.start
        chunk, stripe = shape.chunk_at(run.end - 1), shape.stripe_at(run.end - 1)
        chunk_start, chunk_end = shape.bounds[chunk], shape.bounds[chunk + 1]
        stripe_start, stripe_end = shape.stripe_start(stripe), shape.stripe_start(stripe + 1)
        copying = run.start == 0 and not file.footer_read
        if run.end - max(run.start, stripe_start) <= _SPILL or run.end == chunk_end:
            return
        if stripe and run.start <= shape.stripe_start(stripe - 1) + _SPILL_BACK:
            limit = file.size
        elif copying:
            limit = stripe_end
        else:
            limit = chunk_end if run.end - max(run.start, chunk_start) > _SPILL else run.end
            if length > _LONG_RUN:
                limit = max(limit, min(stripe_end, run.end + length // 2))
        distance = min(8 * length, _LONGEST_READAHEAD)
        end = min(limit, run.end + distance)
        if end > run.planned_end and run.planned_end - run.end < (end - run.end) * 3 // 4:
            self._want(file, max(run.end, run.planned_end), end)
            run.planned_end = end

    def _read_columns(self, file: _File, shape: Shape, run: _Run, start: int, end: int) -> None:
        revision = self._pattern.revision
        self._pattern.learn(shape, start, end, run.start)
        first = shape.stripe_at(start + min(_SPILL_BACK, end - start) // 2)
        for stripe in range(first, max(first, shape.stripe_at(end - _SPILL)) + 1):
            stripe_start = shape.stripe_start(stripe)
            if run.start < stripe_start - _SPILL_BACK and end <= stripe_start + _SPILL:
                continue
            is_new = self._stripes.take(file.path, stripe)
            if is_new:
                self._pattern.age()
            if is_new or revision != self._pattern.revision:
                self._stripes_to_plan[file, stripe] = None

    def _plan_stripes(self, origin: _File, first: int) -> None:
        steps, budget = self._stripes.window_at(origin.path, first), _WINDOW_BYTES
        beyond = 0
        for file, levels in self._onward(origin):
            count = self._shape(file).stripe_count if file.size > SMALL_FILE else 1
            for stripe in range(first if file is origin else 0, count):
                if (file, stripe) != (origin, first):
                    self._stripes.predict(file.path, stripe, levels)
                if steps > 0 and budget > 0 and levels <= self._stripes.reach:
                    if file is not origin and stripe == 0:
                        budget -= self._plan_edges(file)
                    budget -= self._plan_stripe(file, stripe)
                    steps -= 1
                elif (beyond := beyond + 1) > _PREDICTED_BEYOND_WINDOW:
                    break
            # Engines read several files at once, so the next may begin before this one ends.
            if beyond > _PREDICTED_BEYOND_WINDOW and file is not origin:
                return

    def _plan_stripe(self, file: _File, stripe: int) -> int:
        if file.size <= SMALL_FILE:
            return 0
        revision, size = file.stripes_planned.get(stripe, (-1, 0))
        if revision != self._pattern.revision:
            size = 0
            for start, end in self._pattern.ranges(self._shape(file), stripe):
                if size < _WINDOW_BYTES:
                    self._want(file, start, min(end, start + _WINDOW_BYTES))
                    size += end - start
            file.stripes_planned[stripe] = self._pattern.revision, size
        return size

    def _plan_openings(self, origin: _File) -> None:
        steps, budget = self._openings.window_at(origin.path, 0), _WINDOW_BYTES
        beyond = 0
        for file, levels in self._onward(origin):
            if file is origin:
                continue
            self._openings.predict(file.path, 0, levels)
            if steps > 0 and budget > 0 and levels <= self._openings.reach:
                budget -= self._plan_edges(file)
                steps -= 1
            elif (beyond := beyond + 1) >= _PREDICTED_BEYOND_WINDOW:
                return

    def _plan_edges(self, file: _File) -> int:
        """Want what is read on opening a file, and return its size."""
        if file.size <= SMALL_FILE:
            edges = file.size, 0
        elif self._tail_read:
            edges = self._head_read, max(self._tail_read, file.size - self._shape(file).footer_start)
        else:
            edges = self._head_read, 0
        if file.edges_planned != edges:
            file.edges_planned = edges
            self._want(file, file.size - edges[1], file.size)
            self._want(file, 0, edges[0])
        return sum(edges)

    def _want(self, file: _File, start: int, end: int) -> None:
        if start < end:
            self._wants.append(Want(file.obj, start, end))

    def _onward(self, origin: _File) -> Iterator[tuple[_File, int]]:
        """`origin` and the files after it, each with how many levels up the way to it goes."""
        file: _File | None = origin
        while file:
            yield file, _levels_up(origin.path, file.path)
            file = self._after(file)

    def _after(self, file: _File) -> _File | None:
        if file.next_path is not None and file.next_path in self._files:
            return self._files[file.next_path]
        if file.is_last:
            return None
        count = 8 if file.size > 64 << 20 else 64  # a large file's checksums are large too
        listed = [self._file(path, obj) for path, obj in self.following(file.path, count)]
        for earlier, later in zip([file, *listed], listed, strict=False):
            earlier.next_path = later.path
        if len(listed) < count:
            [file, *listed][-1].is_last = True
        return listed[0] if listed else None

    def _file(self, path: FilePath, obj: StoredObject) -> _File:
        file = self._files.get(path)
        if file is None or file.obj.key != obj.key:
            file = self._files[path] = _File(path, obj)
        return file

    def _shape(self, file: _File) -> Shape:
        shape = self._shapes.get(file)
        if shape is None:
            shape = self._shapes[file] = shape_of(file.obj.content)
        return shape


def _levels_up(origin: FilePath, other: FilePath) -> int:
    for depth, (ours, theirs) in enumerate(zip(origin, other, strict=False)):
        if ours != theirs:
            return len(origin) - depth
    return 0


def _shape_weight(shape: Shape) -> int:
    return min(4096 + 8 * len(shape.bounds) + 128 * len(shape.columns), 1 << 20)


def _extend_run(runs: list[_Run], start: int, end: int) -> _Run:
    """The run that a read belongs to. The most recent is kept last."""
    for index in reversed(range(len(runs))):
        run = runs[index]
        if run.start - _RUN_SLACK <= end and start <= run.end + _RUN_SLACK:
            run.start, run.end = min(run.start, start), max(run.end, end)
            del runs[index]
            break
    else:
        run = _Run(start, end)
        del runs[:-_RUNS_PER_FILE]
    runs.append(run)
    return run
