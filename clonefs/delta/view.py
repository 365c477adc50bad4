"""`table@delta`: a log, and each data file at `<object>-<hash of its path>/<its path>`."""

import re
import stat
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Lock
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import tree, versions
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import SHARED, Snapshot
from clonefs.catalog.values import ItemId, LeaseId
from clonefs.catalog.versions import Version
from clonefs.delta import access
from clonefs.delta.chain import Chain, Step
from clonefs.delta.contents import Contents
from clonefs.delta.log import Commit, Log
from clonefs.errors import Collected, NotFound
from clonefs.tables import namespace, permissions, reading, retention
from clonefs.tables.engine import Engine

T = TypeVar("T")
LOG = "_delta_log"
#: Stands beside the log while Delta cannot express the newest whole version.
WHY_NOT = "_WHY_NOT_DELTA.txt"
_LOG_FILE = re.compile(r"([0-9]{20})\.(json|checkpoint\.parquet)")
_FORGOTTEN_STEPS = 1000


class _Shown(Struct, frozen=True):
    """The log, and what it was made from."""

    log: Log
    seq: int
    settings: object
    next_expiry: float
    directory: Attributes
    file: Attributes


class DeltaView:
    """Thread-safe, cheap to make, and always as the catalog is now."""

    def __init__(self, engine: Engine, table: ItemId, view: LeaseId = SHARED) -> None:
        self._engine, self._table, self._view = engine, table, view
        self._id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"clonefs://{engine.config.id}/{table}"))
        self._contents = Contents(engine, self._id)
        self._chain = Chain(self._id, None)
        self._shown: _Shown | None = None
        self._lock = Lock()

    def lookup(self, path: Parts) -> Entry | None:
        """`()` is the view's root. An entry with an `object` is a data file; other files are `generated`."""
        if not path:
            return self._engine.read(self._root, self._view)
        return self._answer(lambda snap, item: self._lookup(snap, item, path))

    def listing(self, path: Parts) -> list[Entry]:
        """In name order."""
        return self._answer(lambda snap, item: self._listing(snap, item, path))

    def generated(self, path: Parts) -> bytes:
        with self._engine.lease.looking():
            if path == (WHY_NOT,) and (why := self._answer(lambda *now: _why_not(self._current(*now).log))):
                return why
            commit = self._answer(lambda snap, item: self._commit_at(snap, item, path)[1])
            if commit is None:
                raise NotFound(f"the Delta view has no {'/'.join(path)} any more. Open the table again.")
            if commit.state and path[-1].endswith(".parquet"):
                return self._contents.checkpoint(commit.state)
            return self._contents.commit(commit)

    def _answer(self, work: Callable[[Snapshot, Item], T]) -> T:
        with self._lock:
            return self._engine.read(lambda snap: work(snap, namespace.by_id(snap, self._table)), self._view)

    def _root(self, snap: Snapshot) -> Entry:
        item = namespace.by_id(snap, self._table)
        return Entry(f"{item.name}@delta", item.attributes)

    def _lookup(self, snap: Snapshot, item: Item, path: Parts) -> Entry | None:
        if path in ((LOG,), (WHY_NOT,)):
            return _named(self._top(self._current(snap, item)), path[0])
        if path[0] == LOG:
            shown, commit = self._commit_at(snap, item, path)
            return _named(self._log_files(shown, commit), path[1]) if commit else None
        if (step := self._holding(snap, item, path)) is None:
            return None
        if len(path) == 1:
            return _holder_entry(path[0], item)
        entry = tree.lookup(snap, step.version.root, path[1:])
        assert entry is not None
        attributes = permissions.claimed(entry.attributes, item.claim)
        return replace(entry, attributes=attributes, child=None, totals=None)

    def _listing(self, snap: Snapshot, item: Item, path: Parts) -> list[Entry]:
        if len(path) > 1 or (path and path[0] != LOG):
            holder = self._chain.holders[path[0]] if self._holding(snap, item, path) else None
            if holder is None or len(path) > len(holder.path):
                return []
            return list(filter(None, [self._lookup(snap, item, (path[0], *holder.path[: len(path)]))]))
        shown = self._current(snap, item, thorough=True)
        if path:
            return [entry for commit in shown.log for entry in self._log_files(shown, commit)]
        held = sorted(name for name, holder in self._chain.holders.items() if shown.log.last_to_hold(holder))
        return [*(_holder_entry(name, item) for name in held), *self._top(shown)]

    def _top(self, shown: _Shown) -> list[Entry]:
        time = newest.time if (newest := shown.log.newest) else 0
        entries = [Entry(LOG, _dated(shown.directory, time))]
        if why := _why_not(shown.log):
            entries.insert(0, Entry(WHY_NOT, _dated(shown.file, time), size=len(why)))
        return entries

    def _log_files(self, shown: _Shown, commit: Commit) -> list[Entry]:
        attributes = _dated(shown.file, commit.time)
        entries = [Entry(f"{commit.number:020}.json", attributes, size=self._contents.commit_size(commit))]
        if commit.state and commit.has_checkpoint:
            name = f"{commit.number:020}.checkpoint.parquet"
            entries.insert(0, Entry(name, attributes, size=commit.state.checkpoint_size))
        return entries

    def _commit_at(self, snap: Snapshot, item: Item, path: Parts) -> tuple[_Shown, Commit | None]:
        shown = self._current(snap, item)
        if len(path) != 2 or path[0] != LOG or not (name := _LOG_FILE.fullmatch(path[1])):
            return shown, None
        commit = shown.log.get(int(name[1]))
        if commit and not (
            self._is_kept(snap, shown, commit.state) and self._is_kept(snap, shown, commit.before)
        ):
            shown = self._current(snap, item, thorough=True)
            commit = shown.log.get(int(name[1]))
        return shown, commit if commit and (name[2] == "json" or commit.has_checkpoint) else None

    def _holding(self, snap: Snapshot, item: Item, path: Parts) -> Step | None:
        """The last version with the data file that `path` is, or is on the way to."""
        for thorough in (False, True):
            shown = self._current(snap, item, thorough=thorough)
            holder = self._chain.holders.get(path[0])
            if holder is None or holder.path[: len(path) - 1] != path[1:]:
                return None
            if self._is_kept(snap, shown, step := shown.log.last_to_hold(holder)):
                return step
        return None

    def _is_kept(self, snap: Snapshot, shown: _Shown, step: Step | None) -> bool:
        """A purge ends versions before their time, and leaves no sign in the table's row."""
        if step is None or shown.seq == snap.volume.seq:
            return True
        version = versions.get(snap, self._table, step.version.number)
        return version is not None and (version.expires is None or version.expires > snap.now)

    def _current(self, snap: Snapshot, item: Item, *, thorough: bool = False) -> _Shown:
        """Unless `thorough`, a write elsewhere in the volume does not make it read every version again."""
        shown = self._shown
        if shown and snap.now >= shown.next_expiry:
            shown = None
        if shown and (
            shown.seq == snap.volume.seq or (not thorough and shown.settings == _settings(snap, item))
        ):
            return shown
        self._shown = None
        retained = versions.retained(snap, item.id, item.whole_version)[::-1]
        self._take_in(snap, item, [version for version in retained if version.kind != "partial"])
        log = Log(self._chain, retained)
        reading.wait_for_journal(self._engine)
        directory = access.log_directory(item.attributes, self._chain.gates(log.numbers.start))
        expiry = min((v.expires for v in retained if v.expires is not None), default=float("inf"))
        self._shown = _Shown(
            log, snap.volume.seq, _settings(snap, item), expiry, directory, access.log_file(directory)
        )
        return self._shown

    def _take_in(self, snap: Snapshot, item: Item, whole: list[Version]) -> None:
        chain, self._chain = self._chain, Chain(self._id, item.claim)
        new = [version for version in whole if version.number not in chain.steps]
        # A longer retention can bring versions back, which the chain cannot take in out of order.
        in_order = not new or new[0].number > max(chain.steps, default=0)
        if in_order and chain.claim == item.claim and len(chain.steps) < 2 * len(whole) + _FORGOTTEN_STEPS:
            with suppress(Collected):
                for version in new:
                    chain.take_in(snap, version)
                self._chain = chain
                return
        chain = Chain(self._id, item.claim)
        for version in whole:
            chain.take_in(snap, version)
        self._chain = chain


def _settings(snap: Snapshot, item: Item) -> object:
    owners = item.attributes.uid, item.attributes.gid, item.claim
    return item.whole_version, item.tags, retention.of(snap, item), owners


def _why_not(log: Log) -> bytes | None:
    if log.newest is None:
        return b"The table has no whole version yet. `clonefs commit` makes one.\n"
    return None if log.newest.state else f"{log.newest.why}.\n".encode()


def _named(entries: Iterable[Entry], name: str) -> Entry | None:
    return next((entry for entry in entries if entry.name == name), None)


def _dated(attributes: Attributes, time: int) -> Attributes:
    return replace(attributes, mtime=time, ctime=time)


def _holder_entry(name: str, table: Item) -> Entry:
    owner = table.attributes
    return Entry(name, Attributes(stat.S_IFDIR | 0o555, owner.uid, owner.gid, table.created, table.created))
