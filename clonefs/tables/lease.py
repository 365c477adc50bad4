"""This process's lease: what it tells the collector, so that nothing it may still read is freed."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Event, RLock, Thread

from clonefs.catalog import leases
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.leases import Holder, LeaseRow
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import LeaseId
from clonefs.errors import ClonefsError
from clonefs.forks import reset_in_child

log = logging.getLogger("clonefs")
POLL_SECONDS = 0.5
_RENEW_SECONDS = leases.DURATION_NS / 10**9 / 6


@cache
def this_machine() -> str:
    """Equal for processes that share process ids and abstract sockets."""
    parts = [os.uname().nodename]
    try:
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    except OSError:
        # Two hosts may share a name, so this process is a machine of its own.
        parts.append(os.urandom(8).hex())
    return " ".join(parts)


def has_died(lease: LeaseRow) -> bool:
    """Whether the holder is certainly gone, so that nobody need wait for its lease to run out."""
    if lease.holder.machine != this_machine():
        return False
    try:
        os.kill(lease.holder.pid, 0)
        return Path(f"/proc/{lease.holder.pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


class Lease:
    """Taken on first use, renewed by a thread, and replaced by a new one if it ever ends."""

    def __init__(self, catalog: Catalog) -> None:
        self.holder = Holder(os.uname().nodename, this_machine(), os.getpid())
        #: For a mount: the last transaction that its inodes show.
        self.followed: int | None = None
        self.id: LeaseId | None = None
        self._catalog = catalog
        self._pins: Counter[int] = Counter()
        self._lookups: Counter[int] = Counter()
        self._seen = 0
        self._reported: frozenset[int] = frozenset()
        self._renewed = 0.0
        # Reentrant, as a finalizer that unpins can run in any thread at any moment.
        self._state = RLock()
        self._renewing = RLock()
        self._closed = Event()
        reset_in_child(self, Lease._leave_to_parent)

    def _leave_to_parent(self) -> None:
        """A forked child takes a lease of its own: renewing its parent's would replace the parent's pins."""
        self.id, self.holder = None, Holder(self.holder.hostname, self.holder.machine, os.getpid())
        self._state, self._renewing = RLock(), RLock()

    def __contains__(self, pin: object) -> bool:
        return pin in self._pins

    def current(self) -> LeaseId:
        if self.id is None:
            with self._renewing:
                if self.id is None:
                    self.renew()
                    Thread(target=self._keep_renewing, name="clonefs-lease", daemon=True).start()
        assert self.id is not None
        return self.id

    @contextmanager
    def looking(self) -> Iterator[None]:
        """Whatever is looked up inside stays until the end, which is time enough to `pin` it."""
        self.current()
        with self._state:
            seen = self._seen
            self._lookups[seen] += 1
        try:
            yield
        finally:
            with self._state:
                _take_one(self._lookups, seen)

    def pin(self, *ids: int | None) -> None:
        with self._state:
            self._pins.update(pin for pin in ids if pin is not None)

    def unpin(self, *ids: int | None) -> None:
        with self._state:
            for pin in ids:
                if pin is not None:
                    _take_one(self._pins, pin)

    def renew(self) -> None:
        with self._renewing:
            if not self._closed.is_set():
                before = self.id
                self.id, self._seen, self._reported = self._catalog.write(self._report, bookkeeping=True)
                if before not in (None, self.id):
                    log.info(
                        "the lease ended while this process was silent: files that were open may be gone"
                    )
                self._renewed = time.monotonic()

    def catch_up(self) -> None:
        """Renew, if the lease is held and has anything new to say."""
        if self.id is None:
            return
        seen, pins = self._to_report(self._catalog.newest_seq())
        if (seen, pins) != (self._seen, self._reported) or time.monotonic() - self._renewed > _RENEW_SECONDS:
            self.renew()

    def close(self) -> None:
        self._closed.set()
        if self.id is not None:
            with self._renewing, suppress(ClonefsError):
                lease, self.id = self.id, None
                self._catalog.write(lambda txn: leases.end(txn, [lease]), bookkeeping=True)

    def _to_report(self, newest: int) -> tuple[int, frozenset[int]]:
        with self._state:
            followed = newest if self.followed is None else self.followed
            return min([newest, followed, *self._lookups]), frozenset(self._pins)

    def _report(self, txn: Transaction) -> tuple[LeaseId, int, frozenset[int]]:
        # Inside the transaction: a lookup that starts after this line sees at least `txn.seq`.
        seen, pins = self._to_report(txn.seq)
        lease = self.id
        if lease is None or not leases.renew(txn, lease, self.holder, seen):
            lease = leases.take(txn, self.holder, seen)
        if lease != self.id or pins or self._reported:
            leases.set_pins(txn, lease, pins)
        return lease, seen, pins

    def _keep_renewing(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                self.catch_up()
            except ClonefsError as error:
                log.info("cannot renew the lease: %s", error)


def _take_one(counter: Counter[int], key: int) -> None:
    counter[key] -= 1
    if counter[key] <= 0:
        del counter[key]
