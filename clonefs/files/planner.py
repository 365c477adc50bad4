"""Decides what to fetch before it is asked for. It does no I/O and knows no clock.

One planner follows the reads of one table, in three ways: along a run of adjoining reads, from a stripe
to the same columns of the next stripes, and from a footer or a small file to the next files'. Each
step is first only predicted, and fetched once a prediction has come true, so a lookup costs nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from cachetools import FIFOCache, LRUCache
from msgspec import Struct

from clonefs.catalog.values import StoredObject
from clonefs.files.pattern import Pattern
from clonefs.files.runs import LEAST_SPILL, SPILL_BACK, Run, extend_run
from clonefs.files.shape import SMALL_FILE, Shape, shape_of

FilePath = tuple[str, ...]
Following = Callable[[FilePath, int], list[tuple[FilePath, StoredObject]]]

_FOOTER_GUESS = 64 << 10
_PADDING = 64 << 10
_FIRST_WINDOW = 24
_NEAR = 16
_WIDEST_WINDOW = 128
_WINDOW_BYTES = 32 << 20
_ALWAYS_PREDICTED = 2
_LONGEST_STRIDE = 100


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
class _Planned:
    """What was asked for of one stripe, as of a revision of the pattern."""

    revision: int = -1
    size: int = 0
    ranges: list[tuple[int, int]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _File:
    path: FilePath
    obj: StoredObject
    next_path: FilePath | None = None
    is_last: bool = False
    footer_read: bool = False
    edges_planned: tuple[int, int] | None = None
    runs: list[Run] = field(default_factory=list)
    stripes_planned: dict[int, _Planned] = field(default_factory=dict)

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
        self._predicted: FIFOCache[tuple[FilePath, int], int] = FIFOCache(4096)
        self._just_walked: FIFOCache[tuple[FilePath, int], tuple[int, int]] = FIFOCache(256)
        self._taken: FIFOCache[tuple[FilePath, int], bool] = FIFOCache(4096)

    def note_walk(self, steps: list[tuple[FilePath, int]]) -> None:
        """A walk from one of the first of these steps would find little that is new."""
        for step in steps[1 : 1 + min(len(steps) // 4, _NEAR // 2)]:
            self._just_walked[step] = self.window, self.reach

    def needs_walk(self, path: FilePath, index: int) -> bool:
        return self._just_walked.pop((path, index), None) != (self.window, self.reach)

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

    def is_surprise(self, path: FilePath, index: int) -> bool:
        return (path, index) not in self._taken and (path, index) not in self._predicted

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
        self._latest_stripe: tuple[_File, int] | None = None
        self._latest_opened: _File | None = None
        self._planned_for = (0, 0)
        self._stride = 0

    def observe(self, path: FilePath, obj: StoredObject, start: int, end: int) -> None:
        """Note a read of `[start, end)`."""
        file = self._file(path, obj)
        if file.size <= SMALL_FILE:
            self._opened(file)
            return
        shape = self._shape(file)
        run = extend_run(file.runs, start, end)
        # Readers guess at a footer's length, and check the magic. Neither says that a column is wanted.
        if run.start >= min(shape.footer_start - SPILL_BACK, file.size - LEAST_SPILL):
            file.footer_read = True
            self._tail_read = max(self._tail_read, min(LEAST_SPILL, file.size - start))
            self._opened(file)
        elif end <= _FOOTER_GUESS and end < shape.bounds[1]:
            self._head_read = max(self._head_read, end)
            self._opened(file)
        else:
            copying = run.start == 0 and not file.footer_read
            looking_up = not self._stripes.window and run.reads_on_from_first_column(shape)
            if ahead := run.read_ahead(shape, file.size, all_columns=copying or looking_up):
                self._want(file, *ahead)
            self._read_columns(file, shape, run, start, end)
            if (run.start, run.end) == (start, end):
                self._guess(file, shape, run)

    def plan(self) -> Iterator[Want]:
        """What to fetch for the reads observed since the last call, the most pressing first."""
        yield from self._drain()
        stripes, self._stripes_to_plan = self._stripes_to_plan, {}
        files, self._openings_to_plan = self._openings_to_plan, []
        if self._latest_stripe and self._stripes.window:
            self._pattern.settle()
            if self._planned_for != (outlook := (self._pattern.revision, self._stripe_reach)):
                self._planned_for = outlook
                stripes[self._latest_stripe] = None
        for file, stripe in stripes:
            self._plan_stripes(file, stripe)
            yield from self._drain()
        for file in files:
            self._plan_openings(file)
            yield from self._drain()

    @property
    def _stripe_reach(self) -> int:
        """A reader that has been opening file after file is going to scan them too."""
        return max(self._stripes.reach, self._openings.reach)

    def _drain(self) -> list[Want]:
        wants, self._wants = self._wants, []
        return wants

    def _opened(self, file: _File) -> None:
        if file.size <= SMALL_FILE and self._openings.is_surprise(file.path, 0):
            self._look_for_stride(file)
        if self._openings.take(file.path, 0):
            self._latest_opened = file
            if self._openings.needs_walk(file.path, 0):
                self._openings_to_plan.append(file)
            for later, levels in islice(self._onward(file), 1, 1 + _ALWAYS_PREDICTED):
                self._openings.predict(later.path, 0, levels)
        if file.footer_read and file.edges_planned is None:
            file.edges_planned = (0, 0)
            self._want(file, self._shape(file).footer_start, file.size)

    def _look_for_stride(self, file: _File) -> None:
        """Before a scan, Polars samples evenly spaced files one after another."""
        earlier, stride, self._stride = self._latest_opened, self._stride, 0
        if earlier is None or earlier.path > file.path:
            return
        for distance, (later, levels) in enumerate(islice(self._onward(earlier), _LONGEST_STRIDE)):
            if later is file:
                self._stride = distance
                if stride and abs(distance - stride) <= 1:
                    self._openings.predict(file.path, 0, levels)
                    self._openings.window = max(self._openings.window, distance)
                return

    def _guess(self, file: _File, shape: Shape, run: Run) -> None:
        """Learning a long chunk from the kernel's short reads alone would take a round trip for each."""
        chunk = run.cut_chunk(shape)
        if chunk is not None and self._pattern.may_guess(shape, chunk):
            end = run.expect(shape, chunk, file.size)
            self._want(file, run.end, end)
            self._pattern.learn(file.path, shape, run.end, end, run.start)

    def _read_columns(self, file: _File, shape: Shape, run: Run, start: int, end: int) -> None:
        self._pattern.learn(file.path, shape, start, end, run.start)
        first = last = run.first_stripe(shape)
        if run.leaves_its_stripe(shape) or run.end == file.size:
            first, last = max(first, shape.stripe_at(start - run.spill)), shape.stripe_at(end - 1)
        for stripe in range(first, last + 1):
            self._latest_stripe = file, stripe
            if self._stripes.take(file.path, stripe):
                self._pattern.age()
                if self._stripes.needs_walk(file.path, stripe):
                    self._stripes_to_plan[file, stripe] = None
                for later, index, levels in islice(
                    self._stripes_from(file, stripe), 1, 1 + _ALWAYS_PREDICTED
                ):
                    self._stripes.predict(later.path, index, levels)
                # Engines read several files at once, so the next may begin before this one ends.
                for later, levels in islice(self._onward(file), 1, 2):
                    self._stripes.predict(later.path, 0, levels)

    def _plan_stripes(self, origin: _File, first: int) -> None:
        budget = _WINDOW_BYTES
        window = self._stripes.window_at(origin.path, first)
        steps: list[tuple[FilePath, int]] = []
        for file, stripe, levels in islice(self._stripes_from(origin, first), window):
            if budget <= 0 or levels > self._stripe_reach:
                break
            steps.append((file.path, stripe))
            self._stripes.predict(file.path, stripe, levels)
            if file is not origin and stripe == 0:
                budget -= self._plan_edges(file)
            budget -= self._plan_stripe(file, stripe, near=len(steps) <= _NEAR)
        self._stripes.note_walk(steps)

    def _plan_stripe(self, file: _File, stripe: int, *, near: bool) -> int:
        if file.size <= SMALL_FILE:
            return 0
        planned = file.stripes_planned.get(stripe) or file.stripes_planned.setdefault(stripe, _Planned())
        # Following each small change of the pattern through the whole window would take a request a sliver.
        if planned.revision != self._pattern.revision and (near or not planned.ranges):
            planned.revision, planned.size, shape = self._pattern.revision, 0, self._shape(file)
            for start, end in self._pattern.ranges(shape, stripe):
                if planned.size >= _WINDOW_BYTES:
                    break
                planned.size += end - start
                if not any(low <= start and end <= high for low, high in planned.ranges):
                    planned.ranges.append((start, padded := min(file.size, _padded(shape, start, end))))
                    self._want(file, start, min(padded, start + _WINDOW_BYTES))
        return planned.size

    def _plan_openings(self, origin: _File) -> None:
        budget, steps = _WINDOW_BYTES, [(origin.path, 0)]
        for file, levels in islice(self._onward(origin), 1, 1 + self._openings.window_at(origin.path, 0)):
            if budget <= 0 or levels > self._openings.reach:
                break
            steps.append((file.path, 0))
            self._openings.predict(file.path, 0, levels)
            budget -= self._plan_edges(file)
        self._openings.note_walk(steps)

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

    def _stripes_from(self, origin: _File, first: int) -> Iterator[tuple[_File, int, int]]:
        for file, levels in self._onward(origin):
            count = self._shape(file).stripe_count if file.size > SMALL_FILE else 1
            for stripe in range(first if file is origin else 0, count):
                yield file, stripe, levels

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


def _padded(shape: Shape, start: int, end: int) -> int:
    """The kernel's spill varies, and a read that misses by one block waits as long as any."""
    ends_in_spill = end - start > LEAST_SPILL and shape.bounds[shape.chunk_at(end)] != end
    return end + _PADDING * ends_in_spill


def _levels_up(origin: FilePath, other: FilePath) -> int:
    for depth, (ours, theirs) in enumerate(zip(origin, other, strict=False)):
        if ours != theirs:
            return len(origin) - depth
    return 0


def _shape_weight(shape: Shape) -> int:
    return min(4096 + 8 * len(shape.bounds) + 128 * len(shape.columns), 1 << 20)
