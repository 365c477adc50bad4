"""`export`: a table's files, plain and verified, in a local directory or under an S3 prefix."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from clonefs.errors import AlreadyExists, Refused
from clonefs.files.workspace import Workspace
from clonefs.store.locate import open_store
from clonefs.tables import creation, reading
from clonefs.tables.engine import Engine, Progress
from clonefs.tables.names import Name
from clonefs.tables.reading import TableFile
from clonefs.tables.reports import Transfer

_FILES_AT_ONCE = 24
_Put = Callable[[TableFile], None]


def run(engine: Engine, name: Name, url: str, *, endpoint: str | None, progress: Progress) -> Transfer:
    if f"{url}/".startswith(f"{engine.store.url}/"):
        raise Refused(f"{url} lies inside this volume's own store. Export somewhere else.")
    with reading.open_table(engine, name) as table:
        totals, done, skipped = table.state.totals, 0, []
        remote = url.startswith("s3://")
        stop = Event()
        target = _to_bucket(engine, url, endpoint, stop) if remote else _to_directory(engine, Path(url), stop)
        with target as put, ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            pending: deque[tuple[Future[None], int]] = deque()
            try:
                for file in table.walk():
                    entry = file.entry
                    if entry.is_file:
                        pending.append((pool.submit(put, file), entry.size))
                    elif not remote and (entry.is_directory or entry.target):
                        put(file)
                    elif not entry.is_directory:
                        skipped.append("/".join(file.path))
                    while len(pending) > 4 * _FILES_AT_ONCE:
                        progress(done := done + _finish(pending), totals.bytes)
                while pending:
                    progress(done := done + _finish(pending), totals.bytes)
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
    return Transfer([str(name)], totals.files - len(skipped), totals.bytes, totals.bytes, skipped)


def _finish(pending: deque[tuple[Future[None], int]]) -> int:
    future, size = pending.popleft()
    future.result()
    return size


def _download(engine: Engine, file: TableFile, path: Path, mode: int, stop: Event) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as out:
        for piece in engine.reader.stream(file.stored) if file.stored else ():
            if stop.is_set():
                raise InterruptedError
            out.write(piece)


def _taken(url: object) -> AlreadyExists:
    return AlreadyExists(f"{url} already exists and is not empty. Export to a new place.")


@contextmanager
def _to_directory(engine: Engine, top: Path, stop: Event) -> Iterator[_Put]:
    def put(file: TableFile) -> None:
        path, entry = top.joinpath(*file.path), file.entry
        mode = entry.attributes.mode & 0o777
        if entry.is_directory:
            path.mkdir(mode | 0o700)
        elif entry.target:
            os.symlink(entry.target, path)
        else:
            _download(engine, file, path, mode, stop)
            os.utime(path, ns=(entry.attributes.mtime, entry.attributes.mtime))

    existed = top.exists()
    if existed and (not top.is_dir() or any(top.iterdir())):
        raise _taken(top)
    top.mkdir(parents=True, exist_ok=True)
    try:
        yield put
    except BaseException:
        # Half a table would read as a whole one with fewer rows.
        for written in top.iterdir() if existed else [top]:
            shutil.rmtree(written) if written.is_dir() and not written.is_symlink() else written.unlink()
        raise


@contextmanager
def _to_bucket(engine: Engine, url: str, endpoint: str | None, stop: Event) -> Iterator[_Put]:
    store = open_store(url, endpoint)
    if any(listed.key for listed in store.list()):
        raise _taken(url)
    creation.require_outside_volumes(url, endpoint)
    written: list[str] = []

    def put(file: TableFile) -> None:
        # By way of this host, as a copy inside the server would not check the bytes.
        path = scratch / os.urandom(8).hex()
        _download(engine, file, path, 0o600, stop)
        written.append(key := "/".join(file.path))
        store.put(key, path)
        path.unlink()

    with Workspace(engine.staging) as scratch:
        try:
            yield put
        except BaseException:
            store.delete(written)
            raise
