"""What the API returns, and `--json` prints. Sizes are bytes; times are UTC."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from clonefs.catalog.metadata import Constraint

ItemKind = Literal["volume", "database", "schema", "table", "clone", "snapshot"]


class Origin(Struct, frozen=True):
    """The base's name and version when it was cloned, and when that was."""

    name: str
    version: int
    time: datetime


class Listing(Struct, frozen=True):
    name: str
    kind: ItemKind
    base: Origin | None
    files: int
    bytes: int
    rows: int | None
    version: int
    dropped: datetime | None = None
    #: The present name of the table that it was cloned from, while that is listed too.
    parent: str | None = None


class Column(Struct, frozen=True):
    name: str
    type: str
    nullable: bool
    comment: str | None


class Description(Struct, frozen=True):
    name: str
    kind: ItemKind
    version: int
    #: Whether the head has changes that no version holds yet.
    changed: bool
    files: int
    bytes: int
    foreign_bytes: int
    rows: int | None
    format: str
    base: Origin | None
    columns: list[Column]
    partition_columns: list[str]
    constraints: list[Constraint]
    properties: dict[str, str]
    comment: str | None
    retention_seconds: int
    owner: str
    protected: bool
    created: datetime
    expires: datetime | None
    tags: dict[str, int]


class FileReport(Struct, frozen=True, gc=False):
    path: str
    bytes: int
    #: `None` unless it is a data file with a readable footer.
    rows: int | None
    #: `None` for an empty file or a link.
    url: str | None
    data: bool


class VersionReport(Struct, frozen=True):
    table: str
    version: int
    time: datetime
    kind: str
    operation: str
    message: str
    author: str
    transaction: int
    files: int
    bytes: int
    rows: int | None
    tags: list[str]


class ColumnChange(Struct, frozen=True):
    name: str
    before: str | None
    after: str | None


class Diff(Struct, frozen=True):
    added: list[str]
    removed: list[str]
    changed: list[str]
    rows_before: int | None
    rows_after: int | None
    columns: list[ColumnChange]


class Landed(Struct, frozen=True):
    """One transaction's effect, which `restore(before=transaction)` undoes."""

    transaction: int
    #: The new version of each table that changed; `None` for one that was dropped.
    versions: dict[str, int | None]


class Restored(Struct, frozen=True):
    table: str
    action: Literal["restore", "drop", "undrop", "rename"]
    #: The version that the table now equals.
    source: int | None
    files_added: int = 0
    files_removed: int = 0
    files_changed: int = 0
    renamed_from: str | None = None


class Restoration(Struct, frozen=True):
    #: `None` for a dry run.
    transaction: int | None
    tables: list[Restored]


class Transfer(Struct, frozen=True):
    """An import or export."""

    tables: list[str]
    files: int
    bytes: int
    #: What had to be copied: the rest was there already, or stays where it lies.
    bytes_moved: int
    skipped: list[str] = []


class Collection(Struct):
    versions_expired: int = 0
    objects_deleted: int = 0
    bytes_freed: int = 0
    objects_failed: int = 0
    #: Unfinished uploads and stray keys, kept for one retention period in case they are a last copy.
    objects_orphaned: int = 0
    errors: list[str] = []


class MountReport(Struct, frozen=True):
    path: str
    host: str
    pid: int
    read_only: bool
    #: It serves a `clonefs run`.
    private: bool
    open_for_writing: list[str]


class Waiting(Struct, frozen=True):
    table: str
    reason: str


class Status(Struct, frozen=True):
    volume: str
    store: str
    endpoint: str | None
    catalog: str
    retention_seconds: int
    mounts: list[MountReport]
    uploads: int
    upload_bytes: int
    orphaned_objects: int
    #: Journal records that are not in the store yet.
    journal_backlog: int
    cache_bytes: int
    last_gc: datetime | None
    #: Tables whose newest version is partial.
    waiting: list[Waiting]
    #: Files that could not be stored, and whose bytes wait on this host.
    kept_files: list[str]
    errors: list[str]
    warnings: list[str]
