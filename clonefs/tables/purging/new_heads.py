"""The heads that `purge --where` gives live tables: what they hold now, without the rows."""

from collections import defaultdict

from msgspec.structs import replace

from clonefs.catalog import btree, items, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId, NodeId, ObjectId
from clonefs.tables import history, merge, namespace, reading
from clonefs.tables.draft import Drafts
from clonefs.tables.purging.plan import Ending
from clonefs.tables.purging.search import RowSearch
from clonefs.tables.rows import definitions, rewriting
from clonefs.tables.rows.row_draft import RowDraft


class NewHeads:
    def __init__(self, search: RowSearch, drafts: Drafts, endings: list[Ending]) -> None:
        """Rewrites the files, each once. Tables that share a file or a head go on sharing it."""
        self._search, self._drafts, self._engine = search, drafts, search.duck.engine
        self._rewritten: dict[ItemId, RowDraft] = {}
        #: By declared schema, what has become of the object at a path: `None` if it had no other rows.
        self._done: defaultdict[bytes | None, dict[tuple[Parts, ObjectId | None], Entry | None]]
        self._done = defaultdict(dict)
        by_head: dict[tuple[NodeId | None, bytes | None], RowDraft] = {}
        for ending in endings:
            if ending.files:
                key = (ending.versions[-1].root, ending.item.metadata.declared_schema)
                by_head[key] = self._rewritten[ending.item.id] = by_head.get(key) or self._rewrite(ending)

    def _rewrite(self, ending: Ending) -> RowDraft:
        done = self._done[ending.item.metadata.declared_schema]
        new = [(path, old) for path, old, _ in ending.files if old.is_file and (path, old.object) not in done]
        reused: dict[Parts, Entry | None] = {}
        removed: list[Parts] = []
        for path, old, _ in ending.files:
            if entry := done.get((path, old.object)):
                mtime = max(entry.attributes.mtime, old.attributes.mtime + 1000)
                reused[path] = replace(entry, attributes=replace(old.attributes, mtime=mtime, ctime=mtime))
                removed.append((*path[:-1], f".{path[-1]}.crc"))
            elif old.is_directory or (path, old.object) in done:
                removed.append(path)
        start = self._with_entries(ending.versions[-1].root, reused)
        draft = RowDraft(self._engine, self._drafts, start, ending.item.attributes)
        draft.store(dict.fromkeys(removed))
        if files := self._engine.read(lambda snap: list(reading.with_objects(snap, iter(new)))):
            rewriting.delete_where(self._search.rows(ending.item.id, files), self._search.predicate, draft)
        else:
            draft.finish()
        with self._engine.catalog.snapshot() as snap:
            root = draft.root(snap)
            done.update(((path, old.object), tree.lookup(snap, root, path)) for path, old in new)
        return draft

    def _with_entries(self, root: NodeId | None, entries: dict[Parts, Entry | None]) -> NodeId | None:
        if not entries:
            return root
        [draft] = self._drafts.start(root)
        self._drafts.write(lambda txn: self._drafts.edit(txn, draft, entries, Attributes()))
        return self._engine.read(lambda snap: self._drafts.root(snap, draft))

    def land(self, txn: Transaction, endings: list[Ending]) -> None:
        """Give a new version to each live table whose newest, or newest whole one, is about to end."""
        steps: dict[ItemId, tuple[int, int]] = {}
        for ending in endings:
            if ending.item.dropped is not None:
                continue
            item = history.capture(txn, namespace.by_id(txn, ending.item.id))
            head = item.head
            if draft := self._rewritten.get(item.id):
                start, head = ending.versions[-1].root, draft.root(txn)
                if item.head != start:
                    head = merge.trees(txn, ".".join(ending.parts), start, head, item.head)
            elif all(version.number not in (item.version, item.whole_version) for version in ending.versions):
                continue
            metadata = definitions.keeping_columns(txn, item.totals, btree.totals(txn, head), item.metadata)
            # No message: the predicate itself may be what must be forgotten.
            steps[item.id] = (item.version, history.replace_head(txn, item, head, metadata, "purge").version)
        _keep_publishable(txn, steps)


def _keep_publishable(txn: Transaction, steps: dict[ItemId, tuple[int, int]]) -> None:
    """Where a clone started from its base's head, it now starts from that head without the rows."""
    for clone in items.everything(txn):
        link = clone.base
        if not link or link.item not in steps or clone.id not in steps:
            continue
        (base_was, base_is), (clone_was, clone_is) = steps[link.item], steps[clone.id]
        if link.twin == link.published == base_was:
            fork = clone_is if link.fork == clone_was else link.fork
            items.update(txn, clone, base=replace(link, fork=fork, published=base_is, twin=base_is))
