"""Caps on the bytes that this process has under way at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from clonefs.forks import reset_in_child

UPLOAD_BUFFER_BYTES = 128 << 20
SERVER_COPY_BYTES = 2 << 30
UNCOUNTED_BYTES = 256 << 10


class Buffers:
    def __init__(self, total: int) -> None:
        self._total = total
        self._start()
        reset_in_child(self, Buffers._start)

    def _start(self) -> None:
        self._free = self._total
        self._freed = threading.Condition()
        # Only the head of the queue waits for room, so small uploads cannot starve a large one.
        self._queue = threading.Lock()

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        if size <= UNCOUNTED_BYTES:
            yield
            return
        size = min(size, self._total)
        with self._queue, self._freed:
            self._freed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._freed:
                self._free += size
                self._freed.notify()


#: The memory that uploads hold.
upload_buffers = Buffers(UPLOAD_BUFFER_BYTES)
#: What a server is asked to copy. More at once only makes each copy slower.
server_copies = Buffers(SERVER_COPY_BYTES)
