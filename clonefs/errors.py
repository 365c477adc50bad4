"""Every failure that a user can meet. A message is one line: the thing, the cause, the next step."""


class ClonefsError(Exception):
    """The base of every error that clonefs raises on purpose."""


class InvalidInput(ClonefsError, ValueError):
    """A name, instant, duration or option that cannot be used as given."""


class NameTooLong(InvalidInput):
    """A name or path is past a stated limit."""


class TooLarge(InvalidInput):
    """A file, attribute or statement is past a stated limit."""


class NotFound(ClonefsError):
    """The volume, table, version or file does not exist."""


class AlreadyExists(ClonefsError):
    """The destination is taken."""


class NotEmpty(ClonefsError):
    """A directory, schema or database still holds something."""


class NotADirectory(ClonefsError):
    """A file stands where a directory is needed."""


class IsADirectory(ClonefsError):
    """A directory stands where a file is needed."""


class WrongLevel(ClonefsError):
    """A rename would turn a database, schema or table into something else."""


class Refused(ClonefsError):
    """The operation is understood but not allowed here."""


class ReadOnly(Refused):
    """A version, a snapshot or a read-only mount cannot change."""


class Conflict(ClonefsError):
    """Somebody else changed a table first, and nothing landed."""


class ConstraintViolated(ClonefsError):
    """A row breaks a constraint of its table."""


class Collected(ClonefsError):
    """What was about to be shared has been collected meanwhile."""


class LeaseEnded(ClonefsError):
    """This process was silent for so long that the collector stopped waiting for it."""


class Superseded(ClonefsError):
    """Another catalog owns the store now, so this one only reads."""


class CatalogUnavailable(ClonefsError):
    """The catalog cannot be opened, reached or written."""


class StoreError(ClonefsError):
    """The store refused a request or could not be reached, retries included."""


class KeyMissing(StoreError):
    """The store has no such key."""


class KeyTaken(StoreError):
    """A conditional create found the key already there."""


class Damaged(ClonefsError):
    """Stored bytes are missing, or are not the ones that were recorded."""


class NoSpace(ClonefsError):
    """A local disk is full."""
