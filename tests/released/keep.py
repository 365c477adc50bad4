"""Keep a volume written by this release, for every later one to open.

Run it once for each release that changes a stored format, and commit the archive that it names:

    PYTHONPATH=tests .venv/bin/python tests/released/keep.py

An archive of a release that users have is never made again.
"""

import json
import os
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from lived_in import ORDERS, live_in, portrait

import clonefs


def main():
    archive = Path(__file__).with_name(f"{version('clonefs')}.tar.xz")
    # The journal names the host that wrote it.
    system, _, *rest = os.uname()
    os.uname = lambda: os.uname_result((system, "release", *rest))
    with tempfile.TemporaryDirectory() as scratch:
        # So long that what it shows does not depend on when it is opened.
        with clonefs.init(Path(scratch, "lake"), retention="36000d") as lake:
            live_in(lake)
            lake.set("prod", retention="35000d")
            lake.sql(
                f"ALTER TABLE {ORDERS} ADD COLUMN note VARCHAR;"
                f" ALTER TABLE {ORDERS} ADD CONSTRAINT positive CHECK (id > 0)"
            )
            Path(scratch, "portrait.json").write_text(json.dumps(portrait(lake)))
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("portrait.json", "lake/clonefs.toml", "lake/catalog.sqlite", "lake/store"):
                tar.add(Path(scratch, name), name)
    print(archive)


if __name__ == "__main__":
    main()
