"""A table as a pyarrow dataset, read through the cache and the planner."""

from functools import cache, reduce
from operator import and_

import pyarrow.dataset as ds

from clonefs.catalog import objects, tree
from clonefs.catalog.entry import Parts
from clonefs.catalog.values import SchemaId
from clonefs.parquet.schema import load_schema
from clonefs.tables.reading import OpenTable
from clonefs.tables.rows import arrow_files, columns

# In nanoseconds, Spark's INT96 timestamps would wrap around after the year 2262. The planner reads ahead,
# and Arrow's own buffering would hold each file's columns in memory until its scan ends.
_FORMAT = ds.ParquetFileFormat(coerce_int96_timestamp_unit="us", pre_buffer=False)


def of_table(opened: OpenTable, keep_alive: object = None) -> ds.Dataset:
    """Every row. Whatever is derived from the dataset holds `opened` and `keep_alive`."""
    state = opened.state
    columns.require_plain_rows(str(state.name), state.totals, state.metadata)
    files, fields = opened.engine.read(
        lambda snap: (
            list(tree.data_files(snap, state.root)),
            columns.table_schema(snap, state.totals, state.metadata),
        )
    )
    types = {field.name: field.type for field in fields}

    @cache
    def equality(column: str, text: str | None) -> ds.Expression | None:
        if (value := columns.typed_value(text, types[column])) is None:
            return None
        return ds.field(column) == value if value.is_valid else ds.field(column).is_null()

    @cache
    def columns_in(file_schema: SchemaId) -> list[str]:
        [body] = opened.engine.read(lambda snap: objects.load_schemas(snap, [file_schema])).values()
        return list(load_schema(body).names)

    def guarantee(path: Parts, file_schema: SchemaId) -> ds.Expression:
        """What the path says of every row. Arrow fills those columns from it, and prunes by it."""
        known = []
        for column, text in columns.partition_values(path).items():
            if column not in types:
                continue
            if (condition := equality(column, text)) is not None:
                known.append(condition)
            elif column not in columns_in(file_schema):
                raise columns.misplaced(str(state.name), path, column, text, types[column])
        return reduce(and_, known) if known else ds.scalar(True)

    guarantees: dict[tuple[Parts, SchemaId | None], ds.Expression] = {}
    for path, entry in files:
        if entry.schema is None:
            raise columns.unknown_rows(str(state.name), path)
        if (path[:-1], entry.schema) not in guarantees:
            guarantees[path[:-1], entry.schema] = guarantee(path, entry.schema)
    return ds.FileSystemDataset.from_paths(
        ["/".join(path) for path, _ in files],
        schema=fields,
        format=_FORMAT,
        filesystem=arrow_files.filesystem(opened, keep_alive),
        partitions=[guarantees[path[:-1], entry.schema] for path, entry in files],
    )
