"""Checking a volume, rebuilding its catalog, and moving it."""
