"""A catalog in one SQLite file, for one host."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from clonefs.catalog.connection import PATIENCE_SECONDS, STREAMED_ROWS, Row
from clonefs.errors import CatalogUnavailable, ClonefsError, NoSpace

_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_WHEN_BUSY = "Another process has held its lock for too long: see `clonefs status`."
#: The first with RETURNING.
_OLDEST_SQLITE = (3, 35)


class SqliteDatabase:
    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise CatalogUnavailable(
                f"this Python has SQLite {sqlite3.sqlite_version}, and a catalog needs 3.35 or later."
                " Use a Python from uv or conda, or a PostgreSQL catalog."
            )
        self.path = path

    @property
    def location(self) -> str:
        return str(self.path)

    def create(self) -> None:
        self.path.touch(mode=0o600)
        with closing(self.connect()) as connection:
            connection.rows("PRAGMA journal_mode = WAL")

    def connect(self) -> "SqliteConnection":
        if not self.path.exists():
            raise CatalogUnavailable(
                f"the catalog {self.path} is missing. Rebuild the volume with `clonefs recover`."
            )
        return SqliteConnection(self.path)

    def identity(self) -> str:
        # Not the device: its number can change at a reboot.
        return f"inode {self.path.stat().st_ino}"

    def is_sound(self) -> bool:
        if not self.path.exists():
            return True
        try:
            with closing(self.connect()) as connection:
                return connection.rows("PRAGMA integrity_check(1)") == [("ok",)]
        except CatalogUnavailable as error:
            if _code(error.__cause__) in _CORRUPT:
                return False
            raise

    def set_aside(self, label: str) -> str:
        folder = self.path.with_name(label)
        folder.mkdir(mode=0o700)
        # The log first: left behind, it would be applied to the next catalog of this name.
        for name in (f"{self.path.name}{ending}" for ending in ("-wal", "-shm", "")):
            with suppress(FileNotFoundError):
                self.path.with_name(name).rename(folder / name)
        return str(folder / self.path.name)

    def scrub(self) -> bool:
        with closing(self.connect()) as connection:
            connection.take_turn()
            # Even with `secure_delete`, splitting a page leaves stale copies of its cells.
            connection.run("VACUUM")
            connection.run("PRAGMA busy_timeout = 5000")
            [(blocked, *_)] = connection.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        return not blocked


class SqliteConnection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._turn: int | None = None
        try:
            self._db = sqlite3.connect(
                f"{path.as_uri()}?mode=rw",
                uri=True,
                isolation_level=None,
                check_same_thread=False,
                timeout=PATIENCE_SECONDS,
                cached_statements=512,
            )
        except sqlite3.Error as error:
            raise self._explain(error) from error
        self._db.create_function("now_ns", 0, time.time_ns)
        self.run("PRAGMA synchronous = FULL")
        # On macOS a plain fsync leaves the data in the drive's cache.
        self.run("PRAGMA fullfsync = ON")
        # Paths can hold partition values, and `purge` promises that those leave the file.
        self.run("PRAGMA secure_delete = ON")
        self.run("PRAGMA journal_size_limit = 67108864")

    def rows(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        try:
            return self._db.execute(sql, params).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def run(self, sql: str, params: Sequence[object] = ()) -> None:
        self.rows(sql, params)

    def run_many(self, sql: str, params: Sequence[Sequence[object]]) -> None:
        try:
            self._db.executemany(sql, params)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def stream(self, sql: str, params: Sequence[object] = ()) -> Iterator[list[Row]]:
        try:
            with closing(self._db.execute(sql, params)) as cursor:
                while rows := cursor.fetchmany(STREAMED_ROWS):
                    yield rows
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def has_catalog(self) -> bool:
        return bool(self.rows("SELECT 1 FROM sqlite_master WHERE name = 'volume'"))

    def begin_read(self) -> None:
        self.run("BEGIN")

    def take_turn(self) -> None:
        """Keep every other writer waiting until this connection commits, rolls back or closes.

        SQLite checkpoints inside COMMIT, after it has let go of its own lock. Before 3.51.3, a commit that
        overlaps a checkpoint can lose pages: https://sqlite.org/wal.html#walresetbug.
        """
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            # Not the file: closing any descriptor of it would drop SQLite's locks.
            self._turn = os.open(self._path.parent, os.O_RDONLY)
            while True:
                with suppress(BlockingIOError):
                    return fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if time.monotonic() > deadline:
                    raise CatalogUnavailable(
                        f"cannot use the catalog {self._path}: it is locked. {_WHEN_BUSY}"
                    )
                time.sleep(0.001)
        except OSError as error:
            raise CatalogUnavailable(f"cannot lock the catalog {self._path}: {error.strerror}.") from error

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None:
            # A forked child may have a copy of the descriptor.
            fcntl.flock(turn, fcntl.LOCK_UN)
            os.close(turn)

    def begin_write(self) -> None:
        self.take_turn()
        self.run("BEGIN IMMEDIATE")

    def commit(self) -> None:
        self.run("COMMIT")
        self._end_turn()

    def rollback(self) -> None:
        if self._db.in_transaction:
            self.run("ROLLBACK")
        self._end_turn()

    def close(self) -> None:
        self._db.close()
        self._end_turn()

    def _explain(self, error: sqlite3.Error) -> ClonefsError:
        match _code(error):
            case sqlite3.SQLITE_FULL:
                return NoSpace(f"the disk that holds the catalog {self._path} is full. Free some space.")
            case sqlite3.SQLITE_BUSY:
                step = _WHEN_BUSY
            case code if code in _CORRUPT:
                step = "Rebuild the volume from its store with `clonefs recover`."
            case _:
                step = "Check that its disk has room and that you may write there."
        return CatalogUnavailable(f"cannot use the catalog {self._path}: {error}. {step}")


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
