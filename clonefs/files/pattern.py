"""Which parts of which columns a scan reads."""

from clonefs.files.shape import Shape

_STEP = 16 << 10
_SLACK = 64 << 10
_JOINED_GAP = 96 << 10  # cheaper to fetch than a request is to make
_LONGEST_PART = 8 << 20  # the rest of a longer chunk is read ahead when the reader gets there
_STRIPES_REMEMBERED = 24


class Pattern:
    """How many bytes at the head and at the tail of each column's chunks are read.

    The kernel reads a little past both ends of what a program wants. Taking each column that is touched
    as wanted would fetch its neighbours whole; this repeats only the spill.
    """

    def __init__(self) -> None:
        self.revision = 0
        self._wanted: dict[int, tuple[int, int]] = {}
        self._lately: dict[int, tuple[int, int]] = {}
        self._stripes = 0

    def learn(self, shape: Shape, start: int, end: int, run_start: int) -> None:
        """Note a read of `[start, end)`, which continues reads from `run_start` on."""
        for chunk in range(shape.chunk_at(start), shape.chunk_at(end - 1) + 1):
            low, high = shape.bounds[chunk], shape.bounds[chunk + 1]
            column = shape.columns[chunk % len(shape.columns)]
            known = self._wanted.get(column, (0, 0))
            head, tail = self._lately.get(column, (0, 0))
            if run_start <= low + _SLACK and (run_start <= low or end < high):
                head = max(head, _rounded(min(end, high) - low))
            elif end >= high - known[1] - _SLACK:
                tail = max(tail, _rounded(high - run_start))
            else:
                continue
            self._lately[column] = head, tail
            if head > known[0] or tail > known[1]:
                self._wanted[column] = max(head, known[0]), max(tail, known[1])
                self.revision += 1

    def age(self) -> None:
        """Note that another stripe was begun. Columns that are no longer read drop out."""
        self._stripes += 1
        if self._stripes % _STRIPES_REMEMBERED == 0:
            self._wanted, self._lately = self._lately, {}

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
                for start, end in ((low, low + head), (high - tail, high)):
                    start, end = max(start, low), min(end, high)
                    if start == end:
                        continue
                    if joined and start - joined[-1][1] <= _JOINED_GAP:
                        start = min(start, joined.pop()[0])
                    joined.append((start, end))
        return joined


def _rounded(length: int) -> int:
    return min(_LONGEST_PART, -(-length // _STEP) * _STEP)
