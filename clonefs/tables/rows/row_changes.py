"""Inserting, updating and deleting rows: each is one new version, or nothing.

The work is done on the table as it was at the start, with no lock. It lands if whatever happened meanwhile
could as well have happened just before or just after it. Otherwise it starts again.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
import tenacity
from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import btree, objects
from clonefs.catalog.connection import batched
from clonefs.catalog.entry import Parts, is_data_file
from clonefs.catalog.items import Item
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.errors import Conflict, InvalidInput, ReadOnly
from clonefs.parquet.schema import load_schema
from clonefs.tables import history, inspection, merge, namespace, settings
from clonefs.tables.draft import Drafts
from clonefs.tables.rows import columns, constraints, file_style, new_files, rewriting
from clonefs.tables.rows.definitions import Definition, column_list, keeping_columns, stored_type
from clonefs.tables.rows.duck import Duck, identifier
from clonefs.tables.rows.file_style import Style
from clonefs.tables.rows.rewriting import Edit
from clonefs.tables.rows.row_draft import RowDraft
from clonefs.tables.rows.rows import FILE, ROW, Rows, sql_types

T = TypeVar("T")
ATTEMPTS = 8


class Change(Struct, frozen=True):
    table: str
    #: The new version, or the one that still stands if no row changed.
    version: int
    rows: int
    files_written: int = 0
    files_removed: int = 0


class _Beside(Enum):
    """What others may do to the data files while a change is worked out."""

    ANYTHING = auto()
    ADD = auto()
    NOTHING = auto()


def retrying(attempt: Callable[[], T]) -> T:
    """`attempt` opens the tables anew each time."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Conflict),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_random_exponential(0.1, max=2),
        reraise=True,
    )(attempt)


def require_changeable(rows: Rows) -> None:
    """Before any work is done."""
    if rows.state.version:
        raise ReadOnly(f"{rows.name} is a version, which cannot change. Name the table alone, or clone it.")
    rows.duck.engine.read(lambda snap: namespace.require_writable(snap, rows.state.item))


def new_staging(duck: Duck, types: dict[str, str]) -> str:
    """An empty DuckDB table, for the rows that `insert` or `create` is to take."""
    duck.db.execute(f"CREATE TABLE {(name := duck.new_name())} ({column_list(types)})")
    return name


def insert(rows: Rows, staged: str, *, overwrite: bool, has_read_table: bool) -> Change:
    duck, state = rows.duck, rows.state
    constraints.require_rows(duck, rows.name, state.metadata.constraints, staged)
    count, values = _count_values(duck, staged, rows.schema.names)
    if not count and not (overwrite and state.totals.data_files):
        return Change(rows.name, state.item.version, 0)
    given = [name for name in rows.schema.names if values[name]]
    rows.require_exact(given)
    typed = _give_types(rows, staged, given)
    filled = () if overwrite else (*_filled(rows, given), *typed)
    style, model = _model(rows)
    for name in given:
        style.require_writable(rows.name, name)
    in_files = _names_in(rows.file_schemas.values())
    # Like the files that are there: partition columns only if they have them, a new column once it is filled.
    fields = [
        pa.field(
            field.name,
            style.opaque.get(field.name, field.type),
            _is_optional(rows, field.name) or values[field.name] < count,
            field.metadata,
        )
        for field in rows.schema
        if field.name in in_files
        or field.name in filled
        or ((overwrite or not model) and field.name not in rows.partition_columns)
    ]
    schema = pa.schema(fields)
    if model and schema.equals(model):
        schema = schema.with_metadata(
            {k: v for k, v in (model.metadata or {}).items() if k in file_style.SCHEMA_COPIES}
        )
    draft = _new_draft(rows)
    if overwrite:
        _remove_files(rows, draft)
    elif filled:
        nothing = duck.view(f"SELECT 0 AS {FILE}, 0::BIGINT AS {ROW} WHERE false")
        rewriting.apply(rows, Edit(nothing, (), filled), draft)
    new_files.write(duck, staged, schema, rows.partition_columns, style, draft)
    draft.finish(new_columns=bool(filled))
    beside = _Beside.NOTHING if overwrite or filled or has_read_table else _Beside.ANYTHING
    return _land(rows, draft, "overwrite" if overwrite else "insert", count, beside)


def update(rows: Rows, matches: str, assigned: Sequence[str], *, joined: bool) -> Change:
    """`matches` is a view of `FILE`, `ROW` and the new values. After a join it may name a row many times."""
    duck = rows.duck
    rows.require_exact(assigned)
    table = _settled(duck, matches, joined)
    count, values = _count_values(duck, table, assigned)
    if not count:
        return Change(rows.name, rows.state.item.version, 0)
    if joined and count != duck.count(f"SELECT count(*) FROM (SELECT DISTINCT {FILE}, {ROW} FROM {table})"):
        raise InvalidInput(
            f"the join gives a row of {rows.name} several different new values, so nothing changed. Make it"
            " match each row at most once."
        )
    concerned = [rule for rule in rows.state.metadata.constraints if set(rule.columns) & set(assigned)]
    if constraints.binding(concerned):
        picked = ", ".join(f"{'new' if n in assigned else 'old'}.{identifier(n)}" for n in rows.schema.names)
        after = f"SELECT {picked} FROM {rows.numbered} AS old JOIN {table} AS new USING ({FILE}, {ROW})"
        constraints.require_rows(duck, rows.name, concerned, duck.view(after))
    typed = _give_types(rows, table, [name for name in assigned if values[name]])
    filled = (*_filled(rows, assigned), *typed)
    nulled = tuple(name for name in assigned if values[name] < count)
    rewriting.apply(rows, Edit(table, tuple(assigned), filled, nulled), draft := _new_draft(rows))
    draft.finish(new_columns=bool(filled))
    return _land(rows, draft, "update", count, _Beside.NOTHING if filled else _Beside.ADD)


def delete(rows: Rows, matches: str | None, *, joined: bool = False) -> Change:
    """`matches` is a view of `FILE` and `ROW`, or `None` for every row."""
    table = matches and _settled(rows.duck, matches, joined)
    count = rows.duck.count(f"SELECT count(*) FROM {table}") if table else rows.state.totals.counted_rows
    if not count:
        return Change(rows.name, rows.state.item.version, 0)
    draft = _new_draft(rows)
    if table:
        rewriting.apply(rows, Edit(table), draft)
    else:
        _remove_files(rows, draft)
    draft.finish()
    return _land(rows, draft, "delete", count, _Beside.ADD)


def create(
    parts: Parts,
    definition: Definition,
    fill: Callable[[str], object] | None,
    values: Mapping[str, settings.Value],
    *,
    replacing: bool,
    source: Rows | None,
) -> Change:
    """A new table, or a table's new start. `fill` puts its rows into a DuckDB table of the given name.

    `source` is the table that is being replaced, if the rows come from it.
    """
    duck, engine, name = definition.duck, definition.duck.engine, definition.name
    schema, metadata = definition.schema, definition.metadata

    def target(snap: Snapshot) -> Item | None:
        namespace.require_table_name(parts)
        if existing := namespace.search(snap, parts):
            if not replacing:
                parent = namespace.by_id(snap, existing.parent)
                namespace.require_free(snap, parent, existing.name, "Choose another name, or say OR REPLACE.")
            namespace.require_unprotected(snap, existing, "replace")
            namespace.require_writable(snap, existing)
        return existing

    def directory(txn: Transaction) -> Item:
        return target(txn) or namespace.new_item(txn, namespace.make_parents(txn, parts), parts[-1])

    attributes = engine.rehearse(directory).attributes
    draft, count = RowDraft(engine, duck.held.enter_context(Drafts(engine)), None, attributes), 0
    if fill:
        fill(staged := new_staging(duck, sql_types(duck, schema)))
        constraints.require_rows(duck, name, metadata.constraints, staged)
        count = duck.count(f"SELECT count(*) FROM {staged}")
        in_files = pa.schema(field for field in schema if field.name not in metadata.partition_columns)
        new_files.write(duck, staged, in_files, metadata.partition_columns, Style(), draft)

    def land(txn: Transaction) -> int:
        exists, table, head = target(txn) is not None, directory(txn), draft.root(txn)
        first = settings.applied(txn, replace(table, metadata=metadata), values).metadata
        if source:
            _require_compatible(txn, source, table, _Beside.NOTHING)
        if exists:
            table = history.replace_head(txn, table, head, first, "replace")
        else:
            table = replace(table, head=head, totals=btree.totals(txn, head), metadata=first)
            table = history.begin(txn, table, "create")
        return settings.apply(txn, table, values).version

    duck.proceed()
    return Change(name, engine.command(land), count, draft.files_written)


def _model(rows: Rows) -> tuple[Style, pa.Schema | None]:
    """New files are to look like the table's first."""
    if (first := rows.first_file()) is None:
        return Style(), None
    stream = rows.stream(first)
    file = pq.ParquetFile(pa.PythonFile(stream, mode="r"), coerce_int96_timestamp_unit="us")
    style = file_style.of_types(file, stream.size, lambda start, end: stream.read_at(start, end - start))
    return style, file.schema_arrow


def _settled(duck: Duck, matches: str, joined: bool) -> str:
    """As a table, so that the statement is evaluated once even if it calls `random()`."""
    name = duck.new_name()
    select = f"SELECT DISTINCT * FROM {matches} ORDER BY {FILE}, {ROW}" if joined else f"FROM {matches}"
    duck.db.execute(f"CREATE TABLE {name} AS {select}")
    return name


def _count_values(duck: Duck, table: str, names: Sequence[str]) -> tuple[int, dict[str, int]]:
    """The rows, and in each of these columns the values that are not NULL."""
    counts = "".join(f", count({identifier(name)})" for name in names)
    [(rows, *values)] = duck.db.execute(f"SELECT count(*){counts} FROM {table}").fetchall()
    return rows, dict(zip(names, values, strict=True))


def _names_in(schemas: Iterable[pa.Schema]) -> set[str]:
    return {name for schema in schemas for name in schema.names}


def _is_optional(rows: Rows, name: str) -> bool:
    found = [schema.field(name).nullable for schema in rows.file_schemas.values() if name in schema.names]
    return not found or any(found)


def _give_types(rows: Rows, table: str, given: Sequence[str]) -> list[str]:
    """A column of the null type takes the type of its first values, which are in the DuckDB `table`."""
    typed = [name for name in rows.untyped if name in given]
    for name in typed:
        kind = stored_type(name, rows.duck.db.sql(f"SELECT {identifier(name)} FROM {table}").types[0])
        # A literal's type is just wide enough for itself, and would round or refuse later values.
        if pa.types.is_decimal(kind):
            kind = pa.decimal128(38, max(kind.scale, min(9, 38 - kind.precision + kind.scale)))
        rows.give_type(name, pa.int64() if pa.types.is_signed_integer(kind) else kind)
    return typed


def _filled(rows: Rows, written: Sequence[str]) -> tuple[str, ...]:
    """The declared columns that all files must gain now, so that a plain reader never finds a mix."""
    declared, schemas = rows.state.metadata.declared_schema, rows.file_schemas.values()
    names = (
        [name for name in load_schema(declared).names if name not in rows.partition_columns]
        if declared
        else []
    )
    lacked = {name: sum(name not in schema.names for schema in schemas) for name in names}
    if not any(lacked.get(name) for name in written):
        return ()
    # Those that no file has yet come along, or each would cost another rewrite of the whole table.
    return tuple(name for name, n in lacked.items() if n == len(schemas) or (n and name in written))


def _new_draft(rows: Rows) -> RowDraft:
    engine, state = rows.duck.engine, rows.state
    return RowDraft(engine, rows.duck.held.enter_context(Drafts(engine)), state.root, state.item.attributes)


def _remove_files(rows: Rows, draft: RowDraft) -> None:
    for files in batched(rows.files, 2000):
        draft.store(dict.fromkeys(file.path for file in files))


def _land(rows: Rows, draft: RowDraft, operation: str, count: int, beside: _Beside) -> Change:
    state = rows.state

    def work(txn: Transaction) -> int:
        table = namespace.by_id(txn, state.item.id)
        namespace.require_writable(txn, table)
        head = draft.root(txn)
        _require_compatible(txn, rows, table, beside)
        if table.head != state.root:
            table = history.capture(txn, table)
            try:
                head = merge.trees(txn, rows.name, state.root, head, table.head)
            except Conflict:
                raise _raced(rows) from None
        metadata = keeping_columns(txn, table.totals, btree.totals(txn, head), table.metadata)
        message = f"{count:,} row{'' if count == 1 else 's'}"
        return history.replace_head(txn, table, head, metadata, operation, message).version

    rows.duck.proceed()
    version = rows.duck.engine.command(work)
    return Change(rows.name, version, count, draft.files_written, draft.files_removed)


def _require_compatible(snap: Snapshot, rows: Rows, now: Item, beside: _Beside) -> None:
    """Stricter than a merge, for which two runs of `SET n = n + 1` would have made the same change."""
    then = rows.state
    if now.id != then.item.id or _rules(now.metadata) != _rules(then.metadata):
        raise _raced(rows)
    if beside is _Beside.ANYTHING:
        shape = columns.table_schema(snap, now.totals, now.metadata)
        schemas = map(load_schema, objects.load_schemas(snap, now.totals.schemas).values())
        has_filled = rows.file_schemas and _names_in(schemas) != _names_in(rows.file_schemas.values())
        if has_filled or (shape.names, shape.types) != (rows.schema.names, rows.schema.types):
            raise _raced(rows)
        return
    for change in inspection.file_changes(snap, then.root, now.head):
        sides = (change.old,) if beside is _Beside.ADD else (change.old, change.new)
        if any(entry and is_data_file(change.path, entry) for entry in sides):
            raise _raced(rows)


def _rules(metadata: Metadata) -> Metadata:
    return replace(metadata, properties={}, comment=None, column_comments={})


def _raced(rows: Rows) -> Conflict:
    return Conflict(f"{rows.name} kept changing while the statement ran, so nothing landed. Try again.")
