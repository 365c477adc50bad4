"""`diff --rows`: the rows that only one of two states has. Files that both have are not read."""

from collections import Counter
from collections.abc import Generator, Iterator
from itertools import count

import pyarrow as pa

from clonefs.catalog.entry import Entry, Parts, is_data_file
from clonefs.tables import reading
from clonefs.tables.engine import Engine
from clonefs.tables.inspection import file_changes
from clonefs.tables.names import Name
from clonefs.tables.rows import columns
from clonefs.tables.rows.duck import Duck, identifier
from clonefs.tables.rows.rows import Rows, open_together

_WEIGHT = "__clonefs_weight"
_File = tuple[Parts, Entry]


def run(engine: Engine, first: Name, second: Name) -> pa.RecordBatchReader:
    """In the order of their values. A row that one side has twice more than the other comes twice."""
    stream = _stream(engine, first, second)
    return pa.RecordBatchReader.from_batches(next(stream), stream)


def _stream(engine: Engine, first: Name, second: Name) -> Generator[pa.Schema | pa.RecordBatch, None, None]:
    """The schema, then the batches. Both tables are held until this ends or is garbage."""
    with Duck(engine) as duck:
        sides = open_together(duck, [first, second])
        changes = engine.read(lambda snap: list(file_changes(snap, *(side.state.root for side in sides))))
        removed = [(c.path, c.old) for c in changes if c.old and is_data_file(c.path, c.old)]
        added = [(c.path, c.new) for c in changes if c.new and is_data_file(c.path, c.new)]
        selects = []
        for side, own, other, weight in zip(sides, (removed, added), (added, removed), (-1, 1), strict=True):
            state = side.state
            columns.require_plain_rows(str(state.name), state.totals, state.metadata)
            if state.totals.data_files or state.metadata.declared_schema:
                with engine.catalog.snapshot() as snap:
                    files = list(reading.with_objects(snap, _unmatched(own, other)))
                selects.append(f"SELECT {weight} AS {_WEIGHT}, * FROM {Rows(duck, side, files).view}")
        both = " UNION ALL BY NAME ".join(selects) or f"SELECT 0 AS {_WEIGHT} WHERE false"
        names = list(duck.types(both))[1:]
        values = "".join(f", {identifier(name)}" for name in names)
        sign = next(name for n in count() if (name := "_" * n + "change") not in map(str.lower, names))
        order = "".join(f"{position}, " for position in range(2, len(names) + 2))
        reader = duck.db.sql(
            f"SELECT CASE WHEN {_WEIGHT} < 0 THEN '-' ELSE '+' END AS {sign}{values}"
            f" FROM (SELECT *, unnest(range(abs({_WEIGHT})))"
            f" FROM (SELECT sum({_WEIGHT})::BIGINT AS {_WEIGHT}{values} FROM ({both}) GROUP BY ALL))"
            f" ORDER BY {order}1"
        ).to_arrow_reader(1 << 16)
        yield reader.schema
        yield from reader


def _unmatched(own: list[_File], other: list[_File]) -> Iterator[_File]:
    """Leave out each file that the other side has under another name, in the same partition."""

    def rows_of(file: _File) -> object:
        return file[1].object, frozenset(columns.partition_values(file[0]).items())

    spare = Counter(map(rows_of, other))
    for file in own:
        spare[key := rows_of(file)] -= 1
        if spare[key] < 0:
            yield file
