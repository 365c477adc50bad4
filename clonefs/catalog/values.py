"""Ids, and what the catalog knows of an object's bytes."""

from enum import IntEnum
from typing import NewType

from msgspec import Struct

from clonefs.store.interface import Revision

ItemId = NewType("ItemId", int)
LeaseId = NewType("LeaseId", int)
NodeId = NewType("NodeId", int)
ObjectId = NewType("ObjectId", int)
SchemaId = NewType("SchemaId", int)


class Format(IntEnum):
    """What a file's bytes are."""

    OTHER = 0
    PARQUET = 1
    FOOTERLESS = 2  # starts as Parquet and does not end as it: a writer has not finished


class Foreign(Struct, frozen=True, array_like=True):
    """Where an object that was imported in place lies. Its key is relative to `url`."""

    url: str
    endpoint: str | None
    revision: Revision


class Content(Struct, frozen=True, array_like=True):
    """What one look at a file's bytes tells. A foreign object has no digest and no checksums."""

    size: int
    digest: bytes = b""
    checksums: bytes = b""
    format: Format = Format.OTHER
    rows: int | None = None
    schema: SchemaId | None = None
    layout: bytes = b""


class StoredObject(Struct, frozen=True):
    """One file's bytes in a store. They never change."""

    id: ObjectId
    key: str
    content: Content
    foreign: Foreign | None = None
