"""`publish`: a clone's changes go into its base, as one version of each table."""

from collections.abc import Collection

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
        publication = _Publication(txn, checks, clone, merging, message)
        publication.publish(clone, _base_of(txn, clone))
        publication.finish()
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
        elif clone.dropped is not None and not link.spent_by:
            # The base had been brought back, and is now dropped again as its clone is.
            lifecycle.set_spent(txn, clone.id, txn.seq)
        return
    if base.dropped is not None:
        return
    now = namespace.by_id(txn, base.id)
    if _was_renamed(clone) and _name_then(link) == base.name != now.name:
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
    if namespace.has_base_elsewhere(txn, clone):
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


def _has_its_first_name(clone: Item) -> bool:
    return clone.base is not None and clone.name == _name_then(clone.base)


def _came_with(child: Item, parent: Item, base: Item) -> bool:
    """Whether a child of the clone of `base` is the clone of what was a child of `base`."""
    link, above = child.base, parent.base
    if link is None or above is None or above.item != base.id or link.spent_by or link.item == ROOT:
        return False
    if any(stay.parent != parent.id for stay in child.stays):
        return False
    return link.time == above.time or link.name == f"{above.name}.{child.name}"


def _was_renamed(item: Item) -> bool:
    places = {(stay.parent, stay.name) for stay in item.stays if stay.name}
    return bool(item.moved or places - {(item.parent, item.name)})


class _Publication:
    def __init__(self, txn: Transaction, checks: Gate, top: Item, merging: bool, message: str) -> None:
        self._txn, self._checks, self._top = txn, checks, top
        self._merging, self._message = merging, message
        self.versions: dict[str, int | None] = {}
        #: The bases of renamed clones, which stay even if another clone of them was dropped.
        self._renamed = {
            table.base.item
            for _, table in namespace.tables_in(txn, top)
            if table.base and _was_renamed(table)
        }
        self._paired: set[ItemId] = set()
        #: What has taken a name that may be given up only later, and schemas that go once they are empty.
        self._named: list[Item] = []
        self._leaving: list[ItemId] = []

    def publish(self, clone: Item, base: Item) -> None:
        if clone.is_table:
            self._publish_table(self._finished(clone), base)
            return
        txn = self._txn
        live = items.children(txn, clone.id)
        linked = {child.id: found for child in live if (found := self._counterpart(child, base.id))}
        self._publish_drops(clone, base.id, {found.id for found in linked.values()})
        self._rename([(child, linked[child.id]) for child in live if child.id in linked], base)
        for child in (namespace.by_id(txn, child.id) for child in live):
            counterpart = linked.get(child.id)
            if counterpart and counterpart.dropped is None:
                self.publish(child, namespace.by_id(txn, counterpart.id))
            elif _has_its_first_name(child) and (counterpart or _came_with(child, clone, base)):
                self._require_unchanged(child)
            else:
                self._add(child, base)

    def _require_unchanged(self, clone: Item) -> None:
        """Its base has been dropped or moved away since, and must not be put back unasked."""
        txn, link = self._txn, clone.base
        assert link is not None
        if all(
            table.base and _has_its_first_name(table) and self._finished(table).version == table.base.fork
            for _, table in namespace.tables_in(txn, clone)
        ):
            return
        name, base = namespace.full_name(txn, clone), items.get(txn, link.item)
        if base and base.dropped is None:
            fate, step = f"moved to {namespace.full_name(txn, base)}", f"Run `clonefs publish {name}` first"
        else:
            fate, step = "been dropped", "Undrop that"
        raise Conflict(
            f"{name} has changed, and its base {link.name} has {fate}, so nothing was published."
            f" {step}, or rename the clone to publish it as new."
        )

    def _publish_drops(self, clone: Item, base: ItemId | None, still_cloned: Collection[ItemId] = ()) -> None:
        dropped = [child for child in items.children_ever(self._txn, clone.id) if child.dropped is not None]
        # A table may have been cloned and dropped several times, and the last of them counts.
        for child in sorted(dropped, key=lambda child: -(child.dropped or 0)):
            gone = self._counterpart(child, base)
            if not child.is_table:
                self._publish_drops(child, gone.id if gone else None)
            if gone and gone.id not in still_cloned and gone.id not in self._renamed:
                self._drop(child, gone)

    def finish(self) -> None:
        txn = self._txn
        for schema in self._leaving:
            if not items.children(txn, schema, limit=1):
                lifecycle.drop(txn, namespace.by_id(txn, schema))
        for item in self._named:
            if namespace.has_namesake(txn, item):
                raise Conflict(
                    f"{namespace.full_name(txn, item)} exists, and what would take its name is not its clone,"
                    " so nothing was published. Rename or drop one of them."
                )
            for parts, table in namespace.tables_in(txn, namespace.by_id(txn, item.id)):
                self.versions[".".join(parts)] = table.version

    def _counterpart(self, child: Item, base: ItemId | None) -> Item | None:
        """A clone that was made under another name, as a backup is, stands for nothing in the base."""
        link = child.base
        if link is None or link.spent_by or not (_was_renamed(child) or _has_its_first_name(child)):
            return None
        found = items.get(self._txn, link.item)
        return found if found and (found.parent == base or self._has_left(child, found.parent)) else None

    def _has_left(self, table: Item, base_schema: ItemId) -> bool:
        """Whether a table was moved, inside the database that is published, out of this schema's clone."""
        txn, top = self._txn, self._top
        left = (items.get(txn, stay.parent) for stay in table.stays if stay.parent != table.parent)
        return any(
            schema and schema.parent == top.id and schema.base and schema.base.item == base_schema
            for schema in left
        ) and any(schema.id == base_schema for schema in items.children(txn, _base_of(txn, top).id))

    def _rename(self, pairs: list[tuple[Item, Item]], parent: Item) -> None:
        """Give the base's tables the names that their clones have been given. They may have been swapped."""
        txn = self._txn
        for clone, base in pairs:
            assert clone.base is not None
            if base.id in self._paired:
                name = namespace.full_name(txn, base)
                raise Conflict(f"{name} has two clones here, so nothing was published. Drop one.")
            self._paired.add(base.id)
            if base.dropped is not None or (clone.name, base.parent) == (_name_then(clone.base), parent.id):
                continue
            if base.name not in (_name_then(clone.base), clone.name):
                raise Conflict(f"both sides have renamed {clone.base.name}, so nothing was published.")
            self._named.append(base := lifecycle.move(txn, base, parent, clone.name))
            name = namespace.full_name(txn, base)
            items.update(txn, clone, base=replace(clone.base, name=name))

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

    def _drop(self, clone: Item, base: Item) -> None:
        """The clone's copy was dropped, so the base's goes too, unless somebody has changed it."""
        txn = self._txn
        assert clone.base is not None
        # Once only: a later undrop of the base must not be undone by the next publish.
        lifecycle.set_spent(txn, clone.id, txn.seq)
        if base.dropped is not None or base.id in self._leaving:
            return
        if not clone.is_table:
            if items.children(txn, base.id, limit=1):
                self._leaving.append(base.id)
            else:
                lifecycle.drop(txn, base)
            return
        name = namespace.full_name(txn, base)
        if self._has_moved(base := history.capture(txn, base), clone.base):
            raise Conflict(
                f"{name} has changed, and its clone was dropped, so nothing was published."
                " Undrop the clone, or drop the base."
            )
        lifecycle.drop(txn, base)
        self.versions.setdefault(name, None)

    def _add(self, clone: Item, parent: Item) -> None:
        """Something that the cloned schema has gained."""
        txn = self._txn
        if not clone.is_table and (taken := items.child(txn, parent.id, clone.name)):
            if taken.id in self._leaving:
                self._leaving.remove(taken.id)
                items.update(txn, clone, base=Base(taken.id, namespace.full_name(txn, taken), 0, txn.now))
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
        self._named.append(added)
        name = namespace.full_name(txn, added)
        link = Base(added.id, name, added.version, txn.now, clone.version, added.version, added.version)
        clone = items.update(txn, clone, base=link)
        if clone.is_table:
            self._checks.admit(name, clone.metadata, None, clone.head)
        else:
            self.publish(clone, added)
