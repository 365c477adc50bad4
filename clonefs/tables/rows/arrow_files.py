"""An open table's files as a pyarrow file system, which Arrow's own threads call."""

from pathlib import Path
from threading import Lock
from typing import NoReturn

import pyarrow as pa
import pyarrow.fs
from cachetools import LRUCache

from clonefs.catalog import btree, objects, tree
from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import StoredObject
from clonefs.errors import NotFound, ReadOnly
from clonefs.files.shape import SMALL_FILE
from clonefs.forks import reset_in_child
from clonefs.tables import reading
from clonefs.tables.reading import OpenTable, State
from clonefs.tables.rows.object_file import ObjectFile, scans
from clonefs.tables.shared_engine import shared_engine

_NEIGHBOURS = 64


def filesystem(opened: OpenTable, keep_alive: object) -> pyarrow.fs.FileSystem:
    """Paths are those inside the table."""
    scans.end_at_exit()
    return pyarrow.fs.PyFileSystem(_Handler(opened, keep_alive))


class _Handler(pyarrow.fs.FileSystemHandler):  # type: ignore[misc]
    def __init__(self, opened: OpenTable, keep_alive: object) -> None:
        self._opened, self._keep_alive = opened, keep_alive
        self._start()
        reset_in_child(self, _Handler._start)

    def _start(self) -> None:
        self._upcoming: LRUCache[Parts, StoredObject] = LRUCache(4 * _NEIGHBOURS)
        self._lock = Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (self._opened.engine.directory, self._opened.state)

    def get_type_name(self) -> str:
        return "clonefs"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[pyarrow.fs.FileInfo]:
        sizes = [self._stored(tuple(path.split("/"))).content.size for path in paths]
        return [
            pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.File, size=size)
            for path, size in zip(paths, sizes, strict=True)
        ]

    def open_input_file(self, path: str) -> pa.NativeFile:
        scans.admit()
        stored = self._stored(parts := tuple(path.split("/")))
        file = ObjectFile(self._opened.open(parts, stored), stored.content.size, self)
        if file.size > SMALL_FILE:
            return pa.PythonFile(file, mode="r")
        # It is fetched whole in any case, and this spares Arrow a dozen waits for the GIL.
        with file:
            return pa.BufferReader(file.read_buffer())

    open_input_stream = open_input_file

    def _stored(self, path: Parts) -> StoredObject:
        """Objects are loaded as the scan reaches them: a large table's checksums would fill the memory."""
        state = self._opened.state
        # A forked worker has its parent's pins, but no lease to report them until it takes one.
        self._opened.engine.lease.current()

        def load(snap: Snapshot) -> None:
            entry = tree.lookup(snap, state.root, path)
            if entry is None or entry.object is None:
                raise NotFound(f"there is no file {'/'.join(path)} in {state.name}.")
            if entry.size <= SMALL_FILE:
                self._upcoming.update(reading.following(snap, state.root, path, _NEIGHBOURS))
            self._upcoming[path] = objects.load(snap, [entry.object])[entry.object]

        with self._lock:
            if path not in self._upcoming:
                self._opened.engine.read(load)
            return self._upcoming[path]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ReadOnly("a dataset only reads its own files. Use the clonefs:// file system.")

    get_file_info_selector = create_dir = delete_dir = delete_dir_contents = _refuse
    delete_root_dir_contents = delete_file = move = copy_file = _refuse
    open_output_stream = open_append_stream = _refuse


def _reopened(directory: Path, state: State) -> _Handler:
    """A dataset that has come to a worker takes its own pin there."""
    engine = shared_engine(directory)
    scans.end_at_exit()
    with engine.lease.looking():
        engine.read(lambda snap: btree.totals(snap, state.root))
        return _Handler(OpenTable(engine, state), None)
