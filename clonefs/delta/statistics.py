"""The `stats` of an `add` action, from a file's footer. A bound that might be wrong is left out."""

from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import TypeVar

import pyarrow as pa
from msgspec import json

from clonefs.delta.schema import Layout, plain
from clonefs.parquet.bounds import ChunkBounds

#: As Delta's own `dataSkippingNumIndexedCols`.
_MOST_COLUMNS = 32
_LONGEST_TEXT = 32
_LONGEST_COUNT = 19
#: Readers parse a JSON number as a double.
_EXACT_DIGITS = 15
_EPOCH = datetime(1970, 1, 1)
#: Before this, a file of Spark's may count in the Julian calendar, which its reader converts and we do not.
_EARLIEST = datetime(1900, 1, 1)
_PER_MILLISECOND = {"ms": 1, "us": 1000}
#: The most bytes that a bound takes in the log. Floats get none: their bounds say nothing of NaN.
_WIDTHS = {"byte": 4, "short": 6, "integer": 11, "long": 20, "date": 14, "string": _LONGEST_TEXT + 16}
_WIDTHS |= {"timestamp": 28, "timestamp_ntz": 28}
_DECIMAL_WIDTH = _EXACT_DIGITS + 3

_encode = json.Encoder(decimal_format="number").encode
Bound = int | str | Decimal
Ordered = TypeVar("Ordered", int, bytes)


def indexed_columns(layout: Layout) -> dict[str, int]:
    """The columns that get bounds, each with the most bytes that one takes."""
    widths = {}
    for field in layout.columns:
        type = plain(field.type)
        if field.name in layout.partition_columns:
            continue
        if pa.types.is_decimal(type) and type.precision <= _EXACT_DIGITS:
            widths[field.name] = _DECIMAL_WIDTH
        elif isinstance(name := layout.types[field.name], str) and name in _WIDTHS:
            widths[field.name] = _WIDTHS[name]
    return dict(list(widths.items())[:_MOST_COLUMNS])


def room(indexed: dict[str, int]) -> int:
    """The most bytes that bounds add to an action."""
    frame = _logged_size(_statistics({}, {}, {}))
    return frame + sum(
        3 * (_logged_size(name) + 2) + 2 * width + _LONGEST_COUNT for name, width in indexed.items()
    )


def row_count(rows: int | None) -> str:
    return f'{{"numRecords":{rows}}}'


def with_bounds(
    rows: int | None, chunks: dict[bytes, list[ChunkBounds]], in_file: pa.Schema, indexed: dict[str, int]
) -> str:
    least, greatest, nulls = {}, {}, {}
    for name, width in indexed.items():
        claims = chunks.get(name.encode(), [])
        # A reader takes bounds with no count of nulls to mean that there are none.
        if name not in in_file.names or any(chunk.nulls is None or chunk.nulls < 0 for chunk in claims):
            continue
        with suppress(ValueError, OverflowError):
            low, high = _bounds([c for c in claims if c.nulls != c.values], in_file.field(name).type)
            count = sum(chunk.nulls or 0 for chunk in claims)
            if max(_logged_size(low), _logged_size(high)) <= width and count <= (rows or 0):
                least[name], greatest[name], nulls[name] = low, high, count
    return _encode({"numRecords": rows, **_statistics(least, greatest, nulls)}).decode()


def _statistics(
    least: dict[str, Bound], greatest: dict[str, Bound], nulls: dict[str, int]
) -> dict[str, object]:
    # A reader may answer MIN and MAX from bounds that are tight, and those of text and time are not.
    return {"minValues": least, "maxValues": greatest, "nullCount": nulls, "tightBounds": False}


def _logged_size(value: object) -> int:
    """Statistics are JSON inside a JSON string."""
    return len(_encode(_encode(value).decode())) - 2


def _bounds(chunks: list[ChunkBounds], type: pa.DataType) -> tuple[Bound, Bound]:
    """Raises `ValueError` if there are none to trust."""
    pairs = [(chunk.least, chunk.greatest) for chunk in chunks]
    known = [(low, high) for low, high in pairs if low is not None and high is not None]
    if not known or len(known) < len(pairs):
        raise ValueError("a row group has no bounds")
    if pa.types.is_dictionary(type):
        # Arrow's writers have had wrong bounds and counts for these: https://github.com/apache/arrow/issues/15042
        raise ValueError("the column was written from a dictionary")
    if (type := plain(type)) in (pa.string(), pa.large_string(), pa.string_view()):
        return _text_bounds(*_span(known))
    # Several writers have sorted a decimal's bytes wrongly: https://github.com/apache/arrow/issues/42906
    if {len(bound) for pair in known for bound in pair} != {chunks[0].integer_width}:
        raise ValueError("the column is not stored as integers")
    if any(chunk.inexact for chunk in chunks):
        raise ValueError("Spark would take the bounds for the column's MIN and MAX, tight or not")
    number = partial(int.from_bytes, byteorder="little", signed=not pa.types.is_unsigned_integer(type))
    low, high = _span([(number(low), number(high)) for low, high in known])
    if pa.types.is_integer(type):
        return low, high
    if pa.types.is_decimal(type):
        return Decimal(low).scaleb(-type.scale), Decimal(high).scaleb(-type.scale)
    if pa.types.is_date32(type):
        return _after_epoch(timedelta(low)).date().isoformat(), _after_epoch(
            timedelta(high)
        ).date().isoformat()
    if pa.types.is_timestamp(type) and (step := _PER_MILLISECOND.get(type.unit)):
        return _instant(low // step, type), _instant(-(-high // step), type)
    raise ValueError(f"{type} has no bounds")


def _span(pairs: list[tuple[Ordered, Ordered]]) -> tuple[Ordered, Ordered]:
    if any(low > high for low, high in pairs):
        raise ValueError("the writer sorted in another order")
    return min(low for low, _ in pairs), max(high for _, high in pairs)


def _after_epoch(time: timedelta) -> datetime:
    if _EPOCH + time < _EARLIEST:
        raise ValueError("the calendar is unknown")
    return _EPOCH + time


def _instant(milliseconds: int, type: pa.DataType) -> str:
    text = _after_epoch(timedelta(milliseconds=milliseconds)).isoformat(timespec="milliseconds")
    return f"{text}Z" if type.tz else text


def _text_bounds(low: bytes, high: bytes) -> tuple[str, str]:
    least, greatest = _prefix(low.decode()), _prefix(whole := high.decode())
    if greatest != whole:
        greatest = greatest[:-1] + chr(ord(greatest[-1]) + 1)
    return least, greatest


def _prefix(text: str) -> str:
    return text.encode()[:_LONGEST_TEXT].decode(errors="ignore")
