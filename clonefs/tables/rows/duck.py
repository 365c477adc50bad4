"""A private DuckDB that reads tables' files through our cache, and spills into the staging area."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from io import BytesIO
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Self

import duckdb
import fsspec
import pyarrow as pa

from clonefs.catalog.values import StoredObject
from clonefs.errors import ClonefsError, InvalidInput, NoSpace
from clonefs.files.reader import OpenObject
from clonefs.files.workspace import Workspace
from clonefs.tables.engine import Engine
from clonefs.tables.rows import interruption
from clonefs.tables.rows.object_file import ObjectFile

_PROTOCOL = "clonefsrows"
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # Blocks are cached once, by the reader.
    "enable_external_file_cache": False,
    # It answers `max(x)` from Parquet's statistics: with NaN if told that they leave NaN out, as they do.
    "disabled_optimizers": "statistics_propagation",
}
_MANY_FILES, _TINY_FILE = 200, 128 << 10
_UUID = re.compile(r"\bUUID(?=$|[\[,)])")
#: Holds how much memory DuckDB may take before it spills.
MEMORY_LIMIT_VARIABLE = "CLONEFS_SQL_MEMORY"


class QueryFailed(InvalidInput):
    """DuckDB could not parse, bind or run a query."""

    def __init__(self, cause: str, offset: int | None = None) -> None:
        super().__init__(cause)
        #: In bytes, from the start of the query.
        self.offset = offset


def connect(settings: Mapping[str, str]) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(config={**_SETTINGS, **settings})
    db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false; SET errors_as_json = true")
    return db


def failure(error: BaseException) -> QueryFailed:
    """What DuckDB or Arrow raised, on one line."""
    text = str(error)
    try:
        details = json.loads(text[text.index('{"') :])
    except ValueError:
        details = {}
    cause = str(details.get("exception_message", text)).split("\n\n")[0]
    cause = " ".join(re.sub(rf"{_PROTOCOL}://[^\s\"']*", "a data file", cause).split())[:1000].rstrip(".")
    cause = re.sub(r'^[\w ]+ Error: |(, )?"__clonefs\w+"', "", cause).removesuffix(" Candidate bindings: ")
    position = details.get("position")
    return QueryFailed(
        cause if cause.endswith(("?", "!")) else f"{cause}.", int(position) if position else None
    )


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


class Stream(ObjectFile):
    """Notes each failure of a read, since DuckDB passes on only the text of an exception."""

    def __init__(self, source: OpenObject, size: int, failures: list[ClonefsError]) -> None:
        super().__init__(source, size, None)
        self._failures = failures

    def read_at(self, offset: int, size: int) -> bytes | memoryview:
        try:
            return super().read_at(offset, size)
        except ClonefsError as error:
            self._failures.append(error)
            raise


#: A file's size, and how to open it.
Served = tuple[int, Callable[[], Stream | BytesIO]]


class _Files(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Only what DuckDB's Parquet reader calls. A set of files is one glob."""

    protocol = _PROTOCOL
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self.globs: dict[str, list[str]] = {}
        self.files: dict[str, Served] = {}

    def glob(self, path: str, **_: object) -> list[str]:
        return self.globs.get(path, [])

    def size(self, path: str) -> int:
        return self.files[path][0]

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def open(self, path: str, *_: object, **__: object) -> Stream | BytesIO:
        return self.files[path][1]()


class Duck:
    """A context manager, which turns whatever DuckDB or Arrow raises inside it into a `ClonefsError`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        #: Closed on exit. The tables that DuckDB reads go here.
        self.held = ExitStack()
        self.scratch = self.held.enter_context(Workspace(engine.staging))
        self.failures: list[ClonefsError] = []
        self._numbers = count()
        self._interrupted = False
        self._files = _Files()
        self._file_count = self._file_bytes = 0
        self._is_local, self._is_serial = engine.has_local_store, False
        spill = {"temp_directory": str(self.scratch / "spill")}
        self.db = self.held.enter_context(connect(spill))

    def __enter__(self) -> Self:
        try:
            self.db.register_filesystem(self._files)
            if limit := os.environ.get(MEMORY_LIMIT_VARIABLE):
                self.db.execute(f"SET memory_limit = {literal(limit)}")
        except duckdb.Error as error:
            self.held.close()
            raise InvalidInput(f"${MEMORY_LIMIT_VARIABLE} must be a size such as 2GB.") from error
        self.held.enter_context(interruption.noticing(self._interrupt))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error:
            # Or closing would wait for the query that is still running.
            with suppress(duckdb.Error):
                self.db.interrupt()
        self.held.close()
        # DuckDB swallows Ctrl-C, and raises this instead.
        if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        self.proceed()
        if isinstance(error, duckdb.Error | pa.ArrowException) or type(error) is OSError:
            assert error is not None
            raise self.explained(error) from error

    def _interrupt(self) -> None:
        self._interrupted = True
        with suppress(duckdb.Error):
            self.db.interrupt()

    def proceed(self) -> None:
        """Raises a Ctrl-C that DuckDB has dropped."""
        if self._interrupted:
            raise KeyboardInterrupt from None

    def explained(self, error: BaseException) -> ClonefsError:
        if self.failures:
            return self.failures[0]
        if isinstance(error, duckdb.OutOfMemoryException):
            advice = f"Free space in {self.engine.staging}, or raise ${MEMORY_LIMIT_VARIABLE}."
            return NoSpace(f"{failure(error)} {advice}")
        return failure(error)

    def new_name(self) -> str:
        """For a table, a view or a scratch file."""
        return f"__clonefs_{next(self._numbers)}"

    def new_file(self) -> Path:
        return self.scratch / self.new_name()

    def serve(self, files: Sequence[tuple[str, Served]]) -> str:
        """The glob under which `read_parquet` finds these files, each below the directories given."""
        top = f"{_PROTOCOL}://{next(self._numbers)}"
        paths = {f"{top}/{directories}/data": served for directories, served in files}
        self._files.files |= paths
        self._files.globs[f"{top}/*"] = list(paths)
        return f"{top}/*"

    def withdraw(self, glob: str) -> None:
        for path in self._files.globs.pop(glob):
            del self._files.files[path]

    def expect(self, objects: Iterable[StoredObject]) -> None:
        """Read many tiny local files on one thread: each costs a dozen calls into Python, and little else.

        More threads would spend several times as long on passing the GIL.
        """
        for stored in objects:
            self._file_count += 1
            self._file_bytes += stored.content.size
            self._is_local &= stored.foreign is None
        serial = self._is_local and self._file_count >= max(_MANY_FILES, self._file_bytes / _TINY_FILE)
        if serial != self._is_serial:
            self._is_serial = serial
            self.db.execute(
                "SET threads = 1; SET async_threads = 0" if serial else "RESET threads; RESET async_threads"
            )

    def view(self, query: str) -> str:
        self.db.execute(f"CREATE VIEW {(name := self.new_name())} AS {query}")
        return name

    def count(self, query: str) -> int:
        [(number,)] = self.db.execute(query).fetchall()
        return int(number)

    def types(self, query: str) -> dict[str, str]:
        """Each column of a query, with its type as DuckDB spells it."""
        return {name: kind for name, kind, *_ in self.db.execute(f"DESCRIBE {query}").fetchall()}

    def batches(self, query: str, rows: int = 1 << 16) -> pa.RecordBatchReader:
        """Stream a result as Arrow. Any thread may call this."""
        cursor = self.db.cursor()
        relation = cursor.execute("SET errors_as_json = true").sql(query)
        # A UUID would come as text, which Arrow cannot turn into one.
        values = [
            f"#{n}::{_UUID.sub('BLOB', str(kind))}" if _UUID.search(str(kind)) else f"#{n}"
            for n, kind in enumerate(relation.types, 1)
        ]
        return relation.project(", ".join(values)).to_arrow_reader(rows)


def condition(text: str) -> str:
    """A user's predicate, safe to stand inside a longer query."""
    try:
        # Bare as well as in parentheses, so that it cannot close ours.
        whole = all(
            len(duckdb.extract_statements(f"SELECT 1 WHERE {form}")) == 1 for form in (text, f"({text}\n)")
        )
    except (duckdb.Error, TypeError, ValueError):
        whole = False
    if not whole or "\0" in text:
        raise InvalidInput(f"{text[:200]!r} is not a condition. Write one such as `customer_id = 42`.")
    return f"({text}\n)"
