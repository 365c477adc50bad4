"""Makes a log file's bytes when it is read."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from heapq import nlargest
from threading import Lock

from cachetools import LRUCache

from clonefs.catalog import objects, tree
from clonefs.catalog.connection import batched
from clonefs.catalog.entry import Entry, Parts
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import StoredObject
from clonefs.delta import actions, chain, changes, statistics
from clonefs.delta.actions import Writer
from clonefs.delta.chain import Step
from clonefs.delta.log import Commit
from clonefs.errors import Damaged
from clonefs.parquet.bounds import ChunkBounds, chunk_bounds
from clonefs.parquet.footer import cut_footer, read_tail
from clonefs.tables.engine import Engine

_File = tuple[Parts, Entry]
_REMEMBERED_BYTES = 32 << 20
_FOOTER_GUESS = 16 << 10
_FOOTERS_AT_ONCE = 48


class Contents:
    """Thread-safe. The caller is inside `lease.looking()`."""

    def __init__(self, engine: Engine, table_id: str) -> None:
        self._engine, self._table_id = engine, table_id
        self._stats: LRUCache[Hashable, str] = LRUCache(_REMEMBERED_BYTES, lambda text: len(text) + 200)
        self._lock = Lock()

    def commit_size(self, commit: Commit) -> int:
        if commit.why is None and commit.state and commit.state is not commit.before:
            return commit.state.commit_size
        return len(self.commit(commit))

    def commit(self, commit: Commit) -> bytes:
        step, version = commit.state, commit.version
        if commit.why is not None or step is None:
            return actions.refusal(self._table_id, commit.why or "")
        if version is None:
            return actions.of_parity(actions.lines(step.writer.header), 0)
        if step is commit.before:
            return actions.of_parity(actions.line(actions.commit_info(version)), 0)
        writer, before = step.writer, commit.before.writer if commit.before else None

        def differences(snap: Snapshot) -> tuple[list[_File], list[_File]]:
            old = commit.before.version.root if commit.before else None
            found = list(changes.between(snap, old, version.root))
            removed = [(change.path, entry) for change in found if (entry := change.removed)]
            if chain.adds_all(writer, before):
                return removed, list(tree.data_files(snap, version.root))
            return removed, [(change.path, entry) for change in found if (entry := change.added)]

        removed, added = self._engine.read(differences)
        stats = self._statistics(writer, added)
        parts = [
            chain.opening(version, writer, before),
            *(actions.line(actions.remove(path, entry, version)) for path, entry in removed),
            *(writer.padded_add(path, entry, stats.get(path)) for path, entry in added),
        ]
        return actions.of_parity(b"".join(parts), 0)

    def checkpoint(self, step: Step) -> bytes:
        files = self._engine.read(lambda snap: list(tree.data_files(snap, step.version.root)))
        stats = self._statistics(step.writer, files)
        adds = (step.writer.add(path, entry, stats.get(path)) for path, entry in files)
        return step.writer.checkpoint(adds, step.checkpoint_size)

    def _statistics(self, writer: Writer, files: list[_File]) -> dict[Parts, str]:
        chosen = nlargest(actions.MOST_WITH_BOUNDS, files, key=lambda file: file[1].size)
        indexed = tuple(writer.indexed.items())
        with self._lock:
            known = {entry.object: self._stats.get((entry.object, indexed)) for _, entry in chosen}
        missing = [object_id for object_id, text in known.items() if object_id and text is None]
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE, "clonefs-delta") as pool:
            for batch in batched(missing, 500):
                stored = self._engine.read(partial(objects.load, ids=batch)).values()
                # On a local disk, threads would only take turns.
                local = self._engine.has_local_store and not any(one.foreign for one in stored)
                bounds = (map if local else pool.map)(self._bounds, stored)
                for one, chunks in zip(stored, bounds, strict=True):
                    assert one.content.schema is not None
                    in_file = writer.layout.in_files[one.content.schema]
                    known[one.id] = described = statistics.with_bounds(
                        one.content.rows, chunks, in_file, writer.indexed
                    )
                    with self._lock:
                        self._stats[one.id, indexed] = described
        return {path: text for path, entry in chosen if (text := known[entry.object])}

    def _bounds(self, stored: StoredObject) -> dict[bytes, list[ChunkBounds]]:
        source, size = self._engine.open_object(stored), stored.content.size
        try:
            tail = read_tail(size, lambda start, end: source.read(start, end - start), _FOOTER_GUESS)
            return chunk_bounds(cut_footer(size, tail))
        except (ValueError, Damaged):
            # One lost file, perhaps long since removed, must not keep readers from the other versions.
            return {}
