"""Moving bytes: import, export and deep clones."""
