"""One engine for each volume in a process, for those who are given only the volume's directory."""

import atexit
from pathlib import Path

from clonefs.tables import config
from clonefs.tables.engine import Engine

_engines: dict[tuple[Path, config.Config], Engine] = {}


def shared_engine(directory: Path) -> Engine:
    """It is closed at exit."""
    key = (directory, config.load(directory))
    if key not in _engines:
        atexit.register((engine := Engine(directory)).close)
        # Of two threads that each made one, both use the first.
        _engines.setdefault(key, engine)
    return _engines[key]
