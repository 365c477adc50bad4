"""Clones of tables, schemas and databases. Each table costs one pointer."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import items, versions
from clonefs.catalog.entry import Attributes, Parts
from clonefs.catalog.items import Base, Claim, Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.versions import Version
from clonefs.errors import InvalidInput, NotFound, Refused, WrongLevel
from clonefs.tables import history, lifecycle, namespace, permissions, retention, times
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


class Options(Struct, frozen=True):
    replace: bool = False
    read_only: bool = False
    expires: str | datetime | timedelta | None = None
    owner: int | None = None
    operation: str = "clone"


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
    members = {child.name: child for child in members_at(txn, item, when)}
    return Source(
        name, item, None, tuple(_select(txn, f"{name}.{key}", child, when) for key, child in members.items())
    )


def members_at(txn: Transaction, container: Item, when: When) -> list[Item]:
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


def require_portable(source: Source) -> None:
    for table in source.tables():
        if table.version and table.version.totals.table_format == "Iceberg":
            raise Refused(
                f"cannot clone {table.name}: it is an Iceberg table, whose metadata holds absolute paths, so"
                " the clone would write into its base and could delete its files. Use Iceberg's own branches."
            )


def with_versions(source: Source, copies: Mapping[int, Version]) -> Source:
    """The same source with other trees, by the id of the version that each stands for."""
    version = copies[source.version.id] if source.version else None
    return replace(
        source, version=version, children=tuple(with_versions(child, copies) for child in source.children)
    )


def check_destination(
    snap: Snapshot, source_name: str, depth: int, parts: Parts, options: Options
) -> Item | None:
    """The item that would be replaced, if that is allowed."""
    if len(parts) != depth:
        raise WrongLevel(
            f"{source_name} is a {LEVELS[depth]}, so its clone needs a name like"
            f" {'.'.join(LEVELS[1 : depth + 1])}, not {'.'.join(parts)!r}."
        )
    if existing := namespace.search(snap, parts):
        if not options.replace:
            parent = namespace.by_id(snap, existing.parent)
            namespace.require_free(snap, parent, existing.name, "Choose another name, or add --replace.")
        namespace.require_unprotected(snap, existing, "replace")
    return existing


def create(txn: Transaction, source: Source, parts: Parts, options: Options) -> Item:
    """Make `parts` share everything of `source`."""
    require_portable(source)
    existing = check_destination(txn, source.name, source.item.depth, parts, options)
    item = _create(txn, source, namespace.make_parents(txn, parts), parts[-1], existing, options)
    if options.expires is not None:
        expires = times.parse_expiry(options.expires, txn.now)
        item = items.save(txn, item, retention.scheduled(txn, replace(item, expires=expires)))
    return item


def _create(
    txn: Transaction, source: Source, parent: Item, name: str, existing: Item | None, options: Options
) -> Item:
    owner = txn.actor.uid if options.owner is None else options.owner
    attributes = permissions.narrowed(source.item.attributes, owner, source.gates, bits=permissions.SEARCH)
    if existing:
        if existing.protected:
            namespace.require_unprotected(txn, existing, "replace")
        item = history.capture(txn, existing) if existing.is_table else existing
        attributes = permissions.narrowed(item.attributes, owner, [attributes])
        item = namespace.set_attributes(txn, item, replace(attributes, owned=txn.now))
    else:
        item = namespace.new_item(txn, parent, name, replace(attributes, owned=txn.now, ctime=txn.now))
        item = replace(item, retention=source.item.retention)
    if source.version is None:
        return _create_container(txn, source, item, existing is not None, options)
    version = source.version
    number = version.number
    base: Base | None = Base(source.item.id, source.name, number, txn.now, item.version + 1, number, number)
    if source.elsewhere:
        base = Base(items.ROOT, source.name, version.number, txn.now)
    elif item.id == source.item.id:
        base = item.base
    clone = replace(item, base=base, claim=Claim(owner, txn.now), read_only=options.read_only)
    message = f"from {source.name}@v{version.number}"
    if existing:
        clone = items.save(txn, item, clone)
        return history.replace_head(txn, clone, version.root, version.metadata, options.operation, message)
    clone = replace(clone, head=version.root, totals=version.totals, metadata=version.metadata)
    return history.begin(txn, clone, options.operation, message)


def _create_container(txn: Transaction, source: Source, item: Item, exists: bool, options: Options) -> Item:
    base = Base(items.ROOT if source.elsewhere else source.item.id, source.name, 0, txn.now)
    clone = replace(item, base=item.base if item.id == base.item else base, metadata=source.item.metadata)
    clone = items.save(txn, item if exists else None, clone)
    present = {child.name: child for child in items.children(txn, item.id)} if exists else {}
    for child in source.children:
        _create(txn, child, clone, child.item.name, present.pop(child.item.name, None), options)
    for surplus in present.values():
        lifecycle.drop(txn, surplus, recursive=True)
    return clone
