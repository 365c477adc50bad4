"""What a footer says: rows, schema, where each column chunk lies."""
