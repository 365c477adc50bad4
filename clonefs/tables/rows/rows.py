"""A table's rows as a DuckDB query.

DuckDB reads the Parquet files itself. Scanning the pyarrow dataset instead is several times slower, has no
row numbers, and would filter by Arrow's rules, in which NaN is not greater than every number.
"""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from clonefs.catalog import objects, tree
from clonefs.catalog.values import SchemaId
from clonefs.errors import Refused
from clonefs.parquet.schema import load_schema
from clonefs.tables import reading
from clonefs.tables.names import Name
from clonefs.tables.reading import OpenTable, TableFile
from clonefs.tables.rows import arrow_values, columns
from clonefs.tables.rows.duck import Duck, Served, Stream, condition, identifier, literal

#: In `Rows.numbered`: a row's file, as an index into `Rows.files`, and its place in that file.
FILE, ROW = "__clonefs_file", "__clonefs_row"
_ROW_NUMBER = "file_row_number"


class Rows:
    """The rows of an open table, or of some of its data files, with its own columns or with `schema`."""

    def __init__(
        self,
        duck: Duck,
        opened: OpenTable,
        files: Iterable[TableFile] | None = None,
        schema: pa.Schema | None = None,
    ) -> None:
        self.duck, self.opened, self.state = duck, opened, opened.state
        self.name = str(opened.state.name)
        totals, metadata = self.state.totals, self.state.metadata
        columns.require_plain_rows(self.name, totals, metadata)
        self._chosen = None if files is None else list(files)
        self.schema = schema or duck.engine.read(lambda snap: columns.table_schema(snap, totals, metadata))
        self.partition_columns = columns.partition_columns(totals, metadata)
        bodies = duck.engine.read(lambda snap: objects.load_schemas(snap, totals.schemas))
        self.file_schemas = {number: load_schema(body) for number, body in bodies.items()}
        self._is_value = cache(self._is_value_of)
        if totals.uncounted:
            self._require_footers()
        if not self.schema.names:
            raise Refused(f"{self.name} has no columns yet. Write a Parquet file into it, or add a column.")
        for one in (self.schema, *self.file_schemas.values()):
            require_distinct(self.name, one.names)

    @cached_property
    def files(self) -> list[TableFile]:
        return self.opened.data_files() if self._chosen is None else self._chosen

    def first_file(self) -> TableFile | None:
        """Of the table, without listing the others."""
        root = self.state.root
        return self.duck.engine.read(
            lambda snap: next(reading.with_objects(snap, islice(tree.data_files(snap, root), 1)), None)
        )

    def _require_footers(self) -> None:
        if unknown := next((file for file in self.files if file.entry.schema is None), None):
            raise columns.unknown_rows(self.name, unknown.path)

    @cached_property
    def view(self) -> str:
        """The name of a view with the table's columns."""
        return self.duck.view(self._query(numbered=False))

    @cached_property
    def numbered(self) -> str:
        """The name of a view with the table's columns, `FILE` and `ROW`."""
        return self.duck.view(self._query(numbered=True))

    def exact(self, view: str) -> str:
        """One of the views, for a change: reading a value that DuckDB has rounded is then an error."""
        guards = []
        for column in self._rounded:
            name, problem = identifier(column), literal(self._inexact(column))
            guards.append(f"CASE WHEN {name} IS NOT NULL THEN error({problem}) ELSE {name} END AS {name}")
        return self.duck.view(f"SELECT * REPLACE ({', '.join(guards)}) FROM {view}") if guards else view

    def require_exact(self, written: Iterable[str]) -> None:
        for column in written:
            if column in self._rounded:
                raise Refused(self._inexact(column))

    @cached_property
    def _rounded(self) -> list[str]:
        """DuckDB reads the widest decimals as doubles."""
        return [
            field.name
            for field in self.schema
            if any(
                pa.types.is_decimal(kind) and kind.precision > 38 for kind in arrow_values.leaves(field.type)
            )
        ]

    def _inexact(self, column: str) -> str:
        return (
            f"the column {column} of {self.name} has more than the 38 digits that SQL computes exactly, so no"
            " change may read or set it. Leave it out, or use another tool through a mount or fsspec."
        )

    @cached_property
    def types(self) -> dict[str, str]:
        """Each column's type in DuckDB."""
        return sql_types(self.duck, self.schema)

    @property
    def untyped(self) -> list[str]:
        """The columns of Arrow's null type, which pandas gives to one that holds only `None`."""
        return [field.name for field in self.schema if pa.types.is_null(field.type)]

    def give_type(self, column: str, kind: pa.DataType) -> None:
        """For the files that are written from now on. The views keep the type that the table has."""
        self.schema = self.schema.set(self._positions[column], self.schema.field(column).with_type(kind))

    def schema_in(self, file: TableFile) -> pa.Schema:
        assert file.entry.schema is not None
        return self.file_schemas[file.entry.schema]

    def stream(self, file: TableFile) -> Stream:
        assert file.stored is not None
        return Stream(self.opened.open(file.path, file.stored), file.entry.size, self.duck.failures)

    def where(self, predicate: str) -> str:
        """A query for `FILE` and `ROW` of the rows for which a user's predicate is true."""
        return f"SELECT {FILE}, {ROW} FROM {self.exact(self.numbered)} WHERE {condition(predicate)}"

    def matching(self, predicate: str) -> list[tuple[TableFile, int]]:
        """The files that hold a row for which a user's predicate is true, and how many each holds."""
        query = f"SELECT {FILE}, count(*) FROM ({self.where(predicate)}) GROUP BY 1 ORDER BY 1"
        return [(self.files[number], rows) for number, rows in self.duck.db.execute(query).fetchall()]

    def close(self) -> None:
        """Let go of the files, whose checksums take memory, before `duck` ends. The views end with them."""
        for glob in self._globs.values():
            self.duck.withdraw(glob)

    def _values_in_path(self, file: TableFile) -> dict[str, str | None]:
        """The columns that a file's directories decide, even if the file has them too."""
        found = {}
        for key, text in columns.partition_values(file.path).items():
            if (column := self._spellings.get(_folded(key))) is None:
                continue
            if self._is_value(column, text):
                found[column] = text
            elif _folded(column) not in map(_folded, self.schema_in(file).names):
                raise columns.misplaced(self.name, file.path, column, text, self.schema.field(column).type)
        return found

    def _is_value_of(self, column: str, text: str | None) -> bool:
        return columns.typed_value(text, self.schema.field(column).type) is not None

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.schema.names)}

    @cached_property
    def _spellings(self) -> dict[bytes, str]:
        """A file or a path may spell a column in another letter case."""
        return {_folded(name): name for name in self.schema.names}

    @cached_property
    def _globs(self) -> dict[tuple[SchemaId, tuple[str, ...]], str]:
        """DuckDB takes the columns from the first file of a list, so each list is of one schema."""
        groups: dict[tuple[SchemaId, tuple[str, ...]], list[tuple[str, Served]]] = defaultdict(list)
        for number, file in enumerate(self.files):
            assert file.entry.schema is not None
            values = self._values_in_path(file)
            # In hex, since DuckDB has its own opinions on escapes and on the word NULL.
            directories = [f"{FILE}={number}"] + [
                f"{self._key(column)}={'null_' if text is None else 'x' + text.encode().hex()}"
                for column, text in values.items()
            ]
            served = (file.entry.size, partial(self.stream, file))
            groups[file.entry.schema, tuple(values)].append(("/".join(directories), served))
        self.duck.expect(file.stored for file in self.files if file.stored)
        return {shape: self.duck.serve(files) for shape, files in groups.items()}

    def _key(self, column: str) -> str:
        return f"__clonefs_key{self._positions[column]}"

    def _query(self, *, numbered: bool) -> str:
        selects = []
        for (schema, keys), glob in self._globs.items():
            in_file = {_folded(field.name): field for field in self.file_schemas[schema]}
            values = [self._value(field, in_file.get(_folded(field.name)), keys) for field in self.schema]
            if numbered:
                values += [f"{FILE}::INTEGER AS {FILE}", f"{_ROW_NUMBER} AS {ROW}"]
            # Parquet's statistics leave NaN out, so by default DuckDB would skip rows that match.
            options = "hive_partitioning = true, hive_types_autocast = false, can_have_nan = true"
            source = (
                f"read_parquet({literal(glob)}, {options}) AS file({', '.join(map(_own, in_file.values()))})"
            )
            selects.append(f"SELECT {', '.join(values)} FROM {source}")
        if not selects:
            values = [self._value(field, None, ()) for field in self.schema]
            values += [f"0 AS {FILE}", f"0::BIGINT AS {ROW}"] if numbered else []
            return f"SELECT {', '.join(values)} WHERE false"
        return _union(selects)

    @cached_property
    def _as_stored(self) -> set[str]:
        """The columns that some files give with no cast, as DuckDB reads them: an ENUM as text, say."""
        kinds = dict(zip(self.schema.names, self.schema.types, strict=True))
        return {
            field.name
            for schema, keys in self._globs
            for field in self.file_schemas[schema]
            if field.name in kinds
            and field.name not in keys
            and _needs_no_cast(field.type, kinds[field.name])
        }

    def _value(self, field: pa.Field, in_file: pa.Field | None, keys: Sequence[str]) -> str:
        name = identifier(field.name)
        if field.name in keys:
            value = f"decode(unhex(substr(nullif({self._key(field.name)}, 'null_'), 2)))"
        elif in_file is None:
            if field.name in self._as_stored:
                return f"NULL AS {name}"
            value = "NULL"
        elif _needs_no_cast(in_file.type, field.type):
            return f"{_own(in_file)} AS {name}"
        elif _has_fractions(in_file.type) and (
            pa.types.is_integer(field.type) or pa.types.is_decimal(field.type)
        ):
            problem = literal(f"a file of {self.name} has a value of {field.name} that is no {field.type}")
            rounded = f"CAST({_own(in_file)} AS {self.types[field.name]}) <> {_own(in_file)}"
            value = f"CASE WHEN {rounded} THEN error({problem}) ELSE {_own(in_file)} END"
        else:
            value = _own(in_file)
        return f"CAST({value} AS {self.types[field.name]}) AS {name}"


def open_together(duck: Duck, names: Sequence[Name]) -> list[OpenTable]:
    """They last as long as `duck`."""
    return [duck.held.enter_context(table) for table in reading.open_together(duck.engine, names)]


def sql_types(duck: Duck, schema: pa.Schema) -> dict[str, str]:
    """The types that DuckDB gives these columns when it finds them in a Parquet file."""
    pq.ParquetWriter(empty := io.BytesIO(), schema).close()
    data = empty.getvalue()
    glob = duck.serve([("empty", (len(data), lambda: io.BytesIO(data)))])
    return dict(zip(schema.names, duck.types(f"FROM read_parquet({literal(glob)})").values(), strict=True))


def require_distinct(table: str, names: Sequence[str]) -> None:
    for name, times in Counter(map(_folded, names)).items():
        if times > 1 or not name:
            raise Refused(
                f"{table} has {times} column{'s' * (times > 1)} named {name.decode()!r}, in any letter case."
                " SQL needs a name of its own for each."
            )


def _folded(name: str) -> bytes:
    """As DuckDB compares names: only ASCII letters have a case."""
    return name.encode().lower()


def _own(in_file: pa.Field) -> str:
    """What a query calls a file's column, which must not hide DuckDB's numbering of the rows."""
    return "__clonefs_own" if in_file.name.lower() == _ROW_NUMBER else identifier(in_file.name)


def _needs_no_cast(in_file: pa.DataType, wanted: pa.DataType) -> bool:
    """To Arrow a VARIANT is a struct, whose fields differ with how each file shreds it."""
    return in_file == wanted or all(
        pa.types.is_struct(kind) and {field.name for field in kind} - {"typed_value"} == {"metadata", "value"}
        for kind in (in_file, wanted)
    )


def _has_fractions(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _union(selects: Sequence[str]) -> str:
    """As a balanced tree: a long chain would pass DuckDB's limit on depth."""
    if len(selects) == 1:
        return selects[0]
    middle = len(selects) // 2
    return f"({_union(selects[:middle])}) UNION ALL ({_union(selects[middle:])})"
