"""A table's rows: its columns, datasets, queries, row changes and constraints."""
