"""What the kernel and the log are told when a handler fails."""

import errno
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pyfuse3 import FUSEError

from clonefs import errors
from clonefs.tables.errnos import errno_of

log = logging.getLogger("clonefs")
P = ParamSpec("P")
T = TypeVar("T")

#: The errno says all there is to say.
_ORDINARY = {errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR, errno.EXDEV}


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
