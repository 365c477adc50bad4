"""What the mount knows of a file while it is open, or on its way to the store."""

import trio
from msgspec import Struct, field

from clonefs.catalog.transaction import Actor
from clonefs.catalog.values import ItemId, ObjectId
from clonefs.files.reader import OpenObject
from clonefs.files.staging import StagedFile


class OpenFile(Struct, eq=False):
    readers: int = 0
    writers: int = 0
    #: Background stores, and calls that use the file without a handle.
    jobs: int = 0
    #: The objects that it keeps from the collector.
    pins: tuple[ObjectId | None, ...] = ()
    #: The object that reads go to, unless the bytes are staged.
    source: tuple[ObjectId, OpenObject] | None = None
    #: A file of the Delta view's log.
    generated: bytes | None = None

    staged: StagedFile | None = None
    #: Held while the staged bytes are fetched or stored.
    lock: trio.Lock = field(default_factory=trio.Lock)
    #: The catalog lacks the staged bytes, or only the attributes.
    new_bytes: bool = False
    new_attributes: bool = False
    #: A descriptor was closed, and the bytes wait for the last release.
    closing: bool = False
    author: Actor = field(default_factory=Actor)
    #: The table that it keeps from getting a whole version.
    table: ItemId | None = None
    #: The errno of a write or store that failed. The file is lost to this mount from then on.
    failed: int = 0

    @property
    def is_pending(self) -> bool:
        return self.new_bytes or self.new_attributes

    @property
    def is_changing(self) -> bool:
        return bool(self.writers or self.is_pending)
