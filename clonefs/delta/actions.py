"""The bytes of commits and checkpoints.

A listing shows every log file's size, and must not wait for the footers that its statistics come from.
So a size is worked out from the catalog alone, with room for statistics, and the bytes are padded to it.
"""

import io
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import json
from xxhash import xxh3_64_hexdigest

from clonefs.catalog.entry import Entry, Parts
from clonefs.catalog.values import SchemaId
from clonefs.catalog.versions import Version
from clonefs.delta import statistics
from clonefs.delta.schema import Layout
from clonefs.parquet.footer import TRAILER_SIZE

Action = dict[str, dict[str, Any]]
#: In one log file only this many files, the largest, have bounds: each costs a read of the store.
MOST_WITH_BOUNDS = 10_000
_CHECKPOINT_FRAME = 8 << 10
_PARTITION_FRAME = 8

_TEXTS = pa.map_(pa.string(), pa.string())
_CHECKPOINT_SCHEMA = pa.schema(
    {
        "protocol": pa.struct(
            {
                "minReaderVersion": pa.int32(),
                "minWriterVersion": pa.int32(),
                "readerFeatures": pa.list_(pa.string()),
                "writerFeatures": pa.list_(pa.string()),
            }
        ),
        "metaData": pa.struct(
            {
                "id": pa.string(),
                "description": pa.string(),
                "format": pa.struct({"provider": pa.string(), "options": _TEXTS}),
                "schemaString": pa.string(),
                "partitionColumns": pa.list_(pa.string()),
                "configuration": _TEXTS,
            }
        ),
        "add": pa.struct(
            {
                "path": pa.string(),
                "partitionValues": _TEXTS,
                "size": pa.int64(),
                "modificationTime": pa.int64(),
                "dataChange": pa.bool_(),
                "stats": pa.string(),
            }
        ),
        "remove": pa.struct({"path": pa.string(), "deletionTimestamp": pa.int64(), "dataChange": pa.bool_()}),
    }
)


def holder_name(path: Parts, entry: Entry) -> str:
    """The directory in which the view shows one object at one path.

    With the path alone, an overwritten file would have two meanings. With the object alone, equal files at
    two paths would share directories, and so each other's permissions.
    """
    return f"{entry.object}-{xxh3_64_hexdigest('/'.join(path).encode())}"


class Writer:
    """Actions under one layout."""

    def __init__(self, table_id: str, layout: Layout) -> None:
        self.layout = layout
        self.indexed = statistics.indexed_columns(layout)
        self._room = statistics.room(self.indexed)
        self._directories: dict[tuple[Parts, SchemaId], dict[str, str | None]] = {}
        self.header = [
            _protocol(layout.features),
            _metadata(table_id, layout.schema_string, layout.partition_columns, layout.description),
        ]

    def add(self, path: Parts, entry: Entry, stats: str | None = None) -> Action:
        """Raises `Inexpressible` if the path does not give the file's partition."""
        assert entry.schema is not None
        if (values := self._directories.get((path[:-1], entry.schema))) is None:
            values = self.layout.partition_values(path, entry.schema)
            self._directories[path[:-1], entry.schema] = values
        return {
            "add": {
                "path": _uri(path, entry),
                "partitionValues": values,
                "size": entry.size,
                "modificationTime": milliseconds(entry.attributes.mtime),
                "dataChange": True,
                "stats": stats or statistics.row_count(entry.rows),
            }
        }

    def room_for_bounds(self, files: int) -> int:
        return min(files, MOST_WITH_BOUNDS) * self._room

    def padded_add(self, path: Parts, entry: Entry, stats: str | None) -> bytes:
        bare = line(self.add(path, entry))
        if stats is None:
            return bare
        return json.encode(self.add(path, entry, stats)).ljust(len(bare) + self._room - 1) + b"\n"

    def checkpoint_size(self, files: int, bare_adds: int) -> int:
        """A row of Parquet takes less than the same action as JSON, but for each partition's lengths."""
        frames = _CHECKPOINT_FRAME + files * len(self.layout.partition_columns) * _PARTITION_FRAME
        return frames + len(lines(self.header)) + bare_adds + self.room_for_bounds(files)

    def checkpoint(self, adds: Iterable[Action], size: int) -> bytes:
        sink = io.BytesIO()
        rows = pa.Table.from_pylist([*self.header, *adds], _CHECKPOINT_SCHEMA)
        pq.write_table(rows, sink, use_dictionary=False, write_statistics=False, store_schema=False)
        body = sink.getvalue()
        assert len(body) <= size
        footer_start = len(body) - TRAILER_SIZE - int.from_bytes(body[-TRAILER_SIZE:-4], "little")
        # Nothing in a Parquet file points at what lies between its last row group and its footer.
        return b"".join((body[:footer_start], bytes(size - len(body)), body[footer_start:]))


def remove(path: Parts, entry: Entry, version: Version) -> Action:
    when = milliseconds(version.time)
    return {"remove": {"path": _uri(path, entry), "deletionTimestamp": when, "dataChange": True}}


def commit_info(version: Version) -> Action:
    info = {
        "timestamp": milliseconds(version.time),
        "operation": version.operation.upper(),
        "operationParameters": {"kind": version.kind},
        "userName": version.author,
        "engineInfo": "clonefs",
    }
    return {"commitInfo": info | ({"userMetadata": version.message} if version.message else {})}


def refusal(table_id: str, why: str) -> bytes:
    """A commit that no reader gets past.

    It demands a reader feature whose name is the reason, which readers print. For one that ignores the
    protocol, it also adds a file that does not exist.
    """
    column = {"name": "unreadable", "type": "string", "nullable": True, "metadata": {}}
    schema = json.encode({"type": "struct", "fields": [column]}).decode()
    name = re.sub(r"\W+", "-", why, flags=re.ASCII)[:200]
    missing = {"path": name, "partitionValues": {}, "size": 1, "modificationTime": 0, "dataChange": True}
    info = {"operation": "UNREADABLE", "userMetadata": why, "engineInfo": "clonefs"}
    body = lines([{"commitInfo": info}, _protocol([why]), _metadata(table_id, schema), {"add": missing}])
    return of_parity(body, 1)


def of_parity(body: bytes, parity: int) -> bytes:
    """Refusals are odd in size and other commits even, so that one that replaces another looks changed."""
    return body if len(body) % 2 == parity else body[:-1] + b" \n"


def line(action: Action) -> bytes:
    return json.encode(action) + b"\n"


def lines(actions: Iterable[Action]) -> bytes:
    return b"".join(map(line, actions))


def milliseconds(nanoseconds: int) -> int:
    return nanoseconds // 10**6


def _uri(path: Parts, entry: Entry) -> str:
    return f"{holder_name(path, entry)}/{quote('/'.join(path), safe='/=')}"


def _protocol(features: list[str]) -> Action:
    if not features:
        return {"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}
    named = {"readerFeatures": features, "writerFeatures": features}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **named}}


def _metadata(table_id: str, schema: str, partitions: Parts = (), description: str | None = None) -> Action:
    return {
        "metaData": {
            "id": table_id,
            "description": description,
            "format": {"provider": "parquet", "options": {}},
            "schemaString": schema,
            "partitionColumns": partitions,
            "configuration": {},
        }
    }
