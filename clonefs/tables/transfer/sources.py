"""What an import takes in: the files of a local directory or an S3 prefix, checked before any is moved."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from clonefs.catalog.entry import Attributes, Parts
from clonefs.catalog.values import StoredObject
from clonefs.errors import InvalidInput, KeyMissing, NotFound
from clonefs.files.staging import MAX_FILE_BYTES
from clonefs.store.interface import Listed, Revision, Store
from clonefs.store.locate import open_store
from clonefs.tables import names, permissions

_HADOOP_FOLDER = "_$folder$"
_SHOWN_PROBLEMS = 20
#: On a file that was copied from S3: its ETag and our object, so that a refresh need not fetch it to compare.
_COPIED_FROM = b"clonefs.copied-from"
_Identity = tuple[int, int]


class SourceFile(Struct, frozen=True, gc=False):
    """A file or directory. `key` is its local path, or its key in the source's store."""

    path: Parts
    key: str
    mode: int
    size: int
    mtime: int
    revision: Revision | None = None
    #: A local file's, which any write moves on.
    ctime: int = 0

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Source(Struct, frozen=True):
    #: `None` for local files.
    store: Store | None
    endpoint: str | None
    mode: int
    files: list[SourceFile]


def marked_as_copy(attributes: Attributes, stored: StoredObject, revision: Revision) -> Attributes:
    return permissions.set_xattr(attributes, _COPIED_FROM, _copy_mark(stored, revision))


def is_copy_of(attributes: Attributes, stored: StoredObject, revision: Revision) -> bool:
    return permissions.get_xattr(attributes, _COPIED_FROM) == _copy_mark(stored, revision)


def _copy_mark(stored: StoredObject, revision: Revision) -> bytes:
    return f"{revision.etag} {stored.content.digest.hex()[:16]}".encode()


def normal_url(location: str | os.PathLike[str]) -> str:
    """An absolute path, or an `s3://` URL however its scheme was spelled."""
    scheme, separator, rest = os.fspath(location).partition("://")
    if not separator:
        # Taken for a directory, the typo would keep on this disk what was meant for a bucket.
        if scheme.lower().startswith(("s3:", "s3a:", "s3n:", "s3//")):
            raise InvalidInput(f"{scheme} is a mistyped URL. Write it as s3://bucket/prefix.")
        return os.path.abspath(os.path.expanduser(location))
    if scheme.lower() in ("s3", "s3a", "s3n"):
        return f"s3://{rest}"
    if scheme.lower() == "file" and rest.startswith("/"):
        return os.path.abspath(rest)
    raise InvalidInput(f"{scheme}:// is not supported. Give a local path or s3://bucket/prefix.")


def list_source(url: str, endpoint: str | None, own: Iterable[Path]) -> Source:
    """`own` are the volume's files and directories, which are refused under whatever name they are met."""
    problems: list[str] = []
    if url.startswith("s3://"):
        source = _list_bucket(url, endpoint, problems)
    else:
        source = _list_local(url, {_identity(path.stat()) for path in own if path.exists()}, problems)
    files = {file.path for file in source.files if not file.is_directory}
    for file in source.files:
        try:
            names.check_path(file.path)
        except InvalidInput as error:
            problems.append(f"{file.key!r} ({str(error).rstrip('.')})")
        if file.size > MAX_FILE_BYTES:
            problems.append(f"{file.key!r} (larger than {MAX_FILE_BYTES // 10**12} TB)")
        above = range(1, len(file.path) + file.is_directory)
        if source.store and (clash := next((file.path[:n] for n in above if file.path[:n] in files), None)):
            problems.append(f"{file.key!r} ({'/'.join(clash)!r} is also a file)")
    if problems:
        more = f"; and {len(problems) - _SHOWN_PROBLEMS} more" if len(problems) > _SHOWN_PROBLEMS else ""
        raise InvalidInput(
            f"cannot import {url}, and nothing was imported. Move or mend these first:"
            f" {'; '.join(problems[:_SHOWN_PROBLEMS])}{more}."
        )
    return source


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino


def _list_local(top: str, own: set[_Identity], problems: list[str]) -> Source:
    """Symlinks are followed: as links they would point outside the table, at bytes that we do not hold."""

    def walk(key: str, path: Parts, above: set[_Identity]) -> Iterator[SourceFile]:
        try:
            status = os.stat(key)
            children = sorted(os.listdir(key)) if stat.S_ISDIR(status.st_mode) else None
        except OSError as error:
            problems.append(f"{key!r} ({error.strerror})")
            return
        if children is None and not stat.S_ISREG(status.st_mode):
            problems.append(f"{key!r} (not a regular file)")
        elif (identity := _identity(status)) in above:
            problems.append(f"{key!r} (a symlink loop)")
        elif identity in own:
            problems.append(f"{key!r} (a part of this volume itself)")
        else:
            size = status.st_size if children is None else 0
            yield SourceFile(path, key, status.st_mode, size, status.st_mtime_ns, ctime=status.st_ctime_ns)
            for name in children or ():
                yield from walk(os.path.join(key, name), (*path, name), above | {identity})

    try:
        mode = os.stat(top).st_mode
    except OSError as error:
        raise NotFound(f"cannot import {top}: {error.strerror}.") from error
    if not stat.S_ISDIR(mode):
        return Source(None, None, 0o777, list(walk(top, (Path(top).name,), set())))
    return Source(None, None, mode, [file for file in walk(top, (), set()) if file.path])


def _list_bucket(url: str, endpoint: str | None, problems: list[str]) -> Source:
    store = open_store(url, endpoint)
    listing = list(store.list())
    parent, _, name = url.rpartition("/")
    if not listing and name and parent != "s3:/":
        store = open_store(parent, endpoint)
        try:
            listing = [store.stat(name)]
        except KeyMissing:
            listing = []
    if not listing:
        raise NotFound(f"there is nothing at {url}. Check the bucket and the prefix.")
    problems += [f"{listed.key!r} (archived: restore it)" for listed in listing if listed.archived]
    files = [_from_listing(listed) for listed in listing if listed.key not in ("", _HADOOP_FOLDER)]
    return Source(store, endpoint, 0o777, files)


def _from_listing(listed: Listed) -> SourceFile:
    name = listed.key if listed.size else listed.key.removesuffix("/").removesuffix(_HADOOP_FOLDER)
    mode = stat.S_IFREG | 0o666 if name == listed.key else stat.S_IFDIR | 0o777
    return SourceFile(
        tuple(name.split("/")), listed.key, mode, listed.size, listed.modified_ns, listed.revision
    )
