"""Zero-copy clones for Parquet files on S3."""

from importlib import import_module
from typing import TYPE_CHECKING

from clonefs.errors import ClonefsError, Conflict

__all__ = ["ClonefsError", "Conflict", "Table", "Volume", "init", "open", "recover"]

if TYPE_CHECKING:
    from clonefs.volume import Table, Volume, init, open, recover
else:

    def __getattr__(name: str) -> object:
        # On first use, so that the command can catch a Ctrl-C that comes while it loads.
        if name in __all__:
            return getattr(import_module("clonefs.volume"), name)
        raise AttributeError(f"module 'clonefs' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
