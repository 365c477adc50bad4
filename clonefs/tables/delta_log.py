"""Delta tables that users keep as files: whether a copy of one would reach back into the original."""

import io
import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from clonefs.catalog.values import StoredObject
from clonefs.errors import Refused
from clonefs.tables import namespace, reading, selection
from clonefs.tables.engine import Engine
from clonefs.tables.names import Name
from clonefs.tables.reading import OpenTable, State

# A URI with a scheme, a path from the root, or one that climbs out of the table.
_OUTSIDE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/|/|\.\./")
_ACTIONS_WITH_PATHS = ("add", "remove", "cdc", "sidecar")


def require_self_contained(engine: Engine, name: Name) -> None:
    """Refuse a clone of any Delta table under `name` whose log points outside its own directory."""
    for table in _delta_tables(engine, name):
        with table:
            for file in table.walk():
                if (
                    file.stored
                    and "_delta_log" in file.path
                    and (path := _outside(engine, file.path[-1], file.stored))
                ):
                    raise Refused(
                        f"cannot clone {table.state.name}: its Delta log refers to {path} by an absolute"
                        " path, so the clone would depend on files that it does not hold, and could delete"
                        " them. Rewrite the table with relative paths first."
                    )


def _delta_tables(engine: Engine, name: Name) -> list[OpenTable]:
    if name.when is None:
        heads = engine.read(lambda snap: namespace.tables_in(snap, namespace.find(snap, name.parts)))
        found = [Name(parts) for parts, item in heads if item.totals.table_format == "Delta"]
        return reading.open_together(engine, found) if found else []
    reading.prepare(engine, name)
    opened = []
    with engine.lease.looking():
        for table in engine.read(lambda snap: selection.look(snap, name)).tables():
            if (then := table.version) and then.totals.table_format == "Delta":
                named = Name(tuple(table.name.split(".", 2)))
                state = State(named, table.item, then.root, then.totals, then.metadata, then)
                opened.append(OpenTable(engine, state))
    return opened


def _outside(engine: Engine, file_name: str, stored: StoredObject) -> str | None:
    if not file_name.endswith((".json", ".parquet")):
        return None
    body = bytes(engine.open_object(stored).read(0, stored.content.size))
    actions = _checkpoint_actions(body) if stored.content.schema else _commit_actions(body)
    paths = (path for action in actions for path in _paths(action))
    return next((path for path in paths if _OUTSIDE.match(posixpath.normpath(unquote(path)))), None)


def _paths(action: Any) -> Iterator[str]:
    for kind in _ACTIONS_WITH_PATHS if isinstance(action, dict) else ():
        match file := action.get(kind):
            case {"path": str(path)}:
                yield path
        match file:
            case {"deletionVector": {"storageType": "p", "pathOrInlineDv": str(path)}}:
                yield path


def _commit_actions(body: bytes) -> Iterator[Any]:
    # Not msgspec, which refuses what engines accept, such as a bound that is cut inside a surrogate pair.
    for line in body.splitlines():
        with suppress(ValueError, RecursionError):
            yield json.loads(line.decode(errors="replace").removeprefix("\ufeff"))


def _checkpoint_actions(body: bytes) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    wanted = [f"{kind}.{field}" for kind in _ACTIONS_WITH_PATHS for field in ("path", "deletionVector")]
    # What Arrow cannot read, no engine will follow.
    with suppress(pa.ArrowException, OSError):
        for batch in pq.ParquetFile(io.BytesIO(body)).iter_batches(columns=wanted):
            yield from batch.to_pylist()
