"""The one place where our errors become errno."""

import errno
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pyfuse3 import FUSEError

from clonefs import errors

log = logging.getLogger("clonefs")
P = ParamSpec("P")
T = TypeVar("T")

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
#: The errno says all there is to say.
_ORDINARY = {errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR, errno.EXDEV}


def errno_of(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return error.errno
    return next((_ERRNO[kind] for kind in type(error).__mro__ if kind in _ERRNO), errno.EIO)


def answering(handler: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Any other exception would end the mount. Callers see only an errno, so the log gets the cause."""

    @wraps(handler)
    async def answered(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await handler(*args, **kwargs)
        except FUSEError:
            raise
        except Exception as error:
            if (code := errno_of(error)) not in _ORDINARY:
                report(handler.__name__, error)
            raise FUSEError(code) from error

    return answered


def report(doing: str, error: Exception) -> None:
    level = logging.WARNING if isinstance(error, errors.Refused | errors.InvalidInput) else logging.ERROR
    log.log(
        level,
        "%s: %s",
        doing,
        error,
        exc_info=None if isinstance(error, errors.ClonefsError | OSError) else error,
    )
