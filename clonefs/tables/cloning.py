from clonefs.tables.clone_commands import run_clone as run

__all__ = ["run"]
