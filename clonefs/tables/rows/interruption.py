"""Ctrl-C while DuckDB runs.

Python raises it in whichever of our file callbacks DuckDB is in. DuckDB then turns it into the text of an
error or, in a `close`, drops it and goes on.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def noticing(notice: Callable[[], None]) -> Iterator[None]:
    """Call `notice` whenever a signal's handler raises `KeyboardInterrupt`, wherever that then goes."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.enter_context(_wrapped(number, notice))
        yield


@contextmanager
def _wrapped(number: int, notice: Callable[[], None]) -> Iterator[None]:
    previous = signal.getsignal(number)
    if not callable(previous) or not _gets_signals():
        yield
        return

    def handler(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except KeyboardInterrupt:
            notice()
            raise

    signal.signal(number, handler)
    try:
        yield
    finally:
        if _gets_signals() and signal.getsignal(number) is handler:
            signal.signal(number, previous)


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
