"""New rows become new files, one partition to a file, in bounded memory."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from threading import Event
from typing import TypeVar

import pyarrow as pa

from clonefs.catalog.entry import Parts
from clonefs.tables.rows import arrow_values
from clonefs.tables.rows.duck import Duck, identifier
from clonefs.tables.rows.file_style import Style
from clonefs.tables.rows.row_draft import Partition, RowDraft

#: Rows are held until they take this much memory, and local files until they take this much disk.
BUFFER_BYTES = 128 << 20
FILES_AT_ONCE = 250
MOST_THREADS = 8
_TASK_ROWS = 1 << 20
_Destination = tuple[Partition, Style, bytes]
T = TypeVar("T")


class _Stopped(Exception):
    """Another task has failed, or the statement was interrupted."""


def write(
    duck: Duck, staged: str, schema: pa.Schema, keys: Sequence[str], style: Style, draft: RowDraft
) -> None:
    """The rows of the DuckDB table `staged`, as files of `schema` in the partitions of `keys`."""
    values = [*map(identifier, schema.names), *(f"{identifier(key)}::VARCHAR" for key in keys)]
    names = duck.types(f"FROM {staged}")
    if keys:
        # So that each partition goes into as few files as can be.
        unsorted, staged = staged, duck.new_name()
        duck.db.execute(
            f"CREATE TABLE {staged} AS FROM {unsorted} ORDER BY {', '.join(map(identifier, keys))}"
        )
        duck.db.execute(f"DROP TABLE {unsorted}")

    def write_share(first: int, output: Output) -> None:
        share = f"WHERE rowid >= {first} AND rowid < {first + _TASK_ROWS}"
        # A column of that name hides DuckDB's own numbering.
        if "rowid" in map(str.lower, names):
            share = f"LIMIT {_TASK_ROWS} OFFSET {first}"
        for batch in duck.batches(f"SELECT {', '.join(values)} FROM {staged} {share}"):
            rows = arrow_values.retyped(pa.table(batch).select(range(len(schema))), schema)
            output.add_rows(rows, keys, batch.columns[len(schema) :], style)

    in_parallel(duck, draft, write_share, range(0, duck.count(f"SELECT count(*) FROM {staged}"), _TASK_ROWS))


def in_parallel(duck: Duck, draft: RowDraft, work: Callable[[T, "Output"], None], tasks: Iterable[T]) -> None:
    """Give each task an output of its own. New files sort in the order of their tasks."""
    stop = Event()

    def run(number: int, task: T) -> None:
        work(task, output := Output(duck, draft, number, stop))
        output.close()

    with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
        try:
            list(pool.map(run, count(), tasks))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


class Output:
    """One thread's files on their way into a draft. Nothing is complete before `close`."""

    def __init__(self, duck: Duck, draft: RowDraft, task: int, stop: Event) -> None:
        self._duck, self._draft, self._stop = duck, draft, stop
        self._names = (f"part-{draft.stamp}-{task:05}-{number:05}.parquet" for number in count())
        self._rows: dict[_Destination, list[pa.Table]] = defaultdict(list)
        self._row_bytes: Counter[_Destination] = Counter()
        self._held = 0
        self._files: dict[Parts, Path | None] = {}
        self._file_bytes = 0

    def proceed(self) -> None:
        """Raises if the work is no longer wanted."""
        if self._stop.is_set():
            raise _Stopped

    def add_rows(self, rows: pa.Table, keys: Sequence[str], texts: Sequence[pa.Array], style: Style) -> None:
        """`texts` has a column for each key: every row's partition value, as text."""
        schema = rows.schema.serialize().to_pybytes()
        for values, part in _split(rows, texts):
            destination = (tuple(zip(keys, values, strict=True)), style, schema)
            self._rows[destination].append(part)
            size = part.get_total_buffer_size()
            self._row_bytes[destination] += size
            self._held += size
        if self._held >= BUFFER_BYTES:
            for destination, _ in self._row_bytes.most_common():
                if self._held >= BUFFER_BYTES // 2:
                    self._write(destination)

    def add_file(self, path: Parts, local: Path | None) -> None:
        """`None` removes the path."""
        self._files[path] = local
        self._file_bytes += local.stat().st_size if local else 0
        if len(self._files) >= FILES_AT_ONCE or self._file_bytes >= BUFFER_BYTES:
            self._store()

    def close(self) -> None:
        for destination in list(self._rows):
            self._write(destination)
        self._store()

    def _write(self, destination: _Destination) -> None:
        self.proceed()
        partition, style, _ = destination
        rows = pa.concat_tables(self._rows.pop(destination))
        self._held -= self._row_bytes.pop(destination)
        directory = self._draft.directory_for(partition)
        with style.writing(local := self._duck.new_file(), rows.schema) as write:
            write(rows)
        self.add_file((*directory, next(self._names)), local)

    def _store(self) -> None:
        self._draft.store(self._files)
        self._files, self._file_bytes = {}, 0


def _split(rows: pa.Table, texts: Sequence[pa.Array]) -> list[tuple[tuple[str | None, ...], pa.Table]]:
    if not texts or not rows.num_rows:
        return [((), rows)] if rows.num_rows else []
    keys = [f"key{number}" for number in range(len(texts))]
    numbered = pa.table([*texts, pa.arange(0, rows.num_rows)], names=[*keys, "row"])
    groups = numbered.group_by(keys, use_threads=False).aggregate([("row", "list")])
    values = zip(*(groups[key].to_pylist() for key in keys), strict=True)
    return [
        (value, arrow_values.selected(rows, members.values))
        for value, members in zip(values, groups["row_list"], strict=True)
    ]
