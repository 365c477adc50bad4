"""A lock that many may share or one may hold. trio has none."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


class SharedLock:
    """First come, first served, so that neither side starves."""

    def __init__(self) -> None:
        self._turn = trio.Lock()
        self._sharers = 0
        self._waiting = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        if self._turn.locked():
            async with self._turn:
                pass
        self._sharers += 1
        try:
            yield
        finally:
            self._sharers -= 1
            if not self._sharers:
                self._waiting.unpark_all()

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        async with self._turn:
            while self._sharers:
                await self._waiting.park()
            yield
