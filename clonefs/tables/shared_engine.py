"""One engine for each volume in a process, for those who are given only the volume's directory."""

import os
import weakref
from pathlib import Path
from threading import Lock

from clonefs.tables import config
from clonefs.tables.engine import Engine

_engines: dict[tuple[int, Path, config.Config], Engine] = {}
_locks: dict[int, Lock] = {}


def shared_engine(directory: Path) -> Engine:
    """It is closed at exit. A forked child gets its own, as connections and threads do not survive a fork."""
    key = (os.getpid(), directory, config.load(directory))
    with _locks.setdefault(os.getpid(), Lock()):
        if key not in _engines:
            engine = _engines[key] = Engine(directory)
            weakref.finalize(engine, _close, engine, os.getpid())
        return _engines[key]


def _close(engine: Engine, owner: int) -> None:
    if owner == os.getpid():
        engine.close()
