"""fsspec's calls, each translated into one of ours."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from glob import has_magic
from pathlib import Path
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.transaction import Transaction
from fsspec.utils import stringify_path, tokenize

from clonefs.catalog import transaction
from clonefs.catalog.entry import Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.errors import AlreadyExists, InvalidInput, NotFound, Refused
from clonefs.filesystem.browsing import Browser, in_delta_view, require_file
from clonefs.filesystem.files import MemoryFile, ReadFile, WriteFile, as_os_errors
from clonefs.tables import config, paths, unmounted
from clonefs.tables.deferred import Deferred, Work
from clonefs.tables.rows.object_file import scans
from clonefs.tables.shared_engine import shared_engine
from clonefs.volume import StrPath, Volume

Info = dict[str, Any]
_BATCH_FILES = 256
_BATCH_BYTES = 256 << 20


class _Atomic(Transaction):  # type: ignore[misc]
    """Every change inside `with fs.transaction:` lands together, as one version of each table."""

    _is_entered = False

    @as_os_errors()
    def start(self) -> None:
        # fsspec's own would forget the files of the outer one.
        if self._is_entered:
            raise Refused("this file system is in a transaction already, and transactions do not nest.")
        self._is_entered = True
        super().start()

    def complete(self, commit: bool = True) -> None:
        files, self.files = list(self.files), type(self.files)()  # type: ignore[has-type]
        browser = self.fs.browser
        deferred, browser.deferred = browser.deferred, Deferred(browser.engine)
        try:
            if commit:
                for file in files:
                    file.close()
                kept = [file.pending for file in files if not file.pending.is_discarded]
                if kept or deferred.has_steps:
                    with as_os_errors():
                        self.fs.writer.land(kept, deferred)
        finally:
            for file in files:
                file.discard()
            self._is_entered = False
            super().complete(commit)


class ClonefsFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """`volume` is a volume's directory or an open `Volume`; by default, as for a command."""

    protocol = "clonefs"
    transaction_type = _Atomic
    # Which volume is meant depends on the environment and the working directory. Its engine is shared.
    cachable = False

    def __init__(self, volume: Volume | StrPath | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._volume = volume
        with as_os_errors():
            if isinstance(volume, Volume):
                engine = volume.engine
            else:
                directory = config.default_directory() if volume is None else Path(volume).expanduser()
                engine = shared_engine(directory.resolve())
            engine.catch_up()
        self.browser = Browser(engine)
        self.writer = unmounted.writer_of(engine)
        self.directory = engine.directory
        scans.end_at_exit()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.directory,)

    @property
    def _fs_token(self) -> str:
        """fsspec compares and hashes by this, which is hexadecimal."""
        return str(tokenize(self.protocol, self.directory))

    @property
    def fsid(self) -> str:
        return f"clonefs_{self.browser.engine.config.id}"

    def make_versions(self) -> None:
        """Make this process's changes versions now, and not once they have been quiet for 5 seconds."""
        with as_os_errors():
            self.writer.make_versions()

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        names = super()._strip_protocol(path).split("/")
        return "/".join(name for name in names if name not in ("", "."))

    def _parts(self, path: StrPath) -> Parts:
        stripped = self._strip_protocol(path)
        try:
            stripped.encode()
        except UnicodeEncodeError:
            raise InvalidInput(f"the path {stripped!r} is not UTF-8.") from None
        return tuple(stripped.split("/")) if stripped else ()

    @as_os_errors()
    def _change(self, work: Work, *named: Parts) -> None:
        """`named` are the paths that `work` reads or changes."""
        if self._intrans:
            self.browser.deferred.add(work, *named)
        else:
            self.writer.change(work)

    # Looking

    @as_os_errors()
    def info(self, path: StrPath, **_: Any) -> Info:
        parts = self._parts(path)
        return _info(parts, self.browser.entry(parts))

    @as_os_errors()
    def ls(self, path: StrPath, detail: bool = True, **_: Any) -> list[Info] | list[str]:
        itself, *below = self.browser.below(self._parts(path), 1)
        listed = [_info(*found) for found in (below if itself[1].is_directory else [itself])]
        return listed if detail else [info["name"] for info in listed]

    def find(
        self,
        path: StrPath,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> dict[str, Info] | list[str]:
        """fsspec's own would pass over a directory that it fails to list, and so lose its rows."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        found = []
        with suppress(FileNotFoundError), as_os_errors():
            found = self.browser.below(self._parts(path), maxdepth)
        infos = [
            _info(parts, entry) for parts, entry in found if parts and (withdirs or not entry.is_directory)
        ]
        by_name = {info["name"]: info for info in sorted(infos, key=lambda info: info["name"])}
        return by_name if detail else list(by_name)

    def walk(self, path: StrPath, *args: Any, **options: Any) -> Iterator[Any]:
        """As for `find`, a directory that cannot be listed is not an empty one."""
        if len(args) < 3:
            options.setdefault("on_error", _raise_unless_missing)
        yield from super().walk(path, *args, **options)

    def _type(self, path: StrPath) -> str | None:
        """fsspec's own tests take any failure, a catalog that is down too, to mean "not there"."""
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def exists(self, path: StrPath, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: StrPath) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: StrPath) -> bool:
        return self._type(path) == "file"

    def modified(self, path: StrPath) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    # Reading and writing

    @as_os_errors()
    def _open(
        self, path: str, mode: str = "rb", autocommit: bool = True, **_: Any
    ) -> ReadFile | MemoryFile | WriteFile:
        if mode == "rb":
            opened = self.browser.open(self._parts(path), self._volume)
            return MemoryFile(opened, path) if isinstance(opened, bytes) else ReadFile(opened, path)
        if mode not in ("wb", "xb", "ab"):
            raise NotImplementedError(f"cannot open {path} in mode {mode!r}. Use r, w, x or a.")
        parts = self._parts(path)
        deferred = self.browser.deferred if self._intrans and not autocommit else None
        pending = self.writer.begin_file(parts, deferred, append=mode == "ab", exclusive=mode == "xb")
        return WriteFile(self.writer, pending, path, mode, autocommit=autocommit)

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def put(self, lpath: Any, rpath: Any, *args: Any, **options: Any) -> None:
        """Uploads many files at once."""
        batch: list[WriteFile] = []
        try:
            super().put(lpath, rpath, *args, batch=None if self._intrans else batch, **options)
            self._land(batch)
        finally:
            for file in batch:
                file.discard()

    def put_file(
        self,
        lpath: StrPath,
        rpath: str,
        callback: Callback = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        batch: list[WriteFile] | None = None,
        **_: Any,
    ) -> None:
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        how = "xb" if mode == "create" else "wb"
        with open(lpath, "rb") as source:
            with self.open(rpath, how) if batch is None else self._open(rpath, how, autocommit=False) as file:
                shutil.copyfileobj(source, file, self.blocksize)
            callback.set_size(file.tell())
            callback.absolute_update(file.tell())
        if batch is not None:
            assert isinstance(file, WriteFile)
            batch.append(file)
            if len(batch) >= _BATCH_FILES or sum(file.tell() for file in batch) >= _BATCH_BYTES:
                self._land(batch)

    @as_os_errors()
    def _land(self, batch: list[WriteFile]) -> None:
        if batch:
            self.writer.land([file.pending for file in batch])
            batch.clear()

    # Names

    def mkdir(self, path: StrPath, create_parents: bool = True, **_: Any) -> None:
        if not create_parents:
            self.info(self._parent(path))
        self.makedirs(path)

    @as_os_errors()
    def makedirs(self, path: StrPath, exist_ok: bool = False) -> None:
        if (kind := self._type(path)) is None:
            paths.require_changeable(parts := self._parts(path))
            self._change(lambda txn: paths.make_directories(txn, parts), parts)
        elif kind != "directory" or not exist_ok:
            raise AlreadyExists(f"{self._strip_protocol(path)} already exists.")

    @as_os_errors()
    def rmdir(self, path: StrPath) -> None:
        parts = self._parts(path)
        self.browser.deferred.require_unwritten(parts)
        self._change(lambda txn: paths.remove(txn, parts, is_directory=True), parts)

    @as_os_errors()
    def rm_file(self, path: StrPath) -> None:
        parts = self._parts(path)
        self.browser.deferred.require_unwritten(parts)
        self._change(lambda txn: paths.remove(txn, parts, is_directory=False), parts)

    @as_os_errors()
    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        """All or nothing. A directory goes in one step, and a table is dropped."""
        if maxdepth is None:
            named = self._matches(path)
        else:
            named = self.expand_path(path, recursive=recursive, maxdepth=maxdepth)
        innermost_first = sorted(set(map(self._parts, named)), reverse=True)
        self.browser.deferred.require_unwritten(*innermost_first)

        def work(txn: transaction.Transaction) -> None:
            for parts in innermost_first:
                paths.remove(txn, parts, is_directory=None, recursive=recursive and maxdepth is None)

        self._change(work, *innermost_first)

    def _matches(self, path: StrPath | list[StrPath]) -> list[str]:
        """A name that exists is never taken for a pattern: `k=[a]` must not remove `k=a`."""
        if isinstance(path, list):
            return [match for one in path for match in self._matches(one)]
        if not self._is_pattern(text := stringify_path(path)):
            return [text]
        if not (matches := list(self.glob(text))):
            raise NotFound(f"nothing matches {text}.")
        return matches

    def _is_pattern(self, path: str) -> bool:
        return has_magic(path) and not self.exists(path)

    @as_os_errors()
    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Atomic, and a table takes its history along."""
        if isinstance(path1, list) and isinstance(path2, list):
            moves = list(zip(path1, path2, strict=True))
        else:
            many = isinstance(path1, list) or self._is_pattern(stringify_path(path1))
            moves = [(one, self._target(one, path2, into=many)) for one in self._matches(path1)]
        pairs = [(self._parts(source), self._parts(target)) for source, target in moves]
        # A file does follow its table.
        self.browser.deferred.require_unwritten(
            *(parts for pair in pairs for parts in pair if len(parts) > TABLE_DEPTH)
        )

        def work(txn: transaction.Transaction) -> None:
            for source, target in pairs:
                paths.move(txn, source, target)

        self._change(work, *(parts for pair in pairs for parts in pair))

    def _target(self, source: StrPath, target: StrPath, *, into: bool = False) -> str:
        name, place = self._strip_protocol(source), self._strip_protocol(target)
        if name != place and (into or stringify_path(target).endswith("/") or self.isdir(target)):
            return f"{place}/{name.rpartition('/')[2]}"
        return str(place)

    @as_os_errors()
    def cp_file(self, path1: StrPath, path2: StrPath, **_: Any) -> None:
        """The copy shares the file's data."""
        source, target = self._parts(path1), self._parts(path2)
        with self.browser.engine.lease.looking():
            if (entry := self.browser.entry(source)).is_directory:
                self.makedirs(path2, exist_ok=True)
                return
            require_file(source, entry)
            self.browser.deferred.require_unwritten(source, target)
            if entry.object is None:
                self.pipe_file(stringify_path(path2), self.cat_file(path1))
            else:
                self._change(lambda txn: paths.share_file(txn, entry, target), target)

    def copy(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> None:
        """A directory is shared in one step, and the copy of a table is a clone."""
        if isinstance(path1, list) or isinstance(path2, list) or self._is_pattern(stringify_path(path1)):
            super().copy(path1, path2, recursive=recursive, maxdepth=maxdepth, **options)
        elif not self.isdir(path1):
            self.cp_file(path1, self._target(path1, path2))
        elif not recursive or maxdepth is not None or in_delta_view(self._parts(path1)):
            super().copy(path1, path2, recursive=recursive, maxdepth=maxdepth, **options)
        else:
            # As in rsync, `source/` means what it holds.
            contents = stringify_path(path1).endswith("/")
            into = not contents and (stringify_path(path2).endswith("/") or self.isdir(path2))
            source, target = self._parts(path1), self._parts(path2)
            with as_os_errors():
                work = self.writer.copying(source, target, self.browser.deferred, into=into)
            self._change(work, source, target)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _info(parts: Parts, entry: Entry) -> Info:
    attributes = entry.attributes
    return {
        "name": "/".join(parts),
        "type": "directory" if entry.is_directory else "file" if entry.is_file else "other",
        "size": entry.size,
        "mtime": attributes.mtime / 10**9,
        "mode": attributes.mode,
        "uid": attributes.uid,
        "gid": attributes.gid,
        "islink": stat.S_ISLNK(attributes.mode),
        # fsspec makes a file's `ukey` and `checksum` of this whole dict.
        "object": entry.object,
    }
