"""`clonefs://database/schema/table/path`: a volume as an fsspec file system, with no mount."""

from clonefs.filesystem.spec import ClonefsFileSystem

__all__ = ["ClonefsFileSystem"]
