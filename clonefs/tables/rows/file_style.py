"""Writing Parquet the way that a table's own writer did, so that no reader sees a type change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct
from msgspec.structs import replace

from clonefs.errors import Refused
from clonefs.parquet import annotations
from clonefs.parquet.annotations import Annotation, Place
from clonefs.parquet.footer import ReadRange
from clonefs.tables.rows import arrow_values

ROW_GROUP_ROWS = 1 << 18
#: Writers' own copies of the schema, which their readers prefer to the file's.
SCHEMA_COPIES = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema", b"avro.schema")
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "LZO": "SNAPPY", "UNKNOWN": "LZ4"}
#: These sort as the bytes or integers that Arrow takes them for, and SQL's values are just those too.
_TRANSPARENT = ("ENUM", "BSON", "TIMESTAMP")


class Style(Struct, frozen=True):
    int96: bool = False
    integer_decimals: bool = False
    utc_times: bool = False
    #: Each with the Arrow type of its column, and for as long as the column keeps that.
    annotated: tuple[tuple[Annotation, pa.DataType], ...] = ()
    compression: str = "SNAPPY"
    #: The columns that are not worth a dictionary.
    plain: frozenset[str] = frozenset()

    @property
    def opaque(self) -> dict[str, pa.DataType]:
        """The columns whose values SQL can keep or remove, but not encode."""
        return {one.place.column: kind for one, kind in self.annotated if one.type not in _TRANSPARENT}

    def require_writable(self, table: str, column: str) -> None:
        """Before SQL gives a column values."""
        for one, _ in self.annotated:
            if one.place.column == column and one.type not in _TRANSPARENT:
                raise Refused(
                    f"the column {column} of {table} has Parquet's type {one.type}, which SQL can keep or set"
                    " to NULL, but not encode. Write it with another tool, through a mount or fsspec."
                )

    @contextmanager
    def writing(self, path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
        """Gives a function that appends rows."""
        kinds = dict(zip(schema.names, schema.types, strict=True))
        kept = [one for one, kind in self.annotated if kinds.get(one.place.column) == kind]
        opaque = self.opaque
        times = {one.place for one in kept if one.type == "TIMESTAMP"}
        stored = pa.schema(_as_integers(field, times) for field in schema) if times else schema
        nested = any(map(pa.types.is_nested, kinds.values()))
        with (
            pa.OSFile(str(path), "wb") as sink,
            pq.ParquetWriter(
                sink,
                stored,
                compression=self.compression,
                use_dictionary=nested or [name for name in kinds if name not in self.plain],
                write_statistics=not opaque or [name for name in kinds if name not in opaque],
                use_deprecated_int96_timestamps=self.int96,
                store_decimal_as_integer=self.integer_decimals,
                write_time_adjusted_to_utc=self.utc_times,
                store_schema=not times,
            ) as writer,
        ):
            yield lambda rows: writer.write_table(
                arrow_values.retyped(rows, stored) if times else rows, ROW_GROUP_ROWS
            )
            if times and schema.metadata:
                writer.add_key_value_metadata(schema.metadata)
        if kept:
            annotations.restore(path, kept)


def of_types(file: pq.ParquetFile, size: int, read: ReadRange) -> Style:
    """What a file's schema says."""
    leaves = list(file.schema)
    int96 = any(leaf.physical_type == "INT96" for leaf in leaves)
    return Style(
        int96,
        any(leaf.logical_type.type == "DECIMAL" and leaf.physical_type.startswith("INT") for leaf in leaves),
        any(leaf.logical_type.type == "TIME" and "UTC=true" in str(leaf.logical_type) for leaf in leaves),
        tuple(
            (one, file.schema_arrow.field(one.place.column).type)
            for one in annotations.find(size, read)
            if int96 or one.type != "TIMESTAMP"
        ),
    )


def with_encodings(style: Style, metadata: pq.FileMetaData) -> Style:
    """Only once a row has been read: pyarrow ends the process if one of these columns is encrypted."""
    group = metadata.row_group(0)
    chunks = [group.column(number) for number in range(group.num_columns)]
    codec = chunks[0].compression
    plain = frozenset(chunk.path_in_schema for chunk in chunks if not chunk.has_dictionary_page)
    return replace(style, compression=_CODECS.get(codec, codec), plain=plain)


def _as_integers(field: pa.Field, times: set[Place]) -> pa.Field:
    """Arrow writes every timestamp as INT96 or none, and Spark's files have both."""
    kinds = enumerate(arrow_values.leaves(field.type))
    return arrow_values.with_leaves(
        field, (pa.int64() if Place(field.name, leaf, 0) in times else kind for leaf, kind in kinds)
    )
