"""The `clonefs` command: argument parsing and printing, nothing else."""
