"""What a name means at one instant: a table's version, or one of each table in a schema or database."""

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import items, versions
from clonefs.catalog.entry import Attributes
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.versions import Version
from clonefs.errors import InvalidInput, NotFound
from clonefs.tables import history, namespace, retention
from clonefs.tables.names import LEVELS, Instant, Name, Number, Tag, When


class Source(Struct, frozen=True):
    """Something to clone, with all that a clone takes from it."""

    name: str
    item: Item
    #: A table's.
    version: Version | None = None
    children: tuple["Source", ...] = ()
    #: The directories above it, which a reader also had to pass.
    gates: tuple[Attributes, ...] = ()
    #: It lies in another volume, where its ids mean something else.
    elsewhere: bool = False

    def tables(self) -> list["Source"]:
        return [self] if self.version else [table for child in self.children for table in child.tables()]


def select(txn: Transaction, name: Name) -> Source:
    """What `name` means at this instant. Heads that no version holds become versions."""
    if not name.parts:
        raise InvalidInput("the volume itself cannot be cloned. Name a database, schema or table.")
    item = namespace.find(txn, name.parts)
    if not item.is_table and isinstance(name.when, Number):
        raise InvalidInput(
            f"{name} is a {LEVELS[item.depth]}, which has no version numbers. Use an instant or a tag."
        )
    source = _select(txn, ".".join(name.parts), item, name.when)
    if name.when is not None and not source.tables():
        raise NotFound(f"no table of {name} has such a version. See `clonefs log {source.name}`.")
    return replace(source, gates=tuple(parent.attributes for parent in namespace.lineage(txn, item)[1:]))


def _select(txn: Transaction, name: str, item: Item, when: When) -> Source:
    if item.is_table:
        return Source(name, *history.pick(txn, item, when))
    children = []
    for key, member in _by_name(item, _members_at(txn, item, when)).items():
        child = _select(txn, f"{name}.{key}", member, when)
        children.append(replace(child, item=replace(child.item, name=key)))
    return Source(name, item, None, tuple(children))


def _by_name(container: Item, members: list[Item]) -> dict[str, Item]:
    """If one was dropped and another renamed into its place since, both get the names that they had."""
    named: dict[str, Item] = {}
    later = []
    for member in sorted(members, key=lambda member: (member.name, member.dropped is None, member.dropped)):
        if named.setdefault(member.name, member) is not member:
            later.append(member)
    for member in later:
        if member.moved and member.moved.parent == container.id:
            named.setdefault(member.moved.name, member)
    return named


def _members_at(txn: Transaction, container: Item, when: When) -> list[Item]:
    """The children that have a state at `when`: for an instant, also those dropped since."""
    if isinstance(when, Instant):
        alive = [
            child
            for child in items.children_ever(txn, container.id)
            if child.created <= when.time < (child.dropped or txn.now + 1)
        ]
        return [child for child in alive if not child.is_table or _had_version(txn, child, when)]
    children = items.children(txn, container.id)
    if isinstance(when, Tag):
        return [child for child in children if not child.is_table or when.tag in child.tags]
    return [child for child in children if not child.is_table or when is None or child.whole_version]


def _had_version(snap: Snapshot, table: Item, when: Instant) -> bool:
    """False only if it had no whole version yet. One that retention has lost is an error, later."""
    if history.needs_capture(table, when) or when.time < snap.now - retention.of(snap, table):
        return True
    return versions.whole_at(snap, table.id, when.time, table.version) is not None
