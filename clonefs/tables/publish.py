"""`publish`: a clone's changes go into its base, as one version of each table."""

from msgspec.structs import replace

from clonefs.catalog import items, versions
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import ROOT, Base, Item
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId
from clonefs.errors import Conflict, InvalidInput, NotFound, Refused
from clonefs.tables import gate, history, lifecycle, merge, namespace
from clonefs.tables.engine import Engine
from clonefs.tables.gate import Gate
from clonefs.tables.reports import Landed

#: As `Base.fork`: none of the clone's versions is known to be what its changes start from.
_NO_VERSION = 0


def run(engine: Engine, parts: Parts, *, merging: bool, message: str) -> Landed:
    def seal(txn: Transaction) -> None:
        for _, table in namespace.tables_in(txn, namespace.find(txn, parts)):
            history.capture(txn, table)

    def work(txn: Transaction, checks: Gate) -> Landed:
        clone = namespace.find(txn, parts)
        publication = _Publication(txn, checks, merging, message)
        publication.publish(clone, _base_of(txn, clone))
        return Landed(txn.seq, publication.versions)

    return gate.land(engine, seal, work)


def take_back(txn: Transaction, clone_id: ItemId, base: Item, seq: int, undone: int | None) -> None:
    """The transaction `seq` has been undone, so what the base lost of this clone's is unpublished again.

    `base` is as it was before the undoing, and `undone` is the first version of it that `seq` made.
    """
    clone = items.get(txn, clone_id)
    if clone is None or (link := clone.base) is None or clone.made_by >= seq:
        return
    if base.made_by == seq:
        if link.time == base.created:
            items.update(txn, clone, base=None)
        return
    if base.dropped is not None:
        return
    now = namespace.by_id(txn, base.id)
    if clone.moved and clone.moved.transaction < seq and _name_then(link) == base.name != now.name:
        link = replace(link, name=namespace.full_name(txn, now))
    if undone and link.version < undone <= link.published:
        if link.twin == link.published:
            link = replace(link, fork=_NO_VERSION, published=now.version, twin=now.version)
        else:
            link = replace(link, fork=_first_fork(txn, clone, link, undone), published=link.version)
    items.update(txn, clone, base=link)


def _first_fork(txn: Transaction, clone: Item, link: Base, undone: int) -> int:
    """The clone's version when it was cloned, if the base certainly holds nothing that it published since."""
    kept = [one for one in versions.everything(txn, link.item) if link.version < one.number < undone]
    if len(kept) < undone - link.version - 1 or any(one.operation == "publish" for one in kept):
        return _NO_VERSION
    starts = [one.number for one in versions.everything(txn, clone.id) if one.operation.endswith("clone")]
    return max(starts, default=_NO_VERSION)


def _base_of(txn: Transaction, clone: Item) -> Item:
    name = namespace.full_name(txn, clone)
    if clone.base is None:
        raise InvalidInput(f"{name} is not a clone, so it has no base to publish to.")
    if clone.base.item == ROOT:
        raise Refused(
            f"the base of {name} lies in another volume. Copy it back with `clonefs clone --to-volume`."
        )
    base = items.get(txn, clone.base.item)
    if base is None or base.dropped is not None:
        raise NotFound(
            f"the base of {name}, {clone.base.name}, has been dropped. Undrop it, or rename the clone."
        )
    return base


def _name_then(link: Base) -> str:
    return link.name.split(".", 2)[-1]


class _Publication:
    def __init__(self, txn: Transaction, checks: Gate, merging: bool, message: str) -> None:
        self._txn, self._checks = txn, checks
        self._merging, self._message = merging, message
        self.versions: dict[str, int | None] = {}

    def publish(self, clone: Item, base: Item) -> None:
        if clone.is_table:
            self._publish_table(self._finished(clone), base)
            return
        txn = self._txn
        children = items.children_ever(txn, clone.id)
        linked = {child.id: self._counterpart(child, base) for child in children}
        still_cloned = {
            found.id for child in children if child.dropped is None and (found := linked[child.id])
        }
        live_names = {child.name for child in children if child.dropped is None}
        for child in children:
            gone = linked[child.id] if child.dropped is not None else None
            if gone and gone.dropped is None and gone.id not in still_cloned:
                self._drop(child, gone, replaced=child.name in live_names)
        live = [child for child in children if child.dropped is None]
        self._rename([(child, found) for child in live if (found := linked[child.id])], base)
        for child in (namespace.by_id(txn, child.id) for child in live):
            counterpart = linked[child.id]
            if counterpart is None:
                self._add(child, base)
            elif counterpart.dropped is None:
                self.publish(child, namespace.by_id(txn, counterpart.id))
            elif not child.is_table or (child.base and self._finished(child).version != child.base.fork):
                _base_of(txn, child)

    def _counterpart(self, child: Item, base: Item) -> Item | None:
        """A clone that was made under another name, as a backup is, stands for nothing in the base."""
        if child.base is None or not (child.moved or child.name == _name_then(child.base)):
            return None
        found = items.get(self._txn, child.base.item)
        return found if found and found.parent == base.id else None

    def _rename(self, pairs: list[tuple[Item, Item]], parent: Item) -> None:
        """Give the base's tables the names that their clones have been given. They may have been swapped."""
        txn, renamed = self._txn, []
        if len({base.id for _, base in pairs}) < len(pairs):
            name = namespace.full_name(txn, parent)
            raise Conflict(f"one table of {name} has two clones here, so nothing was published. Drop one.")
        for clone, base in pairs:
            assert clone.base is not None
            if clone.name == _name_then(clone.base) or base.dropped is not None:
                continue
            if base.name not in (_name_then(clone.base), clone.name):
                raise Conflict(f"both sides have renamed {clone.base.name}, so nothing was published.")
            renamed.append(base := lifecycle.move(txn, base, parent, clone.name))
            items.update(txn, clone, base=replace(clone.base, name=namespace.full_name(txn, base)))
        for base in renamed:
            name = namespace.full_name(txn, base)
            if sum(other.dropped is None for other in items.named(txn, parent.id, base.name)) > 1:
                raise Conflict(f"{name} exists already, so nothing was published. Rename or drop it.")
            if base.is_table:
                self.versions[name] = base.version

    def _finished(self, clone: Item) -> Item:
        clone = history.capture(self._txn, clone)
        if clone.unfinished:
            name = namespace.full_name(self._txn, clone)
            raise Refused(
                f"{name} looks unfinished: {history.WHY_UNFINISHED[clone.unfinished]}. If it is as you want"
                f" it, run `clonefs commit {name}` first."
            )
        return clone

    def _publish_table(self, clone: Item, base: Item) -> None:
        txn, link = self._txn, clone.base
        assert link is not None
        if clone.version == link.fork:
            return
        name, clone_name = namespace.full_name(txn, base), namespace.full_name(txn, clone)
        ancestor = versions.get(txn, clone.id, link.fork) or versions.get(txn, base.id, link.twin or 0)
        if (
            ancestor
            and ancestor.metadata == clone.metadata
            and not merge.differ(txn, ancestor.root, clone.head)
        ):
            return
        namespace.require_writable(txn, base)
        base = history.capture(txn, base)
        if (
            link.fork == _NO_VERSION
            and base.metadata == clone.metadata
            and not merge.differ(txn, base.head, clone.head)
        ):
            # The undoing was undone in its turn.
            items.update(
                txn, clone, base=replace(link, fork=clone.version, published=base.version, twin=base.version)
            )
            return
        if (moved := self._has_moved(base, link)) and not self._merging:
            raise Conflict(
                f"{name} has changed since {clone_name} was cloned or last published (v{link.published} then,"
                f" v{base.version} now), so nothing was published. Add --merge to combine the changes."
            )
        identical = not moved and link.twin == link.published
        if identical:
            head, metadata = clone.head, clone.metadata
        elif ancestor is None:
            raise Conflict(
                f"the version that {clone_name} started from has passed its retention, or a merge of it was"
                f" undone, so its changes cannot be told from those of {name}. Clone again, or overwrite with"
                " `clonefs clone --replace`."
            )
        else:
            try:
                if clone.metadata.constraints not in (
                    ancestor.metadata.constraints,
                    base.metadata.constraints,
                ):
                    raise Conflict(
                        f"the rows of {name} have not been checked against the clone's new constraints"
                    )
                metadata = merge.metadata(name, ancestor.metadata, clone.metadata, base.metadata)
                head = merge.trees(txn, name, ancestor.root, clone.head, base.head)
            except Conflict as conflict:
                raise Conflict(
                    f"{conflict}, so nothing was published. Clone it again and redo the change."
                ) from None
        same_rules = ancestor and ancestor.metadata.constraints == metadata.constraints
        self._checks.admit(name, metadata, ancestor.root if ancestor and same_rules else None, clone.head)
        base = history.replace_head(
            txn, base, head, metadata, "publish", self._message or f"from {clone_name}"
        )
        twin = base.version if identical else None
        items.update(txn, clone, base=replace(link, fork=clone.version, published=base.version, twin=twin))
        self.versions[name] = base.version

    def _has_moved(self, base: Item, link: Base) -> bool:
        if base.version == link.published:
            return False
        then = versions.get(self._txn, base.id, link.published)
        return then is None or then.metadata != base.metadata or merge.differ(self._txn, then.root, base.head)

    def _drop(self, clone: Item, base: Item, *, replaced: bool) -> None:
        """The clone's copy was dropped, so the base's goes too, unless somebody has changed it."""
        txn = self._txn
        if not clone.is_table:
            self.publish(clone, base)
            if not items.children(txn, base.id, limit=1):
                lifecycle.drop(txn, base)
        else:
            assert clone.base is not None
            name = namespace.full_name(txn, base)
            if self._has_moved(base := history.capture(txn, base), clone.base):
                raise Conflict(
                    f"{name} has changed, and its clone was {'replaced' if replaced else 'dropped'}, so"
                    " nothing was published. Undrop the clone, or drop the base."
                )
            lifecycle.drop(txn, base)
            self.versions[name] = None
        # Once only: a later undrop of the base must not be undone by the next publish.
        items.update(txn, clone, base=None)

    def _add(self, clone: Item, parent: Item) -> None:
        """Something that the cloned schema has gained."""
        txn = self._txn
        if taken := items.child(txn, parent.id, clone.name):
            if clone.is_table:
                raise Conflict(
                    f"{namespace.full_name(txn, taken)} exists, and {namespace.full_name(txn, clone)} is not"
                    " its clone, so nothing was published. Rename or drop one of them."
                )
            self.publish(clone, taken)
            return
        added = namespace.new_item(txn, parent, clone.name, clone.attributes)
        added = replace(added, metadata=clone.metadata, claim=clone.claim, retention=clone.retention)
        if clone.is_table:
            clone = self._finished(clone)
            added = replace(added, head=clone.head, totals=clone.totals, read_only=clone.read_only)
            added = history.begin(
                txn, added, "publish", self._message or f"from {namespace.full_name(txn, clone)}"
            )
        else:
            items.save(txn, None, added)
        name = namespace.full_name(txn, added)
        link = Base(added.id, name, added.version, txn.now, clone.version, added.version, added.version)
        clone = items.update(txn, clone, base=link)
        if clone.is_table:
            self._checks.admit(name, clone.metadata, None, clone.head)
            self.versions[name] = added.version
        else:
            self.publish(clone, added)
