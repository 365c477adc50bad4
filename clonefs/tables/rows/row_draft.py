"""A table's next tree: files that were written locally are uploaded, and take their place in a draft."""

import secrets
import stat
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from urllib.parse import quote, unquote

from msgspec.structs import replace

from clonefs.catalog import btree, objects, tree
from clonefs.catalog.connection import batched
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import NodeId
from clonefs.files.upload import Uploads
from clonefs.tables import names, namespace, permissions
from clonefs.tables.draft import Drafts
from clonefs.tables.engine import Engine
from clonefs.tables.rows import columns

_REQUESTS_AT_ONCE = 16
#: Footers of all the files in one, which readers such as Dask trust over the files themselves.
_SUMMARIES = ("_metadata", "._metadata.crc")
_SCHEMA_SUMMARIES = ("_common_metadata", "._common_metadata.crc")
#: Keys, outermost first, with their values as text.
Partition = tuple[tuple[str, str | None], ...]


class RowDraft:
    """Thread-safe. It lasts as long as `drafts`. `attributes` are those of the table's directory."""

    def __init__(self, engine: Engine, drafts: Drafts, start: NodeId | None, attributes: Attributes) -> None:
        self._engine, self._drafts = engine, drafts
        self._start, self._attributes = start, attributes
        [self._id] = drafts.start(start)
        self._lock = Lock()
        self._touched: set[Parts] = set()
        self._known: dict[Parts, dict[tuple[str, str | None], str]] = {}
        #: For the names of new files: unique, and later than those of earlier statements.
        self.stamp = f"{engine.now() // 1000:014x}{secrets.token_hex(6)}"
        self.files_written = self.files_removed = 0

    def root(self, snap: Snapshot) -> NodeId | None:
        """The sealed tree, for `history.replace_head`."""
        return self._drafts.root(snap, self._id)

    def store(self, changes: Mapping[Parts, Path | None]) -> None:
        """Give each path a local file's bytes, or remove it. The local files are deleted."""
        written = {path: local for path, local in changes.items() if local}

        def name(uploads: Uploads, txn: Transaction) -> None:
            # Hadoop refuses a file whose checksum file is that of other bytes.
            edits: dict[Parts, Entry | None] = {(*path[:-1], f".{path[-1]}.crc"): None for path in changes}
            edits |= dict.fromkeys(changes)
            for path, stored in zip(written, uploads.adopt(txn), strict=True):
                edits[path] = objects.entry_for(path[-1], self._attributes_for(txn, path), stored)
            self._edit(edits, txn)

        if changes:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                self._engine.uploader.store(
                    list(written.values()), lambda uploads: self._drafts.write(partial(name, uploads)), pool
                )
        for local in written.values():
            local.unlink()
        with self._lock:
            self._touched.update(path[:depth] for path in changes for depth in range(len(path)))
            self.files_written += len(written)
            self.files_removed += len(changes) - len(written)

    def finish(self, *, new_columns: bool = False) -> None:
        """Remove the summaries that no longer hold, and the directories that were left empty."""
        stale = _SUMMARIES + (_SCHEMA_SUMMARIES if new_columns else ())

        def tidy(directories: list[Parts], txn: Transaction) -> None:
            root = self.root(txn)
            summaries = [(*directory, name) for directory in directories for name in stale]
            self._edit({path: None for path in summaries if tree.lookup(txn, root, path)}, txn)
            root = self.root(txn)
            found = ((path, tree.lookup(txn, root, path)) for path in directories)
            self._edit({path: None for path, entry in found if entry and entry.child is None}, txn)

        for depth in sorted(set(map(len, self._touched)), reverse=True):
            for batch in batched(sorted(path for path in self._touched if len(path) == depth), 500):
                self._drafts.write(partial(tidy, batch))

    def directory_for(self, partition: Partition) -> Parts:
        """The directory that the table already has for these values, however it spells them, or a new one."""
        path: Parts = ()
        for pair in partition:
            if path not in self._known:
                self._known[path] = self._engine.read(partial(self._partitions_in, path))
            path = (*path, self._known[path].get(pair) or self._directory_name(*pair))
        names.check_path(path)
        return path

    def _directory_name(self, key: str, value: str | None) -> str:
        return f"{self._spellings.get(key) or _escaped(key)}={_value_in_path(value)}"

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Writers escape keys differently, and DuckDB and Polars take two spellings for two columns."""
        totals = self._engine.read(lambda snap: btree.totals(snap, self._start))
        return {unquote(key): key for key in totals.partition_keys}

    def _partitions_in(self, path: Parts, snap: Snapshot) -> dict[tuple[str, str | None], str]:
        directory = tree.lookup(snap, self._start, path)
        node = (directory.child if directory else None) if path else self._start
        return {
            pair: entry.name
            for entry in btree.scan(snap, node)
            if entry.is_directory
            for pair in columns.partition_values((entry.name, "")).items()
        }

    def _edit(self, changes: Mapping[Parts, Entry | None], txn: Transaction) -> None:
        if changes:
            self._drafts.edit(txn, self._id, changes, namespace.new_directory(txn, self._attributes))

    def _attributes_for(self, txn: Transaction, path: Parts) -> Attributes:
        if old := tree.lookup(txn, self._start, path):
            # Readers cache by size and time, so other bytes must show a later one.
            return replace(old.attributes, mtime=max(txn.now, old.attributes.mtime + 1000), ctime=txn.now)
        parent, actor = tree.lookup(txn, self._start, path[:-1]), txn.actor
        inherited = parent.attributes if parent else self._attributes
        return permissions.for_new(
            inherited, stat.S_IFREG | 0o666, actor.uid, actor.gid, actor.umask, txn.now
        )


def _value_in_path(value: str | None) -> str:
    if value is None:
        return columns.NULL_PARTITION
    if value == columns.NULL_PARTITION or value.upper() == "NULL":
        # Readers take these words for NULL unless a letter is escaped.
        return f"%{ord(value[0]):02X}{value[1:]}"
    return _escaped(value)


def _escaped(text: str) -> str:
    return "".join(c if not c.isascii() and c.isprintable() else quote(c, safe="") for c in text)
