"""A catalog in one SQLite file, for one host."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from clonefs.catalog.connection import PATIENCE_SECONDS, STREAMED_ROWS, Row
from clonefs.errors import CatalogUnavailable, ClonefsError, NoSpace

_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class SqliteDatabase:
    def __init__(self, path: Path) -> None:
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
            # Even with `secure_delete`, splitting a page leaves stale copies of its cells.
            connection.run("VACUUM")
            connection.run("PRAGMA busy_timeout = 5000")
            [(blocked, *_)] = connection.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        return not blocked


class SqliteConnection:
    def __init__(self, path: Path) -> None:
        self._path = path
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

    def begin_write(self) -> None:
        # SQLite's own wait sleeps up to 100 ms at a time, so a busy process would starve the
        # others, and it cannot be interrupted.
        deadline = time.monotonic() + PATIENCE_SECONDS
        self.run("PRAGMA busy_timeout = 0")
        try:
            while True:
                try:
                    self._db.execute("BEGIN IMMEDIATE")
                    return
                except sqlite3.Error as error:
                    if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise self._explain(error) from error
                time.sleep(0.001)
        finally:
            self.run(f"PRAGMA busy_timeout = {int(PATIENCE_SECONDS * 1000)}")

    def commit(self) -> None:
        self.run("COMMIT")

    def rollback(self) -> None:
        if self._db.in_transaction:
            self.run("ROLLBACK")

    def close(self) -> None:
        self._db.close()

    def _explain(self, error: sqlite3.Error) -> ClonefsError:
        match _code(error):
            case sqlite3.SQLITE_FULL:
                return NoSpace(f"the disk that holds the catalog {self._path} is full. Free some space.")
            case sqlite3.SQLITE_BUSY:
                step = "Another process has held its lock for too long: see `clonefs status`."
            case code if code in _CORRUPT:
                step = "Rebuild the volume from its store with `clonefs recover`."
            case _:
                step = "Check that its disk has room and that you may write there."
        return CatalogUnavailable(f"cannot use the catalog {self._path}: {error}. {step}")


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
