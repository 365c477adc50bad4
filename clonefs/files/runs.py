"""Runs of adjoining reads in one file, and how far to read ahead of each."""

from dataclasses import dataclass

from clonefs.files.shape import Shape

# How far the kernel may read around what a program asked for. Its windows grow with the program's reads.
SPILL_BACK = 128 << 10
LEAST_SPILL = 320 << 10
_MOST_SPILL = 2560 << 10

PAGE = 4096
_KERNEL_READ = 128 << 10
#: What the kernel usually adds to the end of a read that is longer than one of its own.
_TRAIL = 2 * _KERNEL_READ
_LONGEST_GUESS = 2 << 20
_LEAST_STEP = 512 << 10
_SLACK = 16 << 10
_RUNS_PER_FILE = 64
_LONGEST_READAHEAD = 24 << 20


@dataclass(slots=True)
class Run:
    """The bytes `[start, end)` were read, and those up to `planned_end` asked for ahead."""

    start: int
    end: int
    spill: int = LEAST_SPILL
    planned_end: int = 0

    def first_stripe(self, shape: Shape) -> int:
        return shape.stripe_at(self.start + min(SPILL_BACK, self.end - self.start) // 2)

    def leaves_its_stripe(self, shape: Shape) -> bool:
        """Whether the program itself, and not only the kernel, has read on into another stripe."""
        return self.end > shape.stripe_start(self.first_stripe(shape) + 1) + self.spill

    def reads_on_from_first_column(self, shape: Shape) -> bool:
        first = shape.stripes[self.first_stripe(shape)]
        return self.start <= shape.bounds[first] and self.end > shape.bounds[first + 1] + self.spill

    def cut_chunk(self, shape: Shape) -> int | None:
        """For a run of one read: the chunk that the program is reading whole, if the kernel cut it short.

        The kernel adds nothing to a first read, so one that starts with a chunk wants all that it touches.
        """
        starts_a_chunk = shape.bounds[shape.chunk_at(self.start + PAGE - 1)] >= self.start
        chunk = shape.chunk_at(self.end - PAGE)
        is_cut = self.end - self.start == _KERNEL_READ and self.end < shape.bounds[chunk + 1]
        return chunk if starts_a_chunk and is_cut else None

    def expect(self, shape: Shape, chunk: int, size: int) -> int:
        """Where the run will end if it goes through `chunk`. The caller fetches up to there."""
        self.planned_end = min(shape.bounds[chunk + 1] + _TRAIL, self.end + _LONGEST_GUESS, size)
        return self.planned_end

    def read_ahead(self, shape: Shape, size: int, *, all_columns: bool) -> tuple[int, int] | None:
        """The next range to fetch, if it is time for one."""
        length = self.end - self.start
        if length <= LEAST_SPILL:
            return None
        limit = min(size, self._limit(shape, size, all_columns))
        end = min(limit, self.end + min(8 * length, _LONGEST_READAHEAD))
        if end <= max(self.end, self.planned_end):
            return None
        # Waiting until a good part is used up keeps the requests large.
        if end < limit and 4 * (self.planned_end - self.end) > 3 * (end - self.end):
            return None
        start, self.planned_end = max(self.end, self.planned_end), end
        return start, end

    def _limit(self, shape: Shape, size: int, all_columns: bool) -> int:
        """The end of the largest thing (file, stripe or chunk) that this run seems to read whole."""
        stripe = self.first_stripe(shape)
        stripe_start, stripe_end = shape.stripe_start(stripe), shape.stripe_start(stripe + 1)
        if self.leaves_its_stripe(shape) and self.end - self.start > stripe_end - stripe_start:
            return size
        trail = _TRAIL if self.spill == LEAST_SPILL else 0
        if all_columns:
            return stripe_end + (LEAST_SPILL + SPILL_BACK if self.start == 0 else trail)
        first, chunk = shape.chunk_at(self.start + SPILL_BACK), shape.chunk_at(self.end - 1)
        if chunk == first or self.end - shape.bounds[chunk] > self.spill:
            return shape.bounds[chunk + 1] + trail
        beyond_first = self.end - shape.bounds[first + 1]
        if beyond_first > 2 * self.spill and self.end != shape.bounds[chunk + 1]:
            return min(stripe_end, (self.end + beyond_first // 2) // _LEAST_STEP * _LEAST_STEP)
        return self.end


def extend_run(runs: list[Run], start: int, end: int) -> Run:
    """The run that a read belongs to. The most recent is kept last."""
    for index in reversed(range(len(runs))):
        run = runs[index]
        if run.start - _SLACK <= end and start <= run.end + _SLACK:
            run.start, run.end = min(run.start, start), max(run.end, end)
            del runs[index]
            break
    else:
        run = Run(start, end)
        del runs[:-_RUNS_PER_FILE]
    if end - start > LEAST_SPILL:
        run.spill = min(_MOST_SPILL, max(run.spill, 3 * (end - start)))
    runs.append(run)
    return run
