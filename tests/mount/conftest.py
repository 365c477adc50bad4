import os
import sys
import tempfile
from pathlib import Path
from shlex import quote

import pytest
from lakes import shell

import clonefs

NOBODY = 65534


@pytest.fixture
def table(mnt):
    """An empty table, `db.s.t`."""
    (path := mnt / "db/s/t").mkdir(parents=True)
    return path


@pytest.fixture
def orders_path(orders, mnt):
    return mnt / "prod/silver/orders"


@pytest.fixture
def public_directory():
    """Unlike `tmp_path`, one that other users can reach."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture
def as_ordinary_user(public_directory):
    """Run a script as somebody who is not root, in a home of their own.

    Root first arranges, in a mount namespace that ends with the script, what such a user has on an
    ordinary machine: a /dev/fuse that all may open, and a way to this Python and this checkout.
    """
    (home := public_directory / "home").mkdir()
    environment = {"HOME": home, "XDG_DATA_HOME": home, "cwd": home}
    if os.geteuid():
        return lambda script: shell(script, **environment)
    os.chown(home, NOBODY, NOBODY)
    (scratch := public_directory / "scratch").mkdir()
    steps = [
        f"mount -t tmpfs none {scratch}",
        f"mknod -m 666 {scratch}/fuse c 10 229",
        f"mount --bind {scratch}/fuse /dev/fuse",
    ]
    needed = [
        Path(path).resolve() for path in (sys.base_prefix, Path(clonefs.__file__).parents[1], sys.prefix)
    ]
    closed = {next((p for p in reversed(path.parents) if not p.stat().st_mode & 1), None) for path in needed}
    steps += [
        f"mkdir {scratch}/{n}; mount --bind {quote(str(path))} {scratch}/{n}" for n, path in enumerate(needed)
    ]
    steps += [f"mount -t tmpfs -o mode=755 none {quote(str(path))}" for path in closed if path]
    steps += [f"mount --mkdir --bind {scratch}/{n} {quote(str(path))}" for n, path in enumerate(needed)]
    steps.append(f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups sh -ec "$SCRIPT"')
    return lambda script: shell(
        'unshare -m sh -ec "$STEPS"', STEPS="\n".join(steps), SCRIPT=script, **environment
    )
