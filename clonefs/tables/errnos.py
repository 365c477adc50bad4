"""The one place where our errors become errno, for the faces that are file systems."""

import errno

from clonefs import errors

_ERRNO: dict[type, int] = {
    errors.NameTooLong: errno.ENAMETOOLONG,
    errors.TooLarge: errno.EFBIG,
    errors.InvalidInput: errno.EINVAL,
    errors.NotFound: errno.ENOENT,
    errors.AlreadyExists: errno.EEXIST,
    errors.NotEmpty: errno.ENOTEMPTY,
    errors.NotADirectory: errno.ENOTDIR,
    errors.IsADirectory: errno.EISDIR,
    errors.WrongLevel: errno.EXDEV,
    errors.ReadOnly: errno.EROFS,
    errors.Superseded: errno.EROFS,
    errors.Refused: errno.EPERM,
    errors.NoSpace: errno.ENOSPC,
    errors.ClonefsError: errno.EIO,
}


def errno_of(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return error.errno
    return next((_ERRNO[kind] for kind in type(error).__mro__ if kind in _ERRNO), errno.EIO)
