"""Multipart uploads through boto3, where each part is retried by itself."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from clonefs.errors import StoreError
from clonefs.store.buffers import server_copies, upload_buffers
from clonefs.store.s3_parts import BLOCK_BYTES, PARTS_AT_ONCE, PartReader, ReadRange, cut_into_parts
from clonefs.store.s3_requests import Requests, code_of

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

COPY_PART_BYTES = 128 << 20
MARK = "clonefs-upload"

SendPart = Callable[[dict[str, Any], range], str]


class Multipart:
    """The uploads to one key. `action` completes "Cannot …" in an error."""

    def __init__(self, requests: Requests, bucket: str, key: str, action: str) -> None:
        self._send = partial(requests.send, action)
        self._bucket, self._key = bucket, key

    def stream(self, read_range: ReadRange, size: int) -> None:
        def send_part(target: dict[str, Any], part: range) -> str:
            def request(s3: "S3Client") -> str:
                body: Any = PartReader(read_range, part)
                with upload_buffers.reserve(BLOCK_BYTES), body:
                    return s3.upload_part(**target, Body=body)["ETag"]

            return self._send(request)

        self._upload(cut_into_parts(size, BLOCK_BYTES), send_part)

    def copy(self, source: dict[str, Any], size: int) -> None:
        def send_part(target: dict[str, Any], part: range) -> str:
            span = f"bytes={part.start}-{part.stop - 1}"
            with server_copies.reserve(len(part)):
                reply = self._send(
                    lambda s3: s3.upload_part_copy(**target, **source, CopySourceRange=span), copies=True
                )
            return reply["CopyPartResult"]["ETag"]

        self._upload(cut_into_parts(size, COPY_PART_BYTES), send_part, copies=True)

    def abort_all(self, *, once: bool = False) -> None:
        def request(s3: "S3Client") -> None:
            pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket, Prefix=self._key)
            for upload in [upload for page in pages for upload in page.get("Uploads", [])]:
                if upload["Key"] == self._key:
                    with suppress(s3.exceptions.NoSuchUpload):
                        s3.abort_multipart_upload(
                            Bucket=self._bucket, Key=self._key, UploadId=upload["UploadId"]
                        )

        self._send(request, once=once)

    def _upload(self, parts: list[range], send_part: SendPart, *, copies: bool = False) -> None:
        where: dict[str, Any] = {"Bucket": self._bucket, "Key": self._key}
        mark = os.urandom(16).hex()
        begun = self._send(lambda s3: s3.create_multipart_upload(**where, Metadata={MARK: mark}))
        upload: dict[str, Any] = where | {"UploadId": begun["UploadId"]}

        def send_numbered(number: int, part: range) -> Any:
            return {"PartNumber": number, "ETag": send_part(upload | {"PartNumber": number}, part)}

        def complete(s3: "S3Client") -> None:
            try:
                s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})
            except ClientError as error:
                # After a lost reply the upload is gone because it was completed.
                if code_of(error) != "NoSuchUpload" or _mark_of(s3, where) != mark:
                    raise

        try:
            with ThreadPoolExecutor(PARTS_AT_ONCE, "s3-part") as pool:
                sent = list(pool.map(send_numbered, range(1, len(parts) + 1), parts))
            self._send(complete, copies=copies)
        finally:
            # Besides this upload if it failed: those begun by an earlier try, or by a request whose reply
            # was lost. Parts are billed until they are aborted.
            with suppress(StoreError):
                self.abort_all(once=True)


def _mark_of(s3: "S3Client", where: dict[str, Any]) -> str | None:
    return {name.lower(): value for name, value in s3.head_object(**where)["Metadata"].items()}.get(MARK)
