"""What a footer says: rows, schema, where each column chunk lies."""

from clonefs.parquet.schema import load_schema

__all__ = ["load_schema"]
