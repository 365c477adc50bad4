"""The `clonefs` command."""

import sys


def main() -> None:
    try:
        from clonefs.cli import main as command
    except KeyboardInterrupt:
        sys.exit(130)
    command.main()


if __name__ == "__main__":
    main()
