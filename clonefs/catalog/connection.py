"""What the catalog needs of a database. Queries are written once, in the SQL that both share."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol, TypeVar

from clonefs.errors import CatalogUnavailable

T = TypeVar("T")
Row = tuple[Any, ...]

#: How long a caller waits for the write lock, or for a server that has gone away.
PATIENCE_SECONDS = 30.0
#: How long `Database.erase_deleted` waits for readers.
READERS_SECONDS = 5.0
HELD_BY_READER = "a reader is still using them"
_IDS_PER_STATEMENT = 1000
STREAMED_ROWS = 500
#: A row may hold megabytes of checksums, and PostgreSQL takes no statement of over 1 GB.
BYTES_PER_BATCH = 16 << 20


class ConnectionLost(CatalogUnavailable):
    """The connection broke. A transaction that was being committed may have landed."""


class Connection(Protocol):
    """One connection, used by one thread at a time. Parameters are `?`; `now_ns()` is its clock."""

    def rows(self, sql: str, params: Sequence[object] = ()) -> list[Row]: ...

    def run(self, sql: str, params: Sequence[object] = ()) -> None: ...

    def run_many(self, sql: str, params: Sequence[Sequence[object]]) -> None: ...

    def stream(self, sql: str, params: Sequence[object] = ()) -> Iterator[list[Row]]:
        """The rows in batches, for results that may not fit in memory."""

    def has_catalog(self) -> bool:
        """Whether the catalog's tables exist."""

    def keep_no_samples(self) -> None:
        """Have the query planner keep no copies of names, where a purge could not erase them."""

    def newest_seq(self) -> int:
        """The volume's sequence number, in one statement that needs no transaction."""

    def begin_read(self) -> None:
        """Start a snapshot, which blocks no writer."""

    def begin_write(self) -> None:
        """Start the volume's only write transaction."""

    def commit(self) -> None: ...

    def rollback(self) -> None: ...

    def close(self) -> None: ...


class Database(Protocol):
    """Where a catalog lives."""

    #: With no server, a query waits for no network, and a forked child inherits a connection's locks.
    is_in_process: bool

    @property
    def location(self) -> str:
        """A path or URL for messages, with no secret in it."""

    def create(self) -> None:
        """Make room for a catalog, unless there is some."""

    def connect(self) -> Connection: ...

    def identity(self) -> str:
        """A value that a copy or a restored backup of this database does not share."""

    def is_sound(self) -> bool:
        """False if the database's own files are corrupt. It may take as long as reading them."""

    def set_aside(self, label: str) -> str:
        """Move the catalog out of the way, whole, and say where it is now."""

    def erase_deleted(self) -> str | None:
        """Rewrite the database's files without what was deleted, or say what prevents it."""


def batched(values: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(values)
    while batch := list(islice(iterator, size)):
        yield batch


def batched_by_size(sized: Iterable[tuple[T, int]], limit: int) -> Iterator[list[T]]:
    """Each batch ends with the value that takes it past the limit."""
    batch, total = [], 0
    for value, size in sized:
        batch.append(value)
        if (total := total + size) > limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def rows_for(db: Connection, sql: str, ids: Iterable[object], *params: object) -> list[Row]:
    """Run `sql` for any number of `ids`, which stand at `{ids}`, after every other parameter."""
    return [
        row
        for batch in batched(ids, _IDS_PER_STATEMENT)
        for row in db.rows(sql.format(ids=",".join("?" * len(batch))), (*params, *batch))
    ]


def insert(db: Connection, into: str, rows: Sequence[Row]) -> None:
    """`into` is a table, with its columns in brackets unless the rows have them all."""
    if rows:
        db.run_many(f"INSERT INTO {into} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def run_for(db: Connection, sql: str, ids: Iterable[object], *params: object) -> None:
    """As `rows_for`, for a statement that returns nothing."""
    for batch in batched(ids, _IDS_PER_STATEMENT):
        db.run(sql.format(ids=",".join("?" * len(batch))), (*params, *batch))
