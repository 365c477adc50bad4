"""Clones of tables, schemas and databases. Each table costs one pointer."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import items
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import Base, Claim, Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId
from clonefs.catalog.versions import Version
from clonefs.errors import Refused, WrongLevel
from clonefs.tables import history, lifecycle, namespace, permissions, retention, settings, times
from clonefs.tables.names import LEVELS
from clonefs.tables.selection import Source
from clonefs.tables.settings import Value


class Options(Struct, frozen=True):
    replace: bool = False
    read_only: bool = False
    expires: str | datetime | timedelta | None = None
    owner: int | None = None
    operation: str = "clone"
    #: As `set` takes them. A table's first version has them already.
    settings: Mapping[str, Value] = {}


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
    given = _with_settings(txn, source, options)
    item = _create(txn, given, namespace.make_parents(txn, parts), parts[-1], existing, options)
    if given != source and item.base:
        # No version of the base equals it, and `publish` must not take these settings for changes.
        item = items.update(txn, item, base=replace(item.base, twin=None))
    if options.settings:
        item = settings.apply(txn, item, options.settings)
    if options.expires is not None:
        namespace.require_unprotected(txn, item, "set an expiry on")
        expires = times.parse_expiry(options.expires, txn.now)
        item = items.save(txn, item, retention.scheduled(txn, replace(item, expires=expires)))
    return item


def _with_settings(txn: Transaction, source: Source, options: Options) -> Source:
    if not options.settings or source.version is None:
        return source
    item = settings.applied(txn, replace(source.item, metadata=source.version.metadata), options.settings)
    return replace(source, version=replace(source.version, metadata=item.metadata))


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
    earlier = source.item.base
    family = (earlier.family or earlier.item) if earlier and earlier.item != items.ROOT else ItemId(0)
    link = (item.version + 1, number, number)
    base: Base | None = Base(source.item.id, source.name, number, txn.now, *link, family)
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
    # A fresh clone has no changes, so what was dropped from the old one is not to be published.
    for _, old in namespace.subtree(txn, clone, dropped=True) if exists else ():
        if old.dropped is not None and old.base and not old.base.spent_by:
            lifecycle.set_spent(txn, old.id, txn.seq)
    return clone
