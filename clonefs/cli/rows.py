"""Rows of any Arrow type, as JSON and as a table for people."""

import math
from collections.abc import Iterator
from decimal import Decimal
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw, json

from clonefs.cli.output import print_fields, print_table, printable

_WIDEST_SINGLE_ROW = 12


def as_objects(rows: pa.Table | pa.RecordBatch) -> list[dict[str, Any]]:
    """For `print_json`. Times are ISO 8601, decimals keep every digit, and bytes are base64."""
    names = list(_distinct(rows.schema.names))
    return [dict(zip(names, row, strict=True)) for row in zip(*map(_values, rows.columns), strict=True)]


def print_rows(rows: pa.Table | pa.RecordBatch) -> None:
    names = list(_distinct(rows.schema.names))
    cells = [[_cell(value) for value in row.values()] for row in as_objects(rows)]
    if len(cells) == 1 and len(names) > _WIDEST_SINGLE_ROW:
        print_fields(zip(names, cells[0], strict=True))
    elif names:
        numeric = [name for name, kind in zip(names, rows.schema.types, strict=True) if _is_number(kind)]
        print_table([printable(name) for name in names], cells, numeric=numeric)


def _distinct(names: list[str]) -> Iterator[str]:
    """A join may give two columns one name, and an object would keep only the last."""
    seen: set[str] = set()
    for name in names:
        free = (new for n in count(1) if (new := f"{name}_{n}") not in seen and new not in names)
        seen.add(chosen := next(free) if name in seen else name)
        yield chosen


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    if isinstance(column, pa.ChunkedArray):
        return [value for chunk in column.chunks for value in _values(chunk)]
    kind = column.type
    if pa.types.is_struct(kind):
        fields: list[dict[str, Any]] = [{} for _ in range(len(column))]
        for field, inner in zip(kind, column.flatten(), strict=True):
            for row, value in zip(fields, _values(inner), strict=True):
                row[field.name] = value
        return [
            row if valid else None for row, valid in zip(fields, column.is_valid().to_pylist(), strict=True)
        ]
    if pa.types.is_map(kind):
        pairs = _values(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        return [None if row is None else {_cell(k): v for k, v in map(dict.values, row)} for row in pairs]
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        items = iter(_values(column.flatten()))
        return [
            None if n is None else [next(items) for _ in range(n)]
            for n in pc.list_value_length(column).to_pylist()
        ]
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        # Through Arrow, since Python has neither nanoseconds nor years past 9999.
        plain = column.cast(pa.timestamp(kind.unit)) if pa.types.is_timestamp(kind) else column
        zone = "Z" if getattr(kind, "tz", None) else ""
        return [text and _trimmed(text) + zone for text in plain.cast(pa.string()).to_pylist()]
    return [_plain(value) for value in column.to_pylist()]


def _trimmed(moment: str) -> str:
    whole, _, fraction = moment.replace(" ", "T").partition(".")
    return f"{whole}.{fraction}" if fraction.strip("0") else whole


def _plain(value: object) -> object:
    if isinstance(value, Decimal):
        return Raw(f"{value:f}".encode())
    if isinstance(value, float) and not math.isfinite(value):
        # JSON has no such numbers, and `null` would be another value.
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, pa.MonthDayNano):
        return f"P{value.months}M{value.days}DT{Decimal(value.nanoseconds) / 10**9:f}S"
    return value


def _cell(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return repr(value)[2:-1]
    return "NULL" if value is None else json.encode(value).decode().strip('"')
