"""A catalog in the schema `clonefs` of a PostgreSQL database, for any number of hosts."""

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from urllib.parse import unquote

import psycopg
import tenacity

from clonefs.catalog.connection import (
    BYTES_PER_BATCH,
    HELD_BY_READER,
    PATIENCE_SECONDS,
    READERS_SECONDS,
    STREAMED_ROWS,
    ConnectionLost,
    Row,
    batched,
    batched_by_size,
)
from clonefs.errors import CatalogUnavailable, InvalidInput

_WRITE_LOCK = int.from_bytes(b"clonefs")
# A writer that is paused or cut off must not keep the other hosts waiting for longer.
_IDLE_WRITER_SECONDS = 10
#: Set for each transaction: behind a pooler, a session's settings are lost, or reach its other clients.
_SETTINGS = {
    "search_path": "clonefs",
    "synchronous_commit": "on",
    "jit": "off",
    # Every query has an index; a plan made while a table was tiny would go on scanning it.
    "enable_seqscan": "off",
    # A limit that is meant for the server's other users would end every `recover` and `fsck`.
    "statement_timeout": "0",
    "lock_timeout": f"{PATIENCE_SECONDS:.0f}s",
    "tcp_user_timeout": f"{_IDLE_WRITER_SECONDS}s",
}
_SET_ALL = "".join(f"SET LOCAL {name} = '{value}'; " for name, value in _SETTINGS.items())
_ROWS_PER_INSERT = 500
_DEFAULT_OPTIONS: dict[str, str | int] = {
    # A standby may lag, and then shows files whose data has been collected.
    "target_session_attrs": "primary",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}
_COLUMNS_WITH_PATHS = {
    "entries": ("name", "body"),
    "objects": ("key",),
    "transactions": ("touched",),
    "records": ("body",),
    "items": ("name", "body"),
    "versions": ("body",),
}
# Nobody is held up meanwhile, and a standby reports its snapshots only every 10 s.
_OLDER_SNAPSHOTS_SECONDS = 15.0
# A rewrite keeps every row that a session, a standby or a replication slot may still see. Only a
# plain vacuum does not count.
_OLDER_SNAPSHOTS = (
    "SELECT 1 FROM (SELECT backend_xmin FROM pg_stat_activity"
    " WHERE (datname = current_database() OR datname IS NULL)"
    " AND (backend_type IS DISTINCT FROM 'autovacuum worker' OR strpos(query, 'ANALYZE') > 0)"
    " UNION ALL SELECT xmin FROM pg_replication_slots) AS held"
    " WHERE age(backend_xmin) > age(CAST(? AS text)::xid)"
)
_typed_urls: dict[str, str] = {}


def without_password(url: str) -> str:
    # As libpq reads it, and `urlsplit` does not: a password may hold `#`, `?` and `[`, and `+` is no space.
    place, _, query = re.sub(r"^(\w+://[^:@/]*):(?:[^/?]*|[^/@]*)@", r"\1@", url).partition("?")
    kept = [pair for pair in query.split("&") if pair and "password" not in unquote(pair.partition("=")[0])]
    return f"{place}?{'&'.join(kept)}" if kept else place


def remember_password(url: str) -> str:
    """The URL as it may be written to disk. Only this process goes on using the password in it."""
    public = without_password(url)
    _typed_urls[public] = url
    return public


class PostgresDatabase:
    is_in_process = False

    def __init__(self, url: str) -> None:
        self._url = _typed_urls.get(url, url)
        self._has_answered = False

    @property
    def location(self) -> str:
        return without_password(self._url)

    def create(self) -> None:
        with closing(self.connect()) as connection:
            [(encoding,)] = connection.rows("SELECT current_setting('server_encoding')")
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise InvalidInput(
                    f"the database {self.location} is in {encoding}, which cannot hold every file's name."
                    " Make one with `createdb --encoding=UTF8 --template=template0`."
                )
            connection.begin_write()
            if not connection.rows("SELECT 1 FROM pg_namespace WHERE nspname = 'clonefs'"):
                connection.run("CREATE SCHEMA clonefs")
            connection.commit()

    def connect(self) -> "PostgresConnection":
        # A server that has never answered is a mistyped URL; one that has is restarting.
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(psycopg.OperationalError),
            stop=tenacity.stop_after_delay(PATIENCE_SECONDS if self._has_answered else 0),
            wait=tenacity.wait_exponential(0.05, max=1),
            reraise=True,
        )
        try:
            connection = retrying(self._open)
        except psycopg.ProgrammingError as error:
            raise InvalidInput(f"{self.location} is not a valid PostgreSQL URL.") from error
        except psycopg.Error as error:
            raise CatalogUnavailable(
                f"cannot reach the catalog {self.location}: {_first_line(error)}. Check the server, and"
                " give any password through PGPASSWORD or ~/.pgpass."
            ) from error
        self._has_answered = True
        return PostgresConnection(connection, self.location)

    def _open(self) -> psycopg.Connection[Row]:
        options = _DEFAULT_OPTIONS | psycopg.conninfo.conninfo_to_dict(self._url)
        connection = psycopg.connect(
            psycopg.conninfo.make_conninfo("", **options),
            client_encoding="UTF8",
            autocommit=True,
            cursor_factory=psycopg.RawCursor,
        )
        connection.server_cursor_factory = psycopg.RawServerCursor
        # A pooler makes up a process id, and may send the next transaction where nothing was prepared.
        if connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,):
            connection.prepare_threshold = None
        return connection

    def identity(self) -> str:
        with closing(self.connect()) as connection:
            [(cluster, database)] = connection.rows(
                "SELECT system_identifier, (SELECT oid FROM pg_database WHERE datname = current_database())"
                " FROM pg_control_system()"
            )
        return f"cluster {cluster} database {database}"

    def is_sound(self) -> bool:
        # The server's files are its own to check.
        return True

    def set_aside(self, label: str) -> str:
        schema = "clonefs_" + re.sub(r"\W", "_", label.lower())
        with closing(self.connect()) as connection:
            connection.begin_write()
            connection.run(f"ALTER SCHEMA clonefs RENAME TO {schema}")
            connection.commit()
        return f"the schema {schema} of {self.location}"

    def erase_deleted(self) -> str | None:
        with closing(self.connect()) as connection:
            [(now,)] = connection.rows("SELECT (txid_current() % 4294967296)::text")
            deadline = time.monotonic() + _OLDER_SNAPSHOTS_SECONDS
            while connection.rows(_OLDER_SNAPSHOTS, (now,)):
                if time.monotonic() > deadline:
                    return HELD_BY_READER
                time.sleep(0.05)
            try:
                for table in _COLUMNS_WITH_PATHS:
                    # Not VACUUM FULL, which passes over the tables of another role and calls that success.
                    # Everybody else queues behind a statement that waits for its lock.
                    connection.run(
                        f"BEGIN; {_SET_ALL} SET LOCAL lock_timeout = '{READERS_SECONDS}s';"
                        f" CLUSTER {table} USING {table}_pkey; ANALYZE {table}; COMMIT"
                    )
            except CatalogUnavailable as error:
                if isinstance(error.__cause__, psycopg.errors.LockNotAvailable):
                    return HELD_BY_READER
                if isinstance(error.__cause__, psycopg.errors.InsufficientPrivilege):
                    return "only the role that owns its tables may do that"
                raise
        return None


class PostgresConnection:
    def __init__(self, connection: psycopg.Connection[Row], location: str) -> None:
        self._db = connection
        self._location = location
        self._cursors = itertools.count()
        self._only_reads = False

    def rows(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        with self._explaining():
            return self._db.execute(_translate(sql), params, binary=True).fetchall()

    def run(self, sql: str, params: Sequence[object] = ()) -> None:
        with self._explaining():
            self._db.execute(_translate(sql), params or None)

    def run_many(self, sql: str, params: Sequence[Sequence[object]]) -> None:
        # Not `executemany`: the server never times out a client that is paused inside its pipeline.
        values = re.search(r"(?<=VALUES )\([^()]*\)", sql)
        sized = ((row, sum(len(value) for value in row if isinstance(value, bytes))) for row in params)
        for batch in batched_by_size(sized, BYTES_PER_BATCH):
            for rows in batched(batch, _ROWS_PER_INSERT if values else 1):
                statement = sql.replace(values[0], ",".join([values[0]] * len(rows)), 1) if values else sql
                self.run(statement, [value for row in rows for value in row])

    def stream(self, sql: str, params: Sequence[object] = ()) -> Iterator[list[Row]]:
        with self._explaining(), self._db.cursor(f"scan{next(self._cursors)}", binary=True) as cursor:
            cursor.execute(_translate(sql), params)
            while rows := cursor.fetchmany(STREAMED_ROWS):
                yield rows

    def has_catalog(self) -> bool:
        return bool(
            self.rows("SELECT 1 FROM pg_tables WHERE schemaname = 'clonefs' AND tablename = 'volume'")
        )

    def keep_no_samples(self) -> None:
        for table, columns in _COLUMNS_WITH_PATHS.items():
            self.run(f"ALTER TABLE {table} {', '.join(f'ALTER {one} SET STATISTICS 0' for one in columns)}")

    def newest_seq(self) -> int:
        return int(self.rows("SELECT seq FROM clonefs.volume")[0][0])

    def begin_read(self) -> None:
        self._only_reads = True
        self.run(
            f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_SET_ALL}"
            " SET LOCAL idle_in_transaction_session_timeout = 0"
        )

    def begin_write(self) -> None:
        self._only_reads = False
        self.run(
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SET_ALL}"
            f" SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_WRITER_SECONDS}s';"
            f" SELECT pg_advisory_xact_lock({_WRITE_LOCK})"
        )

    def commit(self) -> None:
        with self._explaining():
            self._db.commit()

    def rollback(self) -> None:
        with self._explaining():
            # At a rollback psycopg discards every prepared statement, in a round trip of its own.
            if self._only_reads:
                self._db.commit()
            else:
                self._db.rollback()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            kind = ConnectionLost if self._db.closed else CatalogUnavailable
            raise kind(f"the catalog {self._location} failed: {_first_line(error)}.") from error


@lru_cache(maxsize=1024)
def _translate(sql: str) -> str:
    if sql.lstrip().startswith(("CREATE TABLE", "ALTER TABLE")):
        # Names sort by their bytes, as in SQLite and in Python.
        sql = re.sub(r"\bTEXT\b", 'TEXT COLLATE "C"', sql)
        return sql.replace(" BLOB", " BYTEA").replace(" INTEGER", " BIGINT").replace(" WITHOUT ROWID", "")
    now = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint * 1000"
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).replace("now_ns()", now)


def _first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].split()).rstrip(".")
