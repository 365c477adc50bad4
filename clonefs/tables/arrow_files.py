"""An open table's files as a pyarrow file system, which Arrow's own threads call."""

from typing import NoReturn

import pyarrow as pa
import pyarrow.fs

from clonefs.catalog import objects, tree
from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import StoredObject
from clonefs.errors import NotFound, ReadOnly
from clonefs.files.reader import OpenObject
from clonefs.tables.reading import OpenTable


def filesystem(opened: OpenTable, keep_alive: object) -> pyarrow.fs.FileSystem:
    """Paths are those inside the table."""
    return pyarrow.fs.PyFileSystem(_Handler(opened, keep_alive))


class _File:
    """What `pyarrow.PythonFile` needs. Arrow holds a lock around each `seek` and read."""

    closed = False

    def __init__(self, source: OpenObject, size: int, handler: "_Handler") -> None:
        self._source, self._size, self._handler = source, size, handler
        self._position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read_buffer(self, size: int = -1) -> bytes | memoryview:
        data = self._source.read(self._position, self._size if size < 0 else size)
        self._position += len(data)
        return data

    read = read_buffer

    def close(self) -> None:
        self.closed = True


class _Handler(pyarrow.fs.FileSystemHandler):  # type: ignore[misc]
    def __init__(self, opened: OpenTable, keep_alive: object) -> None:
        self._opened, self._keep_alive = opened, keep_alive

    def get_type_name(self) -> str:
        return "clonefs"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[pyarrow.fs.FileInfo]:
        return [
            pyarrow.fs.FileInfo(
                path, pyarrow.fs.FileType.File, size=self._stored(tuple(path.split("/"))).content.size
            )
            for path in paths
        ]

    def open_input_file(self, path: str) -> pa.NativeFile:
        parts = tuple(path.split("/"))
        stored = self._stored(parts)
        return pa.PythonFile(_File(self._opened.open(parts, stored), stored.content.size, self), mode="r")

    open_input_stream = open_input_file

    def _stored(self, path: Parts) -> StoredObject:
        def find(snap: Snapshot) -> StoredObject:
            entry = tree.lookup(snap, self._opened.state.root, path)
            if entry is None or entry.object is None:
                raise NotFound(f"there is no file {'/'.join(path)} in {self._opened.state.name}.")
            return objects.load(snap, [entry.object])[entry.object]

        return self._opened.engine.read(find)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ReadOnly("a dataset only reads its own files. Use the clonefs:// file system.")

    get_file_info_selector = create_dir = delete_dir = delete_dir_contents = _refuse
    delete_root_dir_contents = delete_file = move = copy_file = _refuse
    open_output_stream = open_append_stream = _refuse
