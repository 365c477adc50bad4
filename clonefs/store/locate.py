"""From a URL to the store that it names."""

import os
import re

from clonefs.errors import InvalidInput
from clonefs.store.directory import DirectoryStore
from clonefs.store.interface import Store

S3_URL = re.compile(r"s3://(?P<bucket>[\w.-]+)(/(?P<prefix>.*))?", re.ASCII | re.DOTALL)


def open_store(
    url: str, endpoint: str | None = None, *, private: bool = True, anchor: str | None = None
) -> Store:
    """The store at an absolute directory or `s3://bucket/prefix`. Makes no request.

    With `private=False`, as for an export, local files get the modes that the umask allows. `anchor`
    is a key without which a directory is not the store.
    """
    if found := S3_URL.fullmatch(url):
        from clonefs.store.s3 import S3Store

        return S3Store(found["bucket"], (found["prefix"] or "").rstrip("/"), endpoint)
    if os.path.isabs(url):
        return DirectoryStore(url, private=private, anchor=anchor)
    raise InvalidInput(f"{url!r} is not a store. Give an absolute directory or s3://bucket/prefix.")
