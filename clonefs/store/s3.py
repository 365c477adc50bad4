"""A store under a prefix of an S3 bucket."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from clonefs.store.directory import DirectoryStore
from clonefs.store.interface import Listed, Revision, Store
from clonefs.store.s3_access import CONNECTIONS, Access
from clonefs.store.s3_fast import FastPath
from clonefs.store.s3_parts import SINGLE_PUT_BYTES, ReadRange

if TYPE_CHECKING:
    from clonefs.store.s3_bucket import Bucket


class S3Store:
    """A `Store` that tries the fast path first, and loads boto3 only for the rest."""

    def __init__(self, bucket: str, prefix: str = "", endpoint: str | None = None) -> None:
        # The slash keeps `lake` out of `lake2`.
        self._prefix = f"{prefix}/" if prefix else ""
        self._access = Access(bucket, endpoint)
        self._fast = FastPath(self._access)

    @property
    def url(self) -> str:
        return f"s3://{self._access.bucket}/{self._prefix}".removesuffix("/")

    def get(
        self, key: str, start: int = 0, end: int | None = None, revision: Revision | None = None
    ) -> memoryview:
        wanted = (self._prefix + key, start, end, revision)
        data = None if start == end else self._fast.get(*wanted)
        return self._bucket.get(*wanted) if data is None else data

    def put(self, key: str, source: bytes | Path) -> None:
        read_range: ReadRange
        if isinstance(source, Path):
            folder = DirectoryStore(source.absolute().parent)
            size, read_range = folder.stat(source.name).size, partial(folder.get, source.name)
        else:
            size, read_range = len(source), lambda start, end: memoryview(source)[start:end]
        if not self._fast.put(self._prefix + key, source, size):
            self._bucket.put(self._prefix + key, read_range, size)

    def create(self, key: str, data: bytes) -> None:
        if not self._fast.create(self._prefix + key, data):
            self._bucket.create(self._prefix + key, data)

    def empty(self, keys: Sequence[str]) -> None:
        with ThreadPoolExecutor(CONNECTIONS, "s3-empty") as pool:
            list(pool.map(partial(self.put, source=b""), keys))

    def copy(
        self, source: Store, source_key: str, key: str, size: int, revision: Revision | None = None
    ) -> None:
        if isinstance(source, S3Store) and source._access.endpoint == self._access.endpoint:
            self._bucket.copy(source._bucket, source._prefix + source_key, self._prefix + key, size, revision)
        elif size > SINGLE_PUT_BYTES:
            self._bucket.put(self._prefix + key, partial(source.get, source_key, revision=revision), size)
        else:
            self.put(key, bytes(source.get(source_key, 0, size, revision)))

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        remaining = self._bucket.delete([self._prefix + key for key in keys]) if keys else {}
        return {key.removeprefix(self._prefix): cause for key, cause in remaining.items()}

    def abort_uploads(self, key: str) -> None:
        self._bucket.abort_uploads(self._prefix + key)

    def stat(self, key: str) -> Listed:
        return replace(self._bucket.stat(self._prefix + key), key=key)

    def list(self, folder: str = "", after: str = "") -> Iterator[Listed]:
        under = folder.removesuffix("/") + "/" if folder else ""
        for listed in self._bucket.list(self._prefix + under, self._prefix + after):
            key = listed.key.removeprefix(self._prefix)
            if key > after:
                yield replace(listed, key=key)

    def keeps_deleted(self) -> bool:
        return self._bucket.is_versioned()

    @cached_property
    def _bucket(self) -> "Bucket":
        from clonefs.store.s3_bucket import Bucket

        return Bucket(self._access, lambda: self._fast.has_worked)
