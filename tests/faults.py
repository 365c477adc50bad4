"""A volume whose every store request and catalog commit a test can watch, delay or fail.

Its clock is the test's too: see `Volume.clock`.
"""

from contextlib import suppress
from dataclasses import dataclass
from threading import RLock

import pytest

from clonefs import Volume
from clonefs.tables import collector, config, lease


class Crash(BaseException):
    """The process has died. No handler of ordinary errors sees it."""


@dataclass(frozen=True)
class Event:
    #: A method of the store, or `commit`.
    action: str
    key: str
    #: Whether it has had its effect.
    done: bool


class Faults:
    """Calls `hook(event)` before and after each request and commit. After a `Crash`, none has any effect."""

    def __init__(self, directory, clock=None):
        self.hook = lambda event: None
        self.events = []
        self.crashed = False
        self._lock = RLock()
        found = config.load(directory)
        store = FaultyStore(config.store_at(directory, found.store, found.endpoint), self)
        self.volume = Volume(directory, clock=clock, store=store)
        catalog = self.volume.engine.catalog
        catalog.close()
        connect = catalog.database.connect
        catalog.database.connect = lambda: FaultyConnection(connect(), self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hook = lambda event: None
        with suppress(Crash):
            self.volume.close()
        self.volume.engine.catalog.close()

    def on(self, action, then, *, key="", done=False):
        """Call `then`, or raise it, at the next such event."""

        def hook(event):
            if event.action == action and event.key.startswith(key) and event.done == done:
                self.hook = lambda event: None
                if isinstance(then, BaseException):
                    raise then
                then()

        self.hook = hook

    def around(self, action, key, effect):
        # One at a time, so that nothing is still under way once a crash has been raised.
        with self._lock:
            self._announce(Event(action, key, False))
            result = effect()
            self._announce(Event(action, key, True))
            return result

    def _announce(self, event):
        if self.crashed:
            raise Crash
        self.events.append(event)
        try:
            self.hook(event)
        except Crash:
            self.crashed = True
            raise


class FaultyStore:
    def __init__(self, store, faults):
        self._store, self._faults = store, faults
        self.url = store.url

    def list(self, folder="", after=""):
        return iter(self._faults.around("list", folder, lambda: [*self._store.list(folder, after)]))

    def delete(self, keys):
        # Key by key, as a bulk delete is not atomic.
        remaining = {}
        for key in keys:
            remaining |= self._faults.around("delete", key, lambda key=key: self._store.delete([key]))
        return remaining

    def empty(self, keys):
        for key in keys:
            self._faults.around("empty", key, lambda key=key: self._store.empty([key]))

    def __getattr__(self, action):
        def request(*args):
            key = next((arg for arg in args if isinstance(arg, str)), "")
            return self._faults.around(action, key, lambda: getattr(self._store, action)(*args))

        return request


class FaultyConnection:
    def __init__(self, connection, faults):
        self._connection, self._faults = connection, faults

    def commit(self):
        self._faults.around("commit", "", self._connection.commit)

    def __getattr__(self, name):
        return getattr(self._connection, name)


@pytest.fixture
def still_leases(monkeypatch):
    """Leases are renewed only when the test says so, and the collector waits for none."""
    monkeypatch.setattr(lease, "POLL_SECONDS", 3600)
    monkeypatch.setattr(collector, "_PATIENCE_SECONDS", 0)
