"""Runs each table's planner on a thread of its own, so that a read only leaves a note."""

import logging
import threading
import time
from collections import deque
from collections.abc import Hashable
from functools import partial

from cachetools import TTLCache
from msgspec import Struct

from clonefs.catalog.values import StoredObject
from clonefs.errors import ClonefsError
from clonefs.files.blocks import covering
from clonefs.files.cache import cache_name
from clonefs.files.fetcher import Fetcher, Source
from clonefs.files.planner import FilePath, Following, Planner

log = logging.getLogger(__name__)

_MOST_SCANS = 16
_SCAN_IDLE_LIFE = 3.0  # after such a pause the next reads are probably another query's
_BATCH_PAUSE = 0.003


class Place(Struct, frozen=True):
    """Where an open file stands in the table that is being read.

    `following(path, n)` gives the next `n` data files after `path` in depth-first name order.
    """

    scan: Hashable
    path: FilePath
    following: Following


class Prefetcher:
    """Thread-safe. Its thread is a daemon that lives while there are cold reads."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._reads: deque[tuple[Place, StoredObject, int, int]] = deque(maxlen=4096)
        self._noted = threading.Event()
        self._alive = threading.Lock()
        self._closed = False

    def note(self, place: Place, obj: StoredObject, start: int, end: int) -> None:
        """Tell the planner of a read."""
        self._reads.append((place, obj, start, end))
        if not self._noted.is_set():
            self._noted.set()
        if not self._closed and self._alive.acquire(blocking=False):
            threading.Thread(target=self._serve, name="clonefs-plan", daemon=True).start()

    def close(self) -> None:
        """Stop, and wait for a query of the catalog that is under way."""
        self._closed = True
        self._noted.set()
        if self._alive.acquire(timeout=2):
            self._alive.release()

    def _serve(self) -> None:
        planners: TTLCache[Hashable, Planner] = TTLCache(_MOST_SCANS, _SCAN_IDLE_LIFE)
        try:
            while not self._closed and self._noted.wait(_SCAN_IDLE_LIFE):
                self._noted.clear()
                self._plan_batch(planners)
                time.sleep(_BATCH_PAUSE)
        except Exception:
            log.exception("prefetching failed")
        finally:
            self._alive.release()

    def _plan_batch(self, planners: TTLCache[Hashable, Planner]) -> None:
        active: dict[Hashable, Planner] = {}
        for _ in range(len(self._reads)):
            place, obj, start, end = self._reads.popleft()
            planner = active.get(place.scan)
            if planner is None:
                following = partial(self._following, place)
                planner = planners.get(place.scan) or Planner(following)
                planner.following = following
                active[place.scan] = planners[place.scan] = planner
            planner.observe(place.path, obj, start, end)
        for planner in active.values():
            for want in planner.plan():
                self._fetcher.prefetch(Source(want.obj, cache_name(want.obj)), covering(want.start, want.end))

    def _following(self, place: Place, path: FilePath, count: int) -> list[tuple[FilePath, StoredObject]]:
        try:
            return [] if self._closed else place.following(path, count)
        except ClonefsError as error:
            log.debug("not prefetching past %s: %s", "/".join(path), error)
            return []
