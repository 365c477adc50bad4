"""The FUSE mount, and the private mount of `clonefs run`."""

import ctypes
from importlib.util import find_spec

_built = find_spec("clonefs_mount._shim")
if _built is None or _built.origin is None:
    raise ImportError("the FUSE shim is built only on Linux")
# Here, ahead of every module that imports pyfuse3, which binds libfuse's symbols as it is imported.
shim = ctypes.CDLL(_built.origin, ctypes.RTLD_GLOBAL)
