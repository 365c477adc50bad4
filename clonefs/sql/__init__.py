"""Warehouse SQL. Each statement is parsed into an action, which calls what its command calls."""
