"""A catalog in the schema `clonefs` of a PostgreSQL database, for any number of hosts."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from urllib.parse import unquote

import psycopg
import tenacity

from clonefs.catalog.connection import PATIENCE_SECONDS, STREAMED_ROWS, ConnectionLost, Row, batched
from clonefs.errors import CatalogUnavailable, InvalidInput

_WRITE_LOCK = int.from_bytes(b"clonefs")
# A writer that is paused or cut off must not keep the other hosts waiting for longer.
_IDLE_WRITER_SECONDS = 10
_SETTINGS = (
    "SET search_path = clonefs; SET synchronous_commit = on; SET jit = off;"
    # Every query has an index; a plan made while a table was tiny would go on scanning it.
    f" SET enable_seqscan = off; SET lock_timeout = '{PATIENCE_SECONDS:.0f}s';"
    f" SET tcp_user_timeout = '{_IDLE_WRITER_SECONDS}s'; SET client_encoding = 'UTF8'"
)
_ROWS_PER_INSERT = 500
_DEAD_PEER = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}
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
        options = _DEAD_PEER | psycopg.conninfo.conninfo_to_dict(self._url)
        connection = psycopg.connect(
            psycopg.conninfo.make_conninfo("", **options), autocommit=True, cursor_factory=psycopg.RawCursor
        )
        connection.server_cursor_factory = psycopg.RawServerCursor
        connection.execute(_SETTINGS)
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

    def scrub(self) -> bool:
        with closing(self.connect()) as connection:
            # Everybody else queues behind a statement that waits for its lock.
            connection.run("SET lock_timeout = '5s'")
            try:
                connection.run(
                    "VACUUM (FULL, ANALYZE) entries, objects, transactions, records, items, versions"
                )
            except CatalogUnavailable as error:
                if isinstance(error.__cause__, psycopg.errors.LockNotAvailable):
                    return False
                raise
        return True


class PostgresConnection:
    def __init__(self, connection: psycopg.Connection[Row], location: str) -> None:
        self._db = connection
        self._location = location
        self._cursors = itertools.count()

    def rows(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        with self._explaining():
            return self._db.execute(_translate(sql), params, binary=True).fetchall()

    def run(self, sql: str, params: Sequence[object] = ()) -> None:
        with self._explaining():
            self._db.execute(_translate(sql), params or None)

    def run_many(self, sql: str, params: Sequence[Sequence[object]]) -> None:
        # Not `executemany`: the server never times out a client that is paused inside its pipeline.
        values = re.search(r"(?<=VALUES )\([^()]*\)", sql)
        for rows in batched(params, _ROWS_PER_INSERT if values else 1):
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

    def begin_read(self) -> None:
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def begin_write(self) -> None:
        self.run(
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f" SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_WRITER_SECONDS}s';"
            f" SELECT pg_advisory_xact_lock({_WRITE_LOCK})"
        )

    def commit(self) -> None:
        with self._explaining():
            self._db.commit()

    def rollback(self) -> None:
        with self._explaining():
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
