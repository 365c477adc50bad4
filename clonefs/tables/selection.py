"""What a name means at one instant: a table's version, or one of each table in a schema or database."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import items, versions
from clonefs.catalog.entry import Attributes
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId
from clonefs.catalog.versions import Version
from clonefs.errors import InvalidInput, NotFound
from clonefs.tables import history, lifecycle, namespace, retention
from clonefs.tables.names import LEVELS, Instant, Name, Number, Tag, When
from clonefs.tables.times import format_instant


class Source(Struct, frozen=True):
    """Something to clone or restore, with all that a clone takes from it."""

    name: str
    item: Item
    #: A table's.
    version: Version | None = None
    children: tuple["Source", ...] = ()
    #: The directories above it, which a reader also had to pass.
    gates: tuple[Attributes, ...] = ()
    #: It lies in another volume, where its ids mean something else.
    elsewhere: bool = False

    def everything(self) -> list["Source"]:
        """Itself and all below it, parents first."""
        return [self, *(one for child in self.children for one in child.everything())]

    def from_elsewhere(self) -> "Source":
        return replace(self, elsewhere=True, children=tuple(one.from_elsewhere() for one in self.children))

    def tables(self) -> list["Source"]:
        return [self] if self.version else [table for child in self.children for table in child.tables()]


def select(txn: Transaction, name: Name) -> Source:
    """What `name` means at this instant. Heads that no version holds become versions."""
    if not name.parts:
        raise InvalidInput("the volume itself has no versions. Name a database, schema or table.")
    for table in concerned(txn, name):
        if history.needs_capture(table, name.when):
            history.capture(txn, table)
    return look(txn, name)


def concerned(snap: Snapshot, name: Name) -> list[Item]:
    """The live tables whose heads `name` may mean."""
    top = namespace.find(snap, name.parts)
    tables = {table.id: table for _, table in namespace.tables_in(snap, top)}
    if isinstance(name.when, Instant):
        if name.when.time > snap.now:
            return []
        # One that has been renamed, or whose schema has, may have been there at that time.
        for table in () if top.is_table else items.unsettled(snap):
            if any(link.stays for link in namespace.lineage(snap, table)):
                tables[table.id] = table
    return list(tables.values())


def look(snap: Snapshot, name: Name) -> Source:
    """As `select`, once the heads that are `concerned` are versions."""
    item = namespace.find(snap, name.parts)
    if not item.is_table and isinstance(name.when, Number):
        raise InvalidInput(
            f"{name} is a {LEVELS[item.depth]}, which has no version numbers. Use an instant or a tag."
        )
    source = _Selection(snap, name.when).of(".".join(name.parts), item)
    if name.parts and name.when is not None and not source.tables():
        match name.when:
            case Instant(time):
                lack = f"had no table as of {format_instant(time)}"
            case Tag(tag):
                lack = f"has no table with the tag {tag}"
            case _:
                lack = "has no table with a whole version"
        raise NotFound(f"{source.name} {lack}. See `clonefs log {source.name}`.")
    return replace(source, gates=_gates(snap, item))


def with_tag(snap: Snapshot, containers: Iterable[Item], tag: str) -> list[Source]:
    """What the tag of each schema or database stands for, which may be nothing."""
    selection = _Selection(snap, Tag(tag))
    return [selection.of(namespace.full_name(snap, container), container) for container in containers]


def tables_once_in(snap: Snapshot, containers: list[Item]) -> set[ItemId]:
    """Those that these schemas and databases show at a tag, or as of an instant before a move."""
    rows, tops = {item.id: item for item in items.everything(snap)}, {one.id for one in containers}

    def was_inside(item: Item | None, instant: int) -> bool:
        place = lifecycle.place_at(item, instant) if item and item.depth else None
        return place is not None and (place[0] in tops or was_inside(rows.get(place[0]), instant))

    found = {
        table.item.id
        for tag in {tag for container in containers for tag in container.tags}
        for source in with_tag(snap, (one for one in containers if tag in one.tags), tag)
        for table in source.tables()
    }
    for table in (item for item in rows.values() if item.is_table and tops):
        schemas = filter(None, map(rows.get, {table.parent, *(stay.parent for stay in table.stays)}))
        ends = {stay.until for one in (table, *schemas) for stay in one.stays} | {table.dropped or 0}
        if any(was_inside(table, end - 1) and end + retention.of(snap, table) > snap.now for end in ends):
            found.add(table.id)
    return found


def _gates(snap: Snapshot, item: Item) -> tuple[Attributes, ...]:
    return tuple(parent.attributes for parent in namespace.lineage(snap, item)[1:])


class _Selection:
    """At an instant or a tag of its own, a container holds what it held then, under the names of then."""

    def __init__(self, snap: Snapshot, when: When) -> None:
        self._snap, self._when = snap, when
        self._held_then = cache(partial(_held_at, snap))

    def of(self, name: str, item: Item) -> Source:
        if item.is_table:
            return Source(name, item, history.resolve(self._snap, item, self._when or Number(item.version)))
        children = []
        for key, member in sorted(self._members(item).items()):
            child = self.of(f"{name}.{key}" if name else key, member)
            # Whoever is shut out of the place that it has moved to is shut out of its history too.
            gates = () if member.parent == item.id else _gates(self._snap, member)
            children.append(replace(child, item=replace(child.item, name=key), gates=gates))
        return Source(name, item, None, tuple(children))

    def _members(self, container: Item) -> dict[str, Item]:
        snap, when = self._snap, self._when
        if isinstance(when, Instant):
            held = self._held_then(when.time).get(container.id, {})
            return {
                key: one for key, one in held.items() if not one.is_table or _had_version(snap, one, when)
            }
        if isinstance(when, Tag) and when.tag in container.tags:
            held = self._held_then(container.tags[when.tag]).get(container.id, {})
            return {key: one for key, one in held.items() if when.tag in one.tags}
        return {
            child.name: child
            for child in items.children(snap, container.id)
            if not child.is_table
            or when is None
            or (when.tag in child.tags if isinstance(when, Tag) else child.whole_version)
        }


def _held_at(snap: Snapshot, instant: int) -> dict[ItemId, dict[str, Item]]:
    """Every item by its parent and name of that time. It may have moved to anywhere since."""
    held: defaultdict[ItemId, dict[str, Item]] = defaultdict(dict)
    # The last to arrive has the name: one that was removed and made again was absent meanwhile.
    for item in sorted(
        items.everything(snap), key=lambda item: (_has_undated_move(item), lifecycle.arrival(item, instant))
    ):
        if item.depth and (place := lifecycle.place_at(item, instant)):
            parent, name = place
            if item.moved and _has_undated_move(item) and name in held[parent]:
                parent, name = item.moved.parent, item.moved.name
            held[parent][name] = item
    return held


def _has_undated_move(item: Item) -> bool:
    """A volume of 0.1.0 may have them. That another had the name shows that the move came later."""
    return item.moved is not None and not item.stays


def _had_version(snap: Snapshot, table: Item, when: Instant) -> bool:
    """False only if it had no whole version yet. One that retention has lost is an error, later."""
    if when.time < snap.now - retention.of(snap, table):
        return True
    return versions.whole_at(snap, table.id, when.time, table.version) is not None
