"""The volume as the request loop uses it: whatever blocks runs in a thread."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import TypeVar

import trio
from cachetools import TTLCache, cached
from msgspec.structs import replace
from pyfuse3 import RequestContext

from clonefs.catalog.transaction import SHARED, Actor, Snapshot, Transaction
from clonefs.catalog.values import ItemId, LeaseId
from clonefs.tables import permissions
from clonefs.tables.engine import Engine, process_token
from clonefs_mount.locks import SharedLock

T = TypeVar("T")
_CATALOG_THREADS = 16
_user_name = cache(permissions.user_name)


class Backend:
    def __init__(self, engine: Engine, view: LeaseId) -> None:
        self.engine = engine
        self.view = view
        #: The mount of a `run`, which nobody else changes and which promises nothing before the end.
        self.is_private = view != SHARED
        #: Held from a query until the inodes show its answer: exclusively if names move or go, else shared.
        self.names = SharedLock()
        #: Marks this mount's transactions in the log.
        self.source = secrets.randbits(62) + 1
        self.changed: set[ItemId] = set()
        self._threads = trio.CapacityLimiter(_CATALOG_THREADS)

    def caller(self, ctx: RequestContext) -> Actor:
        process = _process_of(ctx.pid)
        return Actor(_user_name(ctx.uid), ctx.uid, ctx.gid, ctx.umask, process, self.view, self.source)

    async def read(self, work: Callable[[Snapshot], T]) -> T:
        return await trio.to_thread.run_sync(self.engine.read, work, self.view, limiter=self._threads)

    async def peek(self, work: Callable[[Snapshot], T]) -> T:
        """As `read`, for a few rows by their keys. SQLite gives them sooner than a thread can be woken."""
        if self.engine.catalog.database.is_in_process:
            return self.engine.read(work, self.view)
        return await self.read(work)

    async def newest_seq(self) -> int:
        return await trio.to_thread.run_sync(self.engine.catalog.newest_seq, limiter=self._threads)

    async def write(self, work: Callable[[Transaction], T], caller: Actor) -> T:
        def noted(txn: Transaction) -> T:
            result = work(txn)
            self.changed.update(txn.touched)
            return result

        actor = replace(caller, lease=self.engine.lease.id, pins=self.engine.lease)
        return await trio.to_thread.run_sync(self.engine.catalog.write, noted, actor, limiter=self._threads)


@cached(TTLCache(1024, 2))
def _process_of(thread: int) -> int:
    """The kernel names the calling thread. 0 if it is gone, or in a namespace that we cannot see."""
    try:
        return process_token(int(Path(f"/proc/{thread}/status").read_bytes().split(b"\nTgid:")[1].split()[0]))
    except OSError:
        return 0


async def result_of(future: Future[T]) -> T:
    done, token = trio.Event(), trio.lowlevel.current_trio_token()
    future.add_done_callback(lambda _: token.run_sync_soon(done.set))
    await done.wait()
    return future.result()
