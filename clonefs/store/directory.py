"""A store in a local directory: one file a key, whole and on disk before it has its name."""

import errno
import fcntl
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from clonefs.errors import Damaged, InvalidInput, KeyMissing, KeyTaken, NoSpace, StoreError
from clonefs.store.interface import Listed, Revision, Store

COPY_BYTES = 8 << 20
UNFINISHED = ".clonefs-unfinished-"
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class DirectoryStore:
    """A `Store` under `root`, which the first write makes. Unless `private`, modes follow the umask.

    With an `anchor`, nothing else is written or deleted while that key is missing.
    """

    def __init__(self, root: str | Path, *, private: bool = True, anchor: str | None = None) -> None:
        self._root = os.path.normpath(root)
        self._anchor = anchor
        self._file_mode, self._folder_mode = (0o600, 0o700) if private else (0o666, 0o777)
        self._durable_folders: set[str] = set()

    @property
    def url(self) -> str:
        return self._root

    def get(
        self, key: str, start: int = 0, end: int | None = None, revision: Revision | None = None
    ) -> memoryview:
        path = self._path(key)
        with _reading(path), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            end = max(start, size) if end is None else end
            file.seek(start)
            data = file.read(end - start)
            # Checked after the read, so that a write during it shows too.
            if revision and revision != _revision(os.fstat(file.fileno())):
                raise Damaged(f"{path} has changed since it was listed. Import it again.")
        if size < end or len(data) < end - start:
            raise Damaged(f"{path} has {size} bytes where {end} are needed. See `clonefs fsck`.")
        return memoryview(data)

    def put(self, key: str, source: bytes | Path) -> None:
        with self._writing(key, os.replace) as file:
            if isinstance(source, Path):
                # Copies inside the kernel, into the file that is already open with the right mode.
                shutil.copyfile(source, file.name)
            else:
                file.write(source)

    def empty(self, keys: Sequence[str]) -> None:
        self._require_anchor()
        paths = [self._path(key) for key in keys]
        folders = {os.path.dirname(path) for path in paths}
        with _explained("write to", self._root):
            for folder in folders:
                self._make_folder(folder)
            for path in paths:
                # Not truncated, which would reach into a backup made of hard links.
                unfinished = _unfinished_path(path)
                os.close(self._open_with_mode(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
                os.replace(unfinished, path)
            for folder in folders:
                sync_path(folder)

    def create(self, key: str, data: bytes) -> None:
        with self._writing(key, _link_if_free) as file:
            file.write(data)

    def copy(
        self, source: Store, source_key: str, key: str, size: int, revision: Revision | None = None
    ) -> None:
        with self._writing(key, os.replace) as file:
            for start in range(0, max(size, 1), COPY_BYTES):
                file.write(source.get(source_key, start, min(start + COPY_BYTES, size), revision))

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        self._require_anchor()
        remaining = {}
        folders = set()
        for key in keys:
            path = self._path(key)
            try:
                os.unlink(path)
                folders.add(os.path.dirname(path))
            except ABSENT:
                pass
            except OSError as error:
                remaining[key] = error.strerror or str(error)
        # The caller forgets these keys next, so one that came back after a crash would stay for ever.
        with _explained("delete from", self._root):
            for folder in folders:
                sync_path(folder)
        return remaining

    def abort_uploads(self, key: str) -> None:
        path = self._path(key)
        folder, stem = os.path.split(_unfinished_stem(path))
        with _explained("clean up after", path), suppress(*ABSENT):
            for name in os.listdir(folder):
                if name.startswith(stem):
                    Path(folder, name).unlink(missing_ok=True)

    def stat(self, key: str) -> Listed:
        path = self._path(key)
        with _reading(path):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise FileNotFoundError
        return _listed(key, status)

    def list(self, folder: str = "", after: str = "") -> Iterator[Listed]:
        folder = folder.rstrip("/")
        path = self._path(folder) if folder else self._root
        with _explained("list", path):
            yield from _walk(path, f"{folder}/" if folder else "", os.fsencode(after))

    def keeps_deleted(self) -> bool:
        return False

    def _path(self, key: str) -> str:
        if "\0" in key or not {"", ".", ".."}.isdisjoint(key.split("/")):
            raise InvalidInput(f"{key!r} cannot name a file under {self._root}. Rename it.")
        return os.path.join(self._root, key)

    @contextmanager
    def _writing(self, key: str, give_name: Callable[[str, str], None]) -> Iterator[BinaryIO]:
        if key != self._anchor:
            self._require_anchor()
        path = self._path(key)
        folder = os.path.dirname(path)
        unfinished = _unfinished_path(path)
        with _explained("write", path):
            self._make_folder(folder)
            try:
                with open(unfinished, "xb", opener=self._open_with_mode) as file:
                    yield file
                    file.flush()
                    _sync(file.fileno())
                give_name(unfinished, path)
            finally:
                Path(unfinished).unlink(missing_ok=True)
                # Also after `KeyTaken`: the caller relies on a key whose writer may not have synced yet.
                sync_path(folder)

    def _require_anchor(self) -> None:
        # What is written to the bare mount point of a disk vanishes when the disk comes back.
        if self._anchor and not os.path.exists(self._path(self._anchor)):
            raise StoreError(
                f"The store {self._root} is not there: it has no {self._anchor}. Check that its disk is"
                " mounted, then run `clonefs fsck`."
            )

    def _open_with_mode(self, path: str, flags: int) -> int:
        return os.open(path, flags, self._file_mode)

    def _make_folder(self, folder: str) -> None:
        if folder in self._durable_folders and os.path.isdir(folder):
            return
        parent = os.path.dirname(folder)
        inside = len(folder) > len(self._root)
        if not inside and os.path.isdir(folder):
            return
        self._make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder, self._folder_mode if len(folder) >= len(self._root) else 0o777)
        # Whoever made it first may not have synced yet.
        sync_path(parent)
        self._durable_folders.add(folder)


def _walk(path: str, prefix: str, after: bytes) -> Iterator[Listed]:
    try:
        with os.scandir(path) as found:
            # A folder sorts as its keys do, with the slash: `a.b` < `a/b` < `a0`.
            entries = {prefix + entry.name + "/" * entry.is_dir(): entry for entry in found}
    except ABSENT:
        return
    for key in sorted(entries, key=os.fsencode):
        entry, spelling = entries[key], os.fsencode(key)
        if key.endswith("/"):
            if spelling > after or after.startswith(spelling):
                yield from _walk(entry.path, key, after)
        elif spelling > after and entry.is_file() and not entry.name.startswith(UNFINISHED):
            with suppress(FileNotFoundError):
                yield _listed(key, entry.stat())


def _listed(key: str, status: os.stat_result) -> Listed:
    return Listed(key, status.st_size, status.st_mtime_ns, _revision(status))


def _revision(status: os.stat_result) -> Revision:
    return Revision(f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}")


def _unfinished_stem(path: str) -> str:
    """A checksum stands for the name, which may already be as long as a name can be."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f"{UNFINISHED}{zlib.crc32(os.fsencode(name)):08x}-")


def _unfinished_path(path: str) -> str:
    return _unfinished_stem(path) + os.urandom(8).hex()


def _link_if_free(unfinished: str, path: str) -> None:
    try:
        os.link(unfinished, path)
    except FileExistsError:
        raise KeyTaken(f"{path} already exists.") from None


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS that leaves the bytes in the drive's cache. A network share has none to flush.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise


def sync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    with _explained("read", path):
        try:
            yield
        except ABSENT:
            raise KeyMissing(f"{path} does not exist.") from None


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot {action} {path}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpace(f"{cause} Free some space on that disk, or run `clonefs gc`.") from error
        raise StoreError(f"{cause} Check {error.filename or path} and its permissions.") from error
