"""The one part of the build that depends on the platform: the FUSE shim."""

import shlex
import subprocess
import sys

from setuptools import Extension, setup


def shim() -> Extension:
    try:
        flags = subprocess.check_output(["pkg-config", "--cflags", "fuse3"], text=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(
            "clonefs needs a C compiler and the libfuse 3 headers. On Debian or Ubuntu: "
            "apt-get install gcc pkg-config libfuse3-dev fuse3 python3-dev"
        )
    # Not linked to libfuse: a second copy of it in the global scope crashes pyfuse3.
    return Extension(
        "clonefs_mount._shim",
        ["mount/clonefs_mount/shim.c"],
        extra_compile_args=shlex.split(flags),
        libraries=["dl"],
    )


setup(ext_modules=[shim()] if sys.platform == "linux" else [])
