"""Delta tables that users keep as files: whether a copy of one would reach back into the original."""

import io
import re

from msgspec import DecodeError, Struct, json

from clonefs.catalog.values import StoredObject
from clonefs.errors import Refused
from clonefs.tables import namespace, reading
from clonefs.tables.engine import Engine
from clonefs.tables.names import Name

# A URI with a scheme, a path from the root, or one that climbs out of the table.
_OUTSIDE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/|/|\.\./")


class _DeletionVector(Struct, rename="camel"):
    storage_type: str
    path_or_inline_dv: str


class _File(Struct, rename="camel"):
    path: str
    deletion_vector: _DeletionVector | None = None


class _Action(Struct):
    add: _File | None = None
    remove: _File | None = None


def require_self_contained(engine: Engine, name: Name) -> None:
    """Refuse a clone of any Delta table under `name` whose log points outside its own directory."""
    tables = engine.read(lambda snap: namespace.tables_in(snap, namespace.find(snap, name.parts)))
    for parts, item in tables:
        if item.totals.table_format != "Delta":
            continue
        with reading.open_table(
            engine, Name(parts, name.when if item.depth == len(name.parts) else None)
        ) as table:
            for file in table.walk():
                if (
                    file.stored
                    and "_delta_log" in file.path
                    and (path := _outside(engine, file.path[-1], file.stored))
                ):
                    raise Refused(
                        f"cannot clone {'.'.join(parts)}: its Delta log refers to {path} by an absolute path,"
                        " so the clone would depend on files that it does not hold, and could delete them."
                        " Rewrite the table with relative paths first."
                    )


def _outside(engine: Engine, file_name: str, stored: StoredObject) -> str | None:
    if not file_name.endswith((".json", ".parquet")):
        return None
    body = bytes(engine.open_object(stored).read(0, stored.content.size))
    for action in _checkpoint_actions(body) if file_name.endswith(".parquet") else _commit_actions(body):
        for file in filter(None, (action.add, action.remove)):
            if _OUTSIDE.match(file.path):
                return file.path
            if file.deletion_vector and file.deletion_vector.storage_type == "p":
                return file.deletion_vector.path_or_inline_dv
    return None


def _commit_actions(body: bytes) -> list[_Action]:
    try:
        return json.Decoder(_Action).decode_lines(body)
    except DecodeError:
        # No engine can read it either.
        return []


def _checkpoint_actions(body: bytes) -> list[_Action]:
    import msgspec
    import pyarrow as pa
    import pyarrow.parquet as pq

    wanted = [f"{action}.{field}" for action in ("add", "remove") for field in ("path", "deletionVector")]
    try:
        return msgspec.convert(pq.ParquetFile(io.BytesIO(body)).read(wanted).to_pylist(), list[_Action])
    except (pa.ArrowException, DecodeError):
        return []
