"""What the rest of clonefs may ask of a store."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct


class Revision(Struct, frozen=True, array_like=True):
    """Which bytes of a key are meant, where somebody else may overwrite it."""

    etag: str
    version_id: str | None = None


class Listed(Struct, frozen=True):
    """One key, relative to the store's prefix and exactly as the store spells it."""

    key: str
    size: int
    modified_ns: int
    revision: Revision
    archived: bool = False


class Store(Protocol):
    """Keys under one prefix. Thread-safe; retries inside, and raises `StoreError` when it gives up."""

    @property
    def url(self) -> str:
        """`s3://bucket/prefix` or an absolute directory, with no trailing slash."""

    def get(
        self, key: str, start: int = 0, end: int | None = None, revision: Revision | None = None
    ) -> memoryview:
        """Exactly the bytes `[start, end)`, or all from `start`.

        Raises `KeyMissing`, or `Damaged` if the key is shorter than `end` or is not `revision`.
        """

    def put(self, key: str, source: bytes | Path) -> None:
        """Store `source` whole and durably, or not at all. A file is streamed."""

    def create(self, key: str, data: bytes) -> None:
        """As `put`, but raise `KeyTaken` if the key exists, even through our own lost reply."""

    def empty(self, keys: Sequence[str]) -> None:
        """Leave each key with no bytes, durably. One that is missing is made."""

    def copy(
        self, source: "Store", source_key: str, key: str, size: int, revision: Revision | None = None
    ) -> None:
        """Copy a key of any store, inside the server where it can be done there."""

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        """Delete the keys, and return those that remain with the cause. A missing key is no failure."""

    def abort_uploads(self, key: str) -> None:
        """Discard the parts that an interrupted `put` or `copy` of `key` left."""

    def stat(self, key: str) -> Listed:
        """One key, with its version id if the store has them. Raises `KeyMissing`."""

    def list(self, folder: str = "", after: str = "") -> Iterator[Listed]:
        """The keys under `folder/` that sort after `after`, in byte order, a page at a time."""

    def keeps_deleted(self) -> bool:
        """Whether bucket versioning would keep what `delete` removes."""
