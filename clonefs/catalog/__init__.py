"""The catalog: its schema, the shared tree and the reference counts."""
