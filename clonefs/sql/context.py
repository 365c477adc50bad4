"""What a parsed statement runs in, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import pyarrow as pa
from msgspec import Struct, structs

from clonefs.volume import Volume

DEFAULT = "main"
INSTANT = pa.timestamp("us", "UTC")
_STATUS = pa.schema({"status": pa.string()}, {"clonefs": "status"})


class Context(Struct):
    volume: Volume
    #: What `USE` or `--database` chose.
    database: str | None = None
    schema: str | None = None


#: A parsed statement.
Action = Callable[[Context], pa.Table]


def status(text: str) -> pa.Table:
    """The result of a statement that has no rows to give."""
    return pa.table([[text]], schema=_STATUS)


def is_status(result: pa.Table) -> bool:
    return bool(result.schema.equals(_STATUS, check_metadata=True))


def report(*found: Struct) -> pa.Table:
    return pa.Table.from_pylist([structs.asdict(one) for one in found])


def table_of(columns: Mapping[str, pa.DataType], rows: Iterable[Sequence[object]]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(columns, row, strict=True)) for row in rows], pa.schema(columns))
