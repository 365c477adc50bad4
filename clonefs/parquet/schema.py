"""Arrow schemas as the catalog stores them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow


def dump_schema(schema: "pyarrow.Schema") -> bytes:
    """Serialize without file-level metadata, where writers put row ranges, bounds and versions."""
    return bytes(schema.remove_metadata().serialize())


def load_schema(blob: bytes) -> "pyarrow.Schema":
    """The inverse of `dump_schema`."""
    import pyarrow

    return pyarrow.ipc.read_schema(pyarrow.py_buffer(blob))
