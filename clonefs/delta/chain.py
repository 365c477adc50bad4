"""What the view remembers of a table's whole versions. Taking in one more costs what that one changed."""

from collections import Counter
from collections.abc import Hashable

from cachetools import LRUCache
from msgspec import Struct

from clonefs.catalog import tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import Claim
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.versions import Version
from clonefs.delta import access, actions, changes, schema
from clonefs.delta.actions import Writer
from clonefs.delta.schema import Inexpressible

STILL_HELD = 1 << 62


class Step(Struct, frozen=True, eq=False):
    """A whole version that Delta can express."""

    version: Version
    writer: Writer
    #: As a change to the version taken in before it.
    commit_size: int
    checkpoint_size: int
    #: It removes most files, so a reader does better to start here.
    is_overwrite: bool


class Holder(Struct, gc=False):
    """One object at one path."""

    path: Parts
    #: The first and last version numbers of each stretch in which the table has it.
    spans: list[tuple[int, int]]


def opening(version: Version, writer: Writer, before: Writer | None) -> bytes:
    """What a commit says before its files."""
    same = before is not None and writer.layout.says_the_same(before.layout)
    return actions.lines([actions.commit_info(version), *([] if same else writer.header)])


def adds_all(writer: Writer, before: Writer | None) -> bool:
    return before is None or not (writer is before or writer.layout.keeps_adds_of(before.layout))


class Chain:
    """Not thread-safe. After an error it must be thrown away."""

    def __init__(self, table_id: str, claim: Claim | None) -> None:
        self.claim = claim
        #: By version number: the step, or why there is none.
        self.steps: dict[int, Step | str] = {}
        self.holders: dict[str, Holder] = {}
        self._table_id = table_id
        self._writers: LRUCache[Hashable, Writer | str] = LRUCache(64)
        self._last: tuple[Version, Writer] | None = None
        self._bare_adds = 0
        self._misfits: dict[Parts, str] = {}
        self._gates: Counter[Attributes] = Counter()
        #: The gates of removed files, each with the last version in which one stood behind it.
        self._former_gates: dict[Attributes, int] = {}

    def gates(self, oldest: int) -> frozenset[Attributes]:
        """What guards the files of the versions from `oldest` on, each as it was last."""
        former = (gate for gate, number in self._former_gates.items() if number >= oldest)
        return frozenset((*+self._gates, *former))

    def take_in(self, snap: Snapshot, version: Version) -> None:
        """`version` is later than all before it."""
        if isinstance(writer := self._writer(snap, version), str):
            self.steps[version.number] = writer
            return
        previous, before = self._last or (None, None)
        anew = adds_all(writer, before)
        size = len(opening(version, writer, before))
        added = removed = 0
        directories: dict[Parts, Entry] = {}
        for change in changes.between(snap, previous.root if previous else None, version.root):
            path = change.path
            if change.old and previous and before:
                self._gates[access.gate(change.old, self.claim)] -= 1
                if change.old.is_directory:
                    directories[path] = change.old
                elif change.removed:
                    way = [directories[path[:depth]] for depth in range(1, len(path))]
                    self._let_go(path, change.old, way, previous.number)
                    size += len(actions.line(actions.remove(path, change.old, version)))
                    removed += 1
                if change.old.object and not anew:
                    self._bare_adds -= self._measure(before, path, change.old)
                    self._misfits.pop(path, None)
            if change.new:
                self._gates[access.gate(change.new, self.claim)] += 1
                bare = self._measure(writer, path, change.new) if change.new.object and not anew else 0
                self._bare_adds += bare
                if change.added:
                    holder = self.holders.setdefault(actions.holder_name(path, change.new), Holder(path, []))
                    holder.spans.append((version.number, STILL_HELD))
                    size, added = size + bare, added + 1
        files = version.totals.data_files
        if anew:
            self._misfits.clear()
            self._bare_adds = sum(
                self._measure(writer, *file) for file in tree.data_files(snap, version.root)
            )
            size, added = size + self._bare_adds, files
        size += writer.room_for_bounds(added)
        self._last = version, writer
        self.steps[version.number] = next(iter(self._misfits.values()), None) or Step(
            version,
            writer,
            size + size % 2,
            writer.checkpoint_size(files, self._bare_adds),
            removed > files - added,
        )

    def _measure(self, writer: Writer, path: Parts, entry: Entry) -> int:
        try:
            return len(actions.line(writer.add(path, entry)))
        except Inexpressible as why:
            self._misfits[path] = str(why)
            return 0

    def _let_go(self, path: Parts, entry: Entry, way: list[Entry], last: int) -> None:
        spans = self.holders[actions.holder_name(path, entry)].spans
        spans[-1] = spans[-1][0], last
        self._former_gates.update((access.gate(step, self.claim), last) for step in (*way, entry))

    def _writer(self, snap: Snapshot, version: Version) -> Writer | str:
        totals, metadata = version.totals, version.metadata
        key = (
            (totals.schemas, totals.partition_keys, totals.table_format),
            (bool(totals.uncounted), bool(totals.other_files), bool(totals.data_files)),
            (metadata.declared_schema, metadata.partition_columns, metadata.comment),
            tuple(metadata.column_comments.items()),
        )
        if key not in self._writers:
            try:
                self._writers[key] = Writer(self._table_id, schema.layout_of(snap, version))
            except Inexpressible as why:
                self._writers[key] = str(why)
        return self._writers[key]
