"""Zero-copy clones for Parquet files on S3."""

from clonefs.errors import ClonefsError, Conflict
from clonefs.volume import Table, Volume, init, open, recover

__all__ = ["ClonefsError", "Conflict", "Table", "Volume", "init", "open", "recover"]
