"""A catalog in one SQLite file, for one host."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from weakref import WeakSet

from clonefs.catalog.connection import HELD_BY_READER, PATIENCE_SECONDS, READERS_SECONDS, STREAMED_ROWS, Row
from clonefs.errors import CatalogUnavailable, ClonefsError, NoSpace

_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_WHEN_BUSY = "Another process has held its lock for too long: see `clonefs status`."
#: The first with RETURNING.
_OLDEST_SQLITE = (3, 35)
_PRAGMAS = (
    # Each time, as a backup made by `VACUUM INTO` or `.dump` has lost it, and readers would block writers.
    "journal_mode = WAL",
    "journal_size_limit = 67108864",
    "synchronous = FULL",
    # On macOS a plain fsync leaves the data in the drive's cache.
    "fullfsync = ON",
    # Paths can hold partition values, and `purge` promises that those leave the file.
    "secure_delete = ON",
)
#: The write-ahead log's index is shared memory, which two hosts on these would each have their own of.
_NETWORK_FILE_SYSTEMS = {
    *("afs", "beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "smb3"),
    *(f"fuse.{name}" for name in ("ceph-fuse", "gcsfuse", "glusterfs", "juicefs", "rclone", "s3fs", "sshfs")),
}
_connections: "WeakSet[SqliteConnection]" = WeakSet()
#: Open at a fork. SQLite takes their locks for this process's own, and closing one could delete the log.
_inherited: "list[SqliteConnection]" = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_connections))


class SqliteDatabase:
    is_in_process = True

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise CatalogUnavailable(
                f"this Python has SQLite {sqlite3.sqlite_version}, and a catalog needs 3.35 or later."
                " Use a Python from uv or conda, or a PostgreSQL catalog."
            )
        if (kind := _file_system_of(path)) in _NETWORK_FILE_SYSTEMS:
            raise CatalogUnavailable(
                f"{path.parent} is on a network file system ({kind}), where a SQLite catalog can be"
                " corrupted. Put the volume's directory on a local disk, or use a PostgreSQL catalog."
                " The store may stay there."
            )
        self.path = path

    @property
    def location(self) -> str:
        return str(self.path)

    def create(self) -> None:
        self.path.touch(mode=0o600)

    def connect(self) -> "SqliteConnection":
        if not self.path.exists():
            raise CatalogUnavailable(
                f"the catalog {self.path} is missing. Rebuild the volume with `clonefs recover`."
            )
        if any(connection.path == self.path for connection in _inherited):
            raise CatalogUnavailable(
                f"this process was forked in the middle of long work on the catalog {self.path}, which SQLite"
                " cannot share. Fork before or after that work, or start workers with `spawn`."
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

    def erase_deleted(self) -> str | None:
        with closing(self.connect()) as connection:
            connection.take_turn()
            # Even with `secure_delete`, splitting a page leaves stale copies of its cells.
            connection.run("VACUUM")
            connection.run(f"PRAGMA busy_timeout = {READERS_SECONDS * 1000:.0f}")
            [(blocked, *_)] = connection.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        return HELD_BY_READER if blocked else None


class SqliteConnection:
    def __init__(self, path: Path) -> None:
        self.path = path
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
        _connections.add(self)
        self._db.create_function("now_ns", 0, time.time_ns)
        try:
            for pragma in _PRAGMAS:
                self.run(f"PRAGMA {pragma}")
        except BaseException:
            self.close()
            raise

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

    def keep_no_samples(self) -> None:
        """Only `ANALYZE` takes any, and nothing runs that."""

    def newest_seq(self) -> int:
        return int(self.rows("SELECT seq FROM volume")[0][0])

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
            self._turn = os.open(self.path.parent, os.O_RDONLY)
            while True:
                with suppress(BlockingIOError):
                    return fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if time.monotonic() > deadline:
                    raise CatalogUnavailable(
                        f"cannot use the catalog {self.path}: it is locked. {_WHEN_BUSY}"
                    )
                time.sleep(0.001)
        except OSError as error:
            raise CatalogUnavailable(f"cannot lock the catalog {self.path}: {error.strerror}.") from error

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
        _connections.discard(self)
        self._end_turn()

    def _explain(self, error: sqlite3.Error) -> ClonefsError:
        match _code(error):
            case sqlite3.SQLITE_FULL:
                return NoSpace(f"the disk that holds the catalog {self.path} is full. Free some space.")
            case sqlite3.SQLITE_BUSY:
                step = _WHEN_BUSY
            case code if code in _CORRUPT:
                step = "Rebuild the volume from its store with `clonefs recover`."
            case _:
                step = "Check that its disk has room and that you may write there."
        return CatalogUnavailable(f"cannot use the catalog {self.path}: {error}. {step}")


def _file_system_of(path: Path) -> str | None:
    """The type of the one that holds the path, or would. Only Linux tells."""
    with suppress(OSError):
        device = next(place for place in (path, *path.parents) if place.exists()).stat().st_dev
        for line in Path("/proc/self/mountinfo").read_text("latin-1").split("\n"):
            if line.split(" ")[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                return line.partition(" - ")[2].split(" ")[0]
    return None


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
