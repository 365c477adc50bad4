"""A table's columns: those declared, those in its files, and those in its paths."""

from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from clonefs.catalog import objects
from clonefs.catalog.entry import Parts, Totals
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot
from clonefs.parquet.schema import load_schema

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def partition_columns(totals: Totals, metadata: Metadata) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*metadata.partition_columns, *map(unquote, totals.partition_keys))))


def partition_values(path: Parts) -> dict[str, str | None]:
    """What a file's directories say of its rows. Escapes are decoded once."""
    pairs = (name.partition("=") for name in path[:-1])
    return {
        unquote(key): None if value == NULL_PARTITION else unquote(value)
        for key, is_, value in pairs
        if key and is_
    }


def table_schema(snap: Snapshot, totals: Totals, metadata: Metadata) -> pa.Schema:
    """The union by name. A declared type stands; a column only in paths is a string."""
    declared = load_schema(metadata.declared_schema) if metadata.declared_schema else pa.schema([])
    fields = {field.name: field for field in declared}
    in_files = [load_schema(body) for body in objects.load_schemas(snap, totals.schemas).values()]
    for schema in in_files:
        for field in schema:
            if field.name not in declared.names:
                fields[field.name] = _widened(fields.get(field.name, field), field)
    for schema in in_files:
        for name in fields.keys() - set(schema.names) - set(declared.names):
            fields[name] = fields[name].with_nullable(True)
    for name in partition_columns(totals, metadata):
        fields.setdefault(name, pa.field(name, pa.string()))
    return pa.schema(fields.values())


def _widened(known: pa.Field, other: pa.Field) -> pa.Field:
    """A field that holds both, or the first where there is none."""
    if not known.equals(other):
        with suppress(pa.ArrowException):
            return pa.unify_schemas(
                [pa.schema([known]), pa.schema([other])], promote_options="permissive"
            ).field(0)
    return known
