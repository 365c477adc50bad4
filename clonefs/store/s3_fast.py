"""A first try at the frequent requests, through obstore: a sixth of boto3's CPU, and outside the GIL.

Whatever fails here is left to boto3, which retries, follows redirects and can tell the cause.
"""

import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import obstore
from obstore.exceptions import AlreadyExistsError
from obstore.store import S3Store

from clonefs.errors import KeyMissing, KeyTaken
from clonefs.store import s3_access
from clonefs.store.buffers import UNCOUNTED_BYTES, upload_buffers
from clonefs.store.interface import Revision
from clonefs.store.s3_access import Access, Route
from clonefs.store.s3_parts import MAX_PARTS, MIN_PART_BYTES, PARTS_AT_ONCE, SINGLE_PUT_BYTES, cut_into_parts

if TYPE_CHECKING:
    from obstore import GetOptions

SLOW_LINK_SECONDS = 300


class FastPath:
    """Each method says whether it succeeded, and raises only what another try could not change."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._lock = threading.Lock()
        self._clients: dict[int, tuple[Route, S3Store]] = {}
        self._slow_link_until = 0.0
        self.has_worked = False

    def get(self, key: str, start: int, end: int | None, revision: Revision | None) -> memoryview | None:
        if not _can_take(key):
            return None
        options: GetOptions = {}
        if end is not None:
            options["range"] = (start, end)
        elif start:
            options["range"] = {"offset": start}
        if revision and revision.version_id:
            options["version"] = revision.version_id
        elif revision:
            options["if_match"] = revision.etag
        try:
            data = memoryview(obstore.get(self._client(), key, options=options).bytes())
        except Exception as error:
            # A missing bucket has the same status and the same exception.
            if isinstance(error, FileNotFoundError) and "<Code>NoSuchKey</Code>" in str(error):
                self.has_worked = True
                raise KeyMissing(f"{self._url(key)} does not exist.") from None
            return None
        self.has_worked = True
        return data if end is None or len(data) == end - start else None

    def create(self, key: str, data: bytes) -> bool:
        if not _can_take(key):
            return False
        try:
            obstore.put(self._client(), key, data, mode="create")
        except Exception as error:
            # A 409 has the same exception, but means that nobody has won yet.
            if isinstance(error, AlreadyExistsError) and "<Code>PreconditionFailed</Code>" in str(error):
                self.has_worked = True
                raise KeyTaken(f"{self._url(key)} already exists.") from None
            return False
        self.has_worked = True
        return True

    def put(self, key: str, source: bytes | Path, size: int) -> bool:
        # obstore holds each part in memory, so parts here stay small, which caps the file.
        if not _can_take(key) or size > MAX_PARTS * MIN_PART_BYTES:
            return False
        in_parts = size > SINGLE_PUT_BYTES
        with upload_buffers.reserve(min(size, (PARTS_AT_ONCE + 1) * MIN_PART_BYTES)):
            began = time.monotonic()
            if began < self._slow_link_until:
                return False
            with suppress(Exception):
                obstore.put(
                    # One failed part of thousands should not cost the whole upload.
                    self._client(retries=3 if in_parts else 0),
                    key,
                    _pieces(source, size) if size > UNCOUNTED_BYTES else source,
                    use_multipart=in_parts,
                    chunk_size=MIN_PART_BYTES,
                    max_concurrency=PARTS_AT_ONCE,
                )
                self.has_worked = True
                return True
        # obstore's time limit runs while a body is being sent, so on a slow link it would fail every
        # time. boto3's counts only silence.
        if time.monotonic() - began >= s3_access.STALL_SECONDS:
            self._slow_link_until = time.monotonic() + SLOW_LINK_SECONDS
        return False

    def _client(self, retries: int = 0) -> S3Store:
        route = self._access.route()
        with self._lock:
            known = self._clients.get(retries)
            if known is None or known[0] != route:
                known = self._clients[retries] = route, _connect(self._access.bucket, route, retries)
            return known[1]

    def _url(self, key: str) -> str:
        return f"s3://{self._access.bucket}/{key}"


def _can_take(key: str) -> bool:
    # obstore's threads do not survive a fork, and it would take `dir/` or `/dir` for `dir`.
    return _first_user() == os.getpid() and {"", ".", ".."}.isdisjoint(key.split("/"))


@cache
def _first_user() -> int:
    return os.getpid()


def _pieces(source: bytes | Path, size: int) -> Iterator[memoryview]:
    """Buffers that obstore sends without a copy, and that go back to the system once sent.

    Its own come from malloc, which keeps freed memory for each thread: 500 MB after 16 uploads at once.
    """
    parts = cut_into_parts(size, MIN_PART_BYTES)
    if not isinstance(source, Path):
        yield from (memoryview(source)[part.start : part.stop] for part in parts)
        return
    with source.open("rb") as file:
        for part in parts:
            piece = memoryview(mmap.mmap(-1, len(part), mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)))
            if file.readinto(piece) < len(part):
                raise EOFError(source)
            yield piece


def _connect(bucket: str, route: Route, retries: int) -> S3Store:
    stall = timedelta(seconds=s3_access.STALL_SECONDS)
    options: Any = {"allow_http": True, "connect_timeout": stall, "read_timeout": stall, "timeout": "1h"}
    if route.ca_bundle and route.bucket_url.startswith("https:"):
        options["root_certificate"] = Path(route.ca_bundle).expanduser().read_bytes()
    config: Any = {
        "region": route.region,
        "access_key_id": route.access_key,
        "secret_access_key": route.secret_key,
        # Both spellings, or obstore would prefer the one that it finds in the environment.
        "endpoint": route.bucket_url,
        "aws_endpoint_url_s3": route.bucket_url,
        # This has it take the endpoint as the bucket's whole URL, in either style.
        "virtual_hosted_style_request": True,
        # TLS already guards the bytes on their way; without it the signed hash does.
        "unsigned_payload": route.bucket_url.startswith("https:"),
    }
    if route.token:
        config["session_token"] = route.token
    return S3Store(
        bucket,
        config=config,
        client_options=options,
        retry_config={"max_retries": retries, "retry_timeout": stall / 3},
    )
