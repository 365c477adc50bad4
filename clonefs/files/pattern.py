"""Which parts of which columns a scan reads."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import median_high

from clonefs.files.runs import PAGE
from clonefs.files.shape import Shape

_STEP = 8 << 10
_SLACK = 64 << 10
_JOINED_GAP = 64 << 10  # cheaper to fetch than a request is to make
_WIDEST_JOINED_GAP = 256 << 10
_TRIFLE = 32 << 10  # not worth the risk of a request of its own
_LONGEST_PART = 8 << 20  # the rest of a longer chunk is read ahead when the reader gets there
_SAMPLES = 40
_JUDGED = 8
_GUESSES = 8
_HALF_LIFE = 12  # in stripes

# Against the column that is read most. The first is low because several queries may share a table.
_WHOLE_SHARE = 0.25
_PARTIAL_SHARE = 0.7


@dataclass(slots=True)
class _Sample:
    head: int = 0
    tail: int = 0
    whole: bool = False


@dataclass(slots=True)
class _Column:
    stripes: float = 0.0
    samples: dict[Hashable, _Sample] = field(default_factory=dict)


class Pattern:
    """How many bytes at the head and at the tail of each column's chunks are read.

    The kernel reads past both ends of what a program wants, now and then by megabytes. Taking each
    column that is touched as wanted would fetch its neighbours whole; this repeats only the usual spill.
    """

    def __init__(self) -> None:
        self.revision = 0
        self._columns: dict[int, _Column] = {}
        self._wanted: dict[int, tuple[int, int]] = {}
        self._guesses: Counter[int] = Counter()
        self._stripes = 0
        self._changed = False

    def learn(self, file: Hashable, shape: Shape, start: int, end: int, run_start: int) -> None:
        """Note a read of `[start, end)`, which continues reads from `run_start` on."""
        width = len(shape.columns)
        for chunk in range(shape.chunk_at(start), shape.chunk_at(end - 1) + 1):
            low, high = shape.bounds[chunk], shape.bounds[chunk + 1]
            from_head, to_tail = run_start <= low + _SLACK, end >= high
            # Reads are rounded to pages, and blocks are too, so such an edge comes with its neighbour.
            is_rounding = min(end, high) - max(run_start, low) < min(PAGE, high - low)
            if is_rounding or not (from_head or to_tail):
                continue
            sample = self._sample(shape.columns[chunk % width], (file, chunk // width))
            if run_start <= low or not to_tail:
                sample.head = max(sample.head, min(end, high) - low)
            else:
                sample.tail = max(sample.tail, high - run_start)
            sample.whole = sample.head + sample.tail >= min(high - low, _LONGEST_PART)
            self._changed = True

    def may_guess(self, shape: Shape, chunk: int) -> bool:
        """Whether to take a chunk as read whole before it is. Soon only what was really read counts."""
        column = shape.columns[chunk % len(shape.columns)]
        self._guesses[column] += 1
        return self._guesses[column] <= _GUESSES

    def age(self) -> None:
        """Note that another stripe was begun. Columns that are no longer read drop out."""
        self._stripes += 1
        if self._stripes % _HALF_LIFE == 0:
            for column in self._columns.values():
                column.stripes /= 2
            self._columns = {key: column for key, column in self._columns.items() if column.stripes > 0.25}

    def settle(self) -> None:
        """Let `ranges` reflect what was learned. `revision` rises if more is wanted than before."""
        if not self._changed:
            return
        self._changed = False
        most = max((column.stripes for column in self._columns.values()), default=0)
        before, self._wanted = self._wanted, {}
        grew = False
        for key, column in self._columns.items():
            samples = list(column.samples.values())
            # The newest show a change first. Only the oldest are sure to be finished when many threads read.
            views = [_parts(column.stripes / most, some) for some in (samples[:_JUDGED], samples[-_JUDGED:])]
            head, tail = max(views, key=sum)
            if not head + tail:
                continue
            self._wanted[key] = head, tail = _rounded(head), _rounded(tail)
            known = before.get(key, (0, 0))
            grew |= head > known[0] or tail > known[1]
        self.revision += grew

    def ranges(self, shape: Shape, stripe: int) -> list[tuple[int, int]]:
        """The same parts of a stripe, in order, with near ones joined."""
        wanted = sorted(
            (shape.positions[column], *parts)
            for column, parts in self._wanted.items()
            if column in shape.positions
        )
        joined: list[tuple[int, int]] = []
        for group in range(shape.stripes[stripe], shape.stripes[stripe + 1], len(shape.columns)):
            for position, head, tail in wanted:
                low, high = shape.bounds[group + position], shape.bounds[group + position + 1]
                if 4 * (head + tail) >= 3 * (high - low) and high - low <= _LONGEST_PART:
                    head, tail = high - low, 0
                for start, end in ((low, min(high, low + head)), (max(low, high - tail), high)):
                    if start == end:
                        continue
                    if joined and _is_worth_joining(*joined[-1], start):
                        start = min(start, joined.pop()[0])
                    joined.append((start, end))
        return joined

    def _sample(self, key: int, row_group: Hashable) -> _Sample:
        column = self._columns.get(key) or self._columns.setdefault(key, _Column())
        sample = column.samples.get(row_group)
        if sample is None:
            column.stripes += 1
            if len(column.samples) == _SAMPLES:
                del column.samples[next(iter(column.samples))]
            sample = column.samples[row_group] = _Sample()
        return sample


def _is_worth_joining(start: int, end: int, next_start: int) -> bool:
    return next_start - end <= min(_JOINED_GAP + (end - start) // 4, _WIDEST_JOINED_GAP)


def _parts(share: float, samples: list[_Sample]) -> tuple[int, int]:
    """The head and tail to fetch of a column that is touched `share` as often as any."""
    whole = [sample for sample in samples if sample.whole]
    if whole and share * len(whole) / len(samples) >= _WHOLE_SHARE:
        return max(sample.head + sample.tail for sample in whole), 0
    head, tail = _usual([sample.head for sample in samples]), _usual([sample.tail for sample in samples])
    return (head, tail) if share >= (_WHOLE_SHARE if head + tail <= _TRIFLE else _PARTIAL_SHARE) else (0, 0)


def _usual(lengths: list[int]) -> int:
    ceiling = median_high(lengths) + _TRIFLE
    return max(length for length in lengths if length <= ceiling)


def _rounded(length: int) -> int:
    return min(_LONGEST_PART, -(-length // _STEP) * _STEP)
