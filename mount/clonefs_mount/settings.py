"""What a daemon is told when it starts, and what it answers."""

from msgspec import Struct


class Settings(Struct, frozen=True):
    volume: str
    point: str
    read_only: bool = False
    allow_other: bool = False
    cache_directory: str | None = None
    cache_size: int | None = None
    #: For a `run`: a view of its own, which ends when the process that started the daemon does.
    private: bool = False


class Started(Struct, frozen=True):
    #: Why it did not start.
    error: str | None = None
    view: int = 0
    control: str = ""
