"""Rewriting the data files that hold chosen rows.

DuckDB only says which rows change, and to what. Every other value goes from the old file to the new one
through Arrow, a row group at a time, so that it keeps its exact type even where DuckDB has none like it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from clonefs.errors import Damaged, Refused
from clonefs.files.shape import SMALL_FILE
from clonefs.tables.reading import TableFile
from clonefs.tables.rows import arrow_values, columns, file_style, new_files
from clonefs.tables.rows.duck import identifier
from clonefs.tables.rows.new_files import Output
from clonefs.tables.rows.row_draft import RowDraft
from clonefs.tables.rows.rows import FILE, ROW, Rows

_TASK_BYTES = 32 << 20
_BATCH_BYTES = 64 << 20


class Edit(Struct, frozen=True):
    #: A DuckDB table with `FILE`, `ROW` and the assigned columns, one row for each that changes.
    matches: str
    #: `None` deletes the rows.
    assigned: tuple[str, ...] | None = None
    #: Columns that every file is to have afterwards, and with a type, whether or not it holds a match.
    filled: tuple[str, ...] = ()
    #: Columns that are given a NULL. Writers mark a column as required whenever it happens to hold none.
    nulled: tuple[str, ...] = ()


def delete_where(rows: Rows, predicate: str, draft: RowDraft) -> int:
    """Take the rows for which a user's predicate is true out of a finished draft, and say how many."""
    matches = rows.duck.new_name()
    deleted = rows.duck.count(f"CREATE TABLE {matches} AS {rows.where(predicate)}")
    apply(rows, Edit(matches), draft)
    draft.finish()
    return deleted


def apply(rows: Rows, edit: Edit, draft: RowDraft) -> None:
    counts = dict(rows.duck.db.execute(f"SELECT {FILE}, count(*) FROM {edit.matches} GROUP BY 1").fetchall())
    lacking = {
        key
        for key, schema in rows.file_schemas.items()
        if not set(edit.filled) <= {field.name for field in schema if not pa.types.is_null(field.type)}
    }
    numbers = [n for n, file in enumerate(rows.files) if n in counts or file.entry.schema in lacking]

    def run(task: list[int], output: Output) -> None:
        emptied = {n for n in task if edit.assigned is None and counts[n] == rows.files[n].entry.rows}
        changes = _Changes(rows, edit, [n for n in task if n not in emptied])
        for number in task:
            if number in emptied:
                output.add_file(rows.files[number].path, None)
            else:
                _Rewrite(rows, edit, rows.files[number], output).run(changes, counts.get(number, 0))

    new_files.in_parallel(rows.duck, draft, run, _tasks(rows.files, numbers))


def _tasks(files: Sequence[TableFile], numbers: list[int]) -> Iterator[list[int]]:
    task: list[int] = []
    size = 0
    for number in numbers:
        task.append(number)
        size += files[number].entry.size
        if len(task) >= new_files.FILES_AT_ONCE or size >= _TASK_BYTES:
            yield task
            task, size = [], 0
    if task:
        yield task


class _Changes:
    """The matches of some files, in order: `ROW`, the new values, then new partition values as text."""

    def __init__(self, rows: Rows, edit: Edit, numbers: list[int]) -> None:
        assigned = edit.assigned or ()
        values = [ROW, *map(identifier, assigned)]
        values += [f"{identifier(key)}::VARCHAR" for key in rows.partition_columns if key in assigned]
        chosen = (
            f"{FILE} BETWEEN {numbers[0]} AND {numbers[-1]} AND {FILE} IN {numbers}" if numbers else "false"
        )
        query = f"SELECT {', '.join(values)} FROM {edit.matches} WHERE {chosen} ORDER BY {FILE}, {ROW}"
        self._reader = rows.duck.batches(query)
        self._ahead = self._reader.schema.empty_table()

    def take(self, at_most: int, before: int) -> pa.Table:
        """Of the next `at_most` matches, which are of one file, those above the row `before`."""
        while self._ahead.num_rows < at_most and (
            not self._ahead.num_rows or self._ahead[0][-1].as_py() < before
        ):
            self._ahead = pa.concat_tables([self._ahead, pa.table(self._reader.read_next_batch())])
        count = pc.sum(pc.less(self._ahead[0][:at_most], before)).as_py() or 0
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        return taken


class _Rewrite:
    def __init__(self, rows: Rows, edit: Edit, file: TableFile, output: Output) -> None:
        self._rows, self._edit, self._file, self._output = rows, edit, file, output
        self._what = f"{'/'.join(file.path)} in {rows.name}"
        self._size, self._stream = file.entry.size, rows.stream(file)
        self._whole = self._stream.read() if self._size <= SMALL_FILE else None
        self._source = self._open("us")
        self._style = file_style.of_types(self._source, self._size, self._read)
        if self._style.int96 and self._needs_nanoseconds():
            self._source = self._open("ns")
            self._style = file_style.of_types(self._source, self._size, self._read)
        self._schema = self._new_schema()

    def run(self, changes: _Changes, matches: int) -> None:
        local, write, start = self._rows.duck.new_file(), None, 0
        with ExitStack() as stack:
            for batch in _batches(self._source):
                self._output.proceed()
                if not start:
                    self._style = file_style.with_encodings(self._style, self._source.metadata)
                changed = changes.take(matches, start + batch.num_rows)
                kept = self._changed(pa.table(batch), changed, start)
                matches -= changed.num_rows
                start += batch.num_rows
                if kept.num_rows:
                    write = write or stack.enter_context(self._style.writing(local, self._schema))
                    write(kept)
        if matches or start != self._file.entry.rows:
            raise Damaged(f"{self._what} does not hold the rows that its footer counts, so nothing changed.")
        self._output.add_file(self._file.path, local if write else None)

    def _open(self, int96_unit: str) -> pq.ParquetFile:
        source = (
            pa.BufferReader(self._whole)
            if self._whole
            else pa.PythonFile(self._rows.stream(self._file), mode="r")
        )
        return pq.ParquetFile(
            source, pre_buffer=False, buffer_size=4 << 20, coerce_int96_timestamp_unit=int96_unit
        )

    def _read(self, start: int, end: int) -> bytes | memoryview:
        return self._whole[start:end] if self._whole else self._stream.read_at(start, end - start)

    def _needs_nanoseconds(self) -> bool:
        """INT96 has nanoseconds and any year. Arrow has one or the other, and silently wraps 9999-12-31."""
        coarse, fine = self._open("us"), self._open("ns")
        names = [a.name for a, b in zip(coarse.schema_arrow, fine.schema_arrow, strict=True) if a != b]
        readings = (file.iter_batches(columns=names, use_threads=False) for file in (coarse, fine))
        has_nanos = has_far_years = False
        for micros, nanos in zip(*readings, strict=True):
            try:
                widened = micros.cast(nanos.schema)
            except pa.ArrowInvalid:
                has_far_years, widened = True, micros.cast(nanos.schema, safe=False)
            has_nanos |= not widened.equals(nanos)
        if has_nanos and has_far_years:
            raise Refused(
                f"{self._what} has INT96 timestamps with nanoseconds, and years that those cannot reach. Both"
                " cannot be written again. CREATE OR REPLACE TABLE … AS SELECT keeps microseconds."
            )
        return has_nanos

    def _new_schema(self) -> pa.Schema:
        """The file's own, with the table's type for each column that is given values."""
        old, recorded = self._source.schema_arrow, self._rows.schema_in(self._file)
        fields = {field.name: field for field in old}
        for field in self._rows.schema:
            assigned = field.name in (self._edit.assigned or ())
            if field.name not in fields:
                if field.name in self._edit.filled or (
                    assigned and field.name not in self._rows.partition_columns
                ):
                    fields[field.name] = field.with_nullable(True)
            elif assigned or (field.name in self._edit.filled and pa.types.is_null(fields[field.name].type)):
                own = fields[field.name]
                kind = own.type if recorded.field(field.name).type == field.type else field.type
                fields[field.name] = own.with_type(kind).with_nullable(
                    own.nullable or field.name in self._edit.nulled
                )
        new = pa.schema(fields.values(), old.metadata)
        if new.equals(old):
            return new
        return new.with_metadata(
            {k: v for k, v in (old.metadata or {}).items() if k not in file_style.SCHEMA_COPIES}
        )

    def _changed(self, batch: pa.Table, changed: pa.Table, start: int) -> pa.Table:
        """The rows that stay in this file. Those that move to another partition go to the output."""
        size, assigned = batch.num_rows, self._edit.assigned
        places = pc.subtract(changed[0], start).combine_chunks()
        # For each row of the batch, its place among the changed ones or else NULL.
        source = pc.inverse_permutation(places, max_index=size - 1)
        if assigned is None:
            return (
                arrow_values.selected(batch, pc.indices_nonzero(source.is_null())) if len(places) else batch
            )
        picks = pc.coalesce(pc.add(source, size), pa.arange(0, size))
        values = []
        for field in self._schema:
            present = batch.schema.get_field_index(field.name) >= 0
            old = batch[field.name].cast(field.type) if present else arrow_values.nulls(size, field.type)
            if field.name in assigned and len(places):
                new = arrow_values.converted(changed[1 + assigned.index(field.name)], field.type)
                if new.null_count < len(new):
                    self._style.require_writable(self._rows.name, field.name)
                both = pa.table([pa.chunked_array(old.chunks + new.chunks)], names=["values"])
                old = arrow_values.selected(both, picks)[0]
            values.append(old)
        patched = pa.table(values, schema=self._schema)
        if changed.num_columns == 1 + len(assigned) or not len(places):
            return patched
        return self._without_moved(patched, places, changed.columns[1 + len(assigned) :])

    def _without_moved(self, patched: pa.Table, places: pa.Array, texts: list[pa.ChunkedArray]) -> pa.Table:
        keys, assigned = self._rows.partition_columns, self._edit.assigned or ()
        here = columns.partition_values(self._file.path)
        new = dict(zip((key for key in keys if key in assigned), texts, strict=True))
        moves = pa.repeat(False, len(places))
        for key, text in new.items():
            same = text.is_null() if here.get(key) is None else pc.equal(text, here[key]).fill_null(False)
            moves = pc.or_(moves, pc.invert(same) if key in here else pa.scalar(True))
        moving = places.filter(moves.combine_chunks() if isinstance(moves, pa.ChunkedArray) else moves)
        # A key that this file's path lacks stays out of the new path, as its value may be inside the file.
        path = [key for key in keys if key in new or key in here]
        values = [
            new[key].filter(moves)
            if key in new
            else pa.repeat(pa.scalar(here[key], pa.string()), len(moving))
            for key in path
        ]
        self._output.add_rows(arrow_values.selected(patched, moving), path, values, self._style)
        staying = pc.inverse_permutation(moving, max_index=patched.num_rows - 1).is_null()
        return arrow_values.selected(patched, pc.indices_nonzero(staying))


def _batches(source: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """Each row group, a large one in pieces."""
    for number in range(source.num_row_groups):
        group = source.metadata.row_group(number)
        pieces = max(
            -(-group.total_byte_size // _BATCH_BYTES), -(-group.num_rows // file_style.ROW_GROUP_ROWS)
        )
        if group.num_rows:
            yield from source.iter_batches(-(-group.num_rows // pieces), [number], use_threads=pieces > 1)
