"""What a Parquet footer says: rows, schema, and where each column chunk lies."""
