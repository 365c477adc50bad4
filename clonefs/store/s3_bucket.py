"""Every operation on a bucket, through boto3. Keys here are whole, prefix included."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from clonefs.errors import Damaged, KeyMissing, KeyTaken, Refused, StoreError
from clonefs.store import s3_multipart
from clonefs.store.buffers import server_copies
from clonefs.store.interface import Listed, Revision
from clonefs.store.s3_access import Access
from clonefs.store.s3_multipart import Multipart
from clonefs.store.s3_parts import SINGLE_PUT_BYTES, ReadRange
from clonefs.store.s3_requests import PASSING_CODES, Requests, code_of

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

KEYS_PER_REQUEST = 1000
DELETES_AT_ONCE = 4
DELETE_PAUSES = (0, 0.05, 0.2, 0.5, 1, 2)
ARCHIVES = {"GLACIER", "DEEP_ARCHIVE"}
UNSUPPORTED_CODES = {"NotImplemented", "501"}


class Bucket:
    def __init__(self, access: Access, worked_before: Callable[[], bool]) -> None:
        self._name = access.bucket
        self._requests = Requests(access, worked_before)

    def get(self, key: str, start: int, end: int | None, revision: Revision | None) -> memoryview:
        url, where = self._url(key), self._where(key, revision)
        if start != end:
            if start or end:
                where["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
            try:
                with _reading(url):
                    data = self._requests.send(
                        f"read {url}", lambda s3: s3.get_object(**where)["Body"].read()
                    )
            except StoreError as error:
                if code_of(error) != "InvalidRange":
                    raise
            else:
                if end is None or len(data) == end - start:
                    return memoryview(data)
        # HTTP has no way to ask for no bytes.
        size, needed = self.stat(key, revision).size, start if end is None else end
        if size < needed or start < needed:
            raise Damaged(f"{url} has {size} bytes where {needed} are needed. See `clonefs fsck`.")
        return memoryview(b"")

    def put(self, key: str, read_range: ReadRange, size: int) -> None:
        action = f"write {self._url(key)}"
        if size > SINGLE_PUT_BYTES:
            self._multipart(key, action).stream(read_range, size)
        else:
            self._requests.send(
                action, lambda s3: s3.put_object(**self._where(key), Body=bytes(read_range(0, size)))
            )

    def create(self, key: str, data: bytes) -> None:
        url, where = self._url(key), self._where(key)
        try:
            self._requests.send(f"write {url}", lambda s3: s3.put_object(**where, Body=data, IfNoneMatch="*"))
        except StoreError as error:
            if code_of(error) == "PreconditionFailed":
                raise KeyTaken(f"{url} already exists.") from None
            if code_of(error) in UNSUPPORTED_CODES:
                raise Refused(
                    f"s3://{self._name} rejects conditional writes (If-None-Match), which guard the journal. "
                    "Upgrade the server or use another store."
                ) from error
            raise

    def copy(self, bucket: "Bucket", source_key: str, key: str, size: int, revision: Revision | None) -> None:
        """Copy from a bucket of the same server."""
        url = bucket._url(source_key)
        # A server would copy a key of any length, and some ignore the condition on a copy's source.
        found = bucket.stat(source_key, revision)
        if found.size != size:
            raise Damaged(f"{url} has {found.size} bytes where {size} are needed. See `clonefs fsck`.")
        origin = bucket._where(source_key, revision or Revision(found.revision.etag))
        source: dict[str, Any] = {"CopySource": origin}
        if etag := origin.pop("IfMatch", None):
            source["CopySourceIfMatch"] = etag
        action = f"copy {url} to {self._url(key)}"
        with _reading(url):
            if size > s3_multipart.COPY_PART_BYTES:
                self._multipart(key, action).copy(source, size)
            else:
                # The source's tags could put the copy under a lifecycle rule that deletes it.
                target = self._where(key)
                target.update(MetadataDirective="REPLACE", TaggingDirective="REPLACE")
                with server_copies.reserve(size):
                    self._requests.send(action, lambda s3: s3.copy_object(**target, **source), copies=True)

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        batches = [keys[at : at + KEYS_PER_REQUEST] for at in range(0, len(keys), KEYS_PER_REQUEST)]
        with ThreadPoolExecutor(DELETES_AT_ONCE, "s3-delete") as pool:
            return {
                key: cause for left in pool.map(self._delete_batch, batches) for key, cause in left.items()
            }

    def abort_uploads(self, key: str) -> None:
        self._multipart(key, f"discard the unfinished uploads of {self._url(key)}").abort_all()

    def stat(self, key: str, revision: Revision | None = None) -> Listed:
        where = self._where(key, revision)

        def request(s3: "S3Client") -> Listed:
            try:
                head = s3.head_object(**where)
            except ClientError:
                # A reply to HEAD has no body, so only a GET tells a missing key from a missing bucket.
                s3.get_object(**where)["Body"].close()
                head = s3.head_object(**where)
            version = head.get("VersionId")
            frozen = head.get("StorageClass") in ARCHIVES or "ArchiveStatus" in head
            return Listed(
                key,
                head["ContentLength"],
                _nanoseconds(head["LastModified"]),
                Revision(head["ETag"], None if version == "null" else version),
                archived=frozen and 'ongoing-request="false"' not in head.get("Restore", ""),
            )

        with _reading(self._url(key)):
            return self._requests.send(f"read {self._url(key)}", request)

    def list(self, prefix: str, after: str) -> Iterator[Listed]:
        # botocore has keys sent URL-encoded and decodes them, so they may hold what XML cannot.
        query: dict[str, Any] = {"Bucket": self._name, "Prefix": prefix, "MaxKeys": KEYS_PER_REQUEST}
        query["OptionalObjectAttributes"] = ["RestoreStatus"]
        if after > prefix:
            query["StartAfter"] = after
        while True:
            page = self._requests.send(f"list {self._url(prefix)}", lambda s3: s3.list_objects_v2(**query))
            for entry in page.get("Contents", []):
                restored = "RestoreExpiryDate" in entry.get("RestoreStatus", {})
                yield Listed(
                    entry["Key"],
                    entry["Size"],
                    _nanoseconds(entry["LastModified"]),
                    Revision(entry.get("ETag", "")),
                    archived=entry.get("StorageClass") in ARCHIVES and not restored,
                )
            if not page["IsTruncated"]:
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def is_versioned(self) -> bool:
        action = f"read the versioning of s3://{self._name}"
        try:
            reply = self._requests.send(action, lambda s3: s3.get_bucket_versioning(Bucket=self._name))
        except StoreError as error:
            # It only feeds a warning, which is no reason to demand a permission.
            if code_of(error) in {"AccessDenied", *UNSUPPORTED_CODES}:
                return False
            raise
        # Suspending it removes none of the versions that were made before.
        return reply.get("Status") in ("Enabled", "Suspended")

    def _delete_batch(self, keys: Sequence[str]) -> dict[str, str]:
        def request(batch: Sequence[str], s3: "S3Client") -> Any:
            objects: Any = [{"Key": key} for key in batch]
            return s3.delete_objects(Bucket=self._name, Delete={"Objects": objects, "Quiet": True})

        remaining: dict[str, str] = {}
        for pause in DELETE_PAUSES:
            time.sleep(pause)
            reply = self._requests.send(f"delete from s3://{self._name}", partial(request, keys))
            errors = [error for error in reply.get("Errors", []) if error["Code"] != "NoSuchKey"]
            for key in keys:
                remaining.pop(key, None)
            remaining |= {error["Key"]: f"{error['Code']} ({error.get('Message')})" for error in errors}
            if not (keys := [error["Key"] for error in errors if error["Code"] in PASSING_CODES]):
                break
        return remaining

    def _multipart(self, key: str, action: str) -> Multipart:
        return Multipart(self._requests, self._name, key, action)

    def _where(self, key: str, revision: Revision | None = None) -> dict[str, Any]:
        where = {"Bucket": self._name, "Key": key}
        # Never both: SeaweedFS would compare the ETag with the newest version's.
        if revision and revision.version_id:
            where["VersionId"] = revision.version_id
        elif revision:
            where["IfMatch"] = revision.etag
        return where

    def _url(self, key: str) -> str:
        return f"s3://{self._name}/{key}"


@contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        if code_of(error) in {"NoSuchKey", "NoSuchVersion"}:
            raise KeyMissing(f"{url} does not exist.") from None
        if code_of(error) == "PreconditionFailed":
            raise Damaged(f"{url} has changed since it was listed. Import it again.") from None
        raise


def _nanoseconds(moment: datetime) -> int:
    """In whole seconds, which is all that HEAD gives, so that `stat` and `list` agree."""
    return int(moment.timestamp()) * 10**9
