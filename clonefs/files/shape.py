"""A file as the planner sees it: column chunks, in stripes that are worth a request."""

from array import array
from bisect import bisect_right
from itertools import accumulate

from msgspec import Struct

from clonefs.catalog.values import Content
from clonefs.parquet.layout import load_layout

SMALL_FILE = 512 << 10
"""Up to this size a second request costs more than the rest of the file."""

_SMALLEST_STRIPE = 1 << 20
_PLAIN_STRIPE = 4 << 20


class Shape(Struct, frozen=True):
    """Chunk `i` runs from `bounds[i]` to `bounds[i + 1]` and is of `columns[i % len(columns)]`.

    A stripe is one row group, or several tiny ones; stripe `s` starts with chunk `stripes[s]`, and
    `stripes` ends with the number of chunks. A file of another format is one column in equal slices.
    """

    columns: list[int]
    positions: dict[int, int]
    bounds: "array[int]"
    stripes: list[int]

    @property
    def footer_start(self) -> int:
        return self.bounds[-1]

    @property
    def stripe_count(self) -> int:
        return len(self.stripes) - 1

    def chunk_at(self, offset: int) -> int:
        """The chunk that holds a byte, or the nearest one."""
        return bisect_right(self.bounds, offset, 1, len(self.bounds) - 1) - 1

    def stripe_at(self, offset: int) -> int:
        return bisect_right(self.stripes, self.chunk_at(offset)) - 1

    def stripe_start(self, stripe: int) -> int:
        return self.bounds[self.stripes[stripe]]


def shape_of(content: Content) -> Shape:
    """A chunk includes any index or filter that follows it, and one that is out of order is empty."""
    layout = load_layout(content.layout)
    if layout is None or not layout.starts:
        columns = [0]
        bounds = array("q", [*range(0, content.size or 1, _PLAIN_STRIPE), content.size])
    else:
        columns = layout.columns
        bounds = array("q", accumulate([0, *layout.starts[1:], layout.footer_start], max))
    chunks = len(bounds) - 1
    stripes = [0]
    for first in range(len(columns), chunks, len(columns)):
        if bounds[first] - bounds[stripes[-1]] >= _SMALLEST_STRIPE:
            stripes.append(first)
    return Shape(columns, {column: i for i, column in enumerate(columns)}, bounds, [*stripes, chunks])
