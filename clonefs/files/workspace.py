"""A process's own corner of the staging area, which others clear away once that process is gone."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from clonefs.store.directory import sync_path

#: Bytes that could not be stored wait here for their owner, and are never cleared.
KEPT = "kept"
_PREFIX = "work-"


class Workspace:
    def __init__(self, staging: Path) -> None:
        staging.mkdir(mode=0o700, exist_ok=True)
        # Now, as it is most needed once the disk is full.
        (staging / KEPT).mkdir(mode=0o700, exist_ok=True)
        # The lock on the whole area keeps `sweep` from seeing a directory before it is locked.
        area = _locked(staging, fcntl.LOCK_SH)
        try:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=staging))
            self._lock = _locked(self.path, fcntl.LOCK_EX)
        finally:
            os.close(area)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def sweep(staging: Path) -> None:
    """Remove what dead processes left. None of it was acknowledged."""
    with suppress(FileNotFoundError, BlockingIOError):
        area = _locked(staging, fcntl.LOCK_EX | fcntl.LOCK_NB)
        abandoned = []
        try:
            for directory in staging.glob(f"{_PREFIX}*"):
                with suppress(FileNotFoundError, BlockingIOError):
                    os.close(_locked(directory, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    abandoned.append(directory)
        finally:
            os.close(area)
        for directory in abandoned:
            shutil.rmtree(directory, ignore_errors=True)


def keep(file: Path, name: str) -> Path:
    """Move a file out of its workspace, for its owner to fetch."""
    kept = file.rename(file.parent.parent / KEPT / name)
    # On a failing disk, bytes that may not be durable are still better than none.
    with suppress(OSError):
        for path in (kept, kept.parent):
            sync_path(path)
    return kept


def kept_files(staging: Path) -> list[Path]:
    return sorted((staging / KEPT).glob("*"))


def _locked(directory: Path, how: int) -> int:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, how)
    except BaseException:
        os.close(fd)
        raise
    return fd
