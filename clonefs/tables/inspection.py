"""Reports on tables: `ls`, `describe`, `files`, `log` and `diff`."""

from collections.abc import Callable, Iterator
from functools import cache

from msgspec.structs import replace

from clonefs.catalog import items, tree, versions
from clonefs.catalog.entry import Parts, is_data_file
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.tree import Difference
from clonefs.catalog.values import ItemId, NodeId
from clonefs.catalog.versions import Version
from clonefs.errors import InvalidInput, NotFound
from clonefs.tables import history, namespace, permissions, reading, retention, selection
from clonefs.tables.engine import Engine
from clonefs.tables.names import Name
from clonefs.tables.reading import State
from clonefs.tables.reports import (
    Column,
    ColumnChange,
    Description,
    Diff,
    FileReport,
    ItemKind,
    Listing,
    Origin,
    VersionReport,
)
from clonefs.tables.times import SECOND, to_datetime


def kind_of(item: Item) -> ItemKind:
    if not item.is_table:
        return ("volume", "database", "schema")[item.depth]
    if item.read_only:
        return "snapshot"
    return "clone" if item.base else "table"


def _origins(snap: Snapshot) -> Callable[[Item], Origin | None]:
    """A base goes by its name of today, as the one that it was cloned under may be another table's now."""

    @cache
    def parts_of(item_id: ItemId) -> Parts:
        item = items.get(snap, item_id)
        return (*parts_of(item.parent), item.name) if item and item.depth else ()

    def origin(item: Item) -> Origin | None:
        if (link := item.base) is None:
            return None
        name = ".".join(parts_of(link.item))
        if name != link.name and (not name or namespace.has_base_elsewhere(snap, item)):
            name = link.name
        return Origin(name, link.version, to_datetime(link.time))

    return origin


def _tables(snap: Snapshot, name: Name) -> list[tuple[str, Item]]:
    """Those under a name, each with the totals and the number of the version that it means."""
    if name.when is None:
        return [
            (".".join(parts), item)
            for parts, item in namespace.tables_in(snap, namespace.find(snap, name.parts))
        ]
    return [(one.name, _showing(one.item, one.version)) for one in selection.look(snap, name).tables()]


def _showing(table: Item, version: Version | None) -> Item:
    return replace(table, totals=version.totals, version=version.number) if version else table


def _dropped_tables(snap: Snapshot, parts: Parts) -> list[tuple[str, Item]]:
    return [
        (".".join(name), _showing(item, versions.get(snap, item.id, item.whole_version or item.version)))
        for name, item in namespace.tables_in(snap, namespace.find(snap, ()), dropped=True)
        if name[: len(parts)] == parts and retention.can_return(snap, item)
    ]


def list_tables(snap: Snapshot, name: Name, *, dropped: bool) -> list[Listing]:
    """The tables under a name, or the dropped ones that can still be brought back."""
    if dropped and name.when is not None:
        raise InvalidInput("--dropped lists what can be brought back now. Leave out the @… or --as-of.")
    tables = _dropped_tables(snap, name.parts) if dropped else _tables(snap, name)
    names = {item.id: shown for shown, item in tables}
    origin = _origins(snap)
    return [
        Listing(
            shown,
            kind_of(item),
            origin(item),
            item.totals.files,
            item.totals.bytes,
            item.totals.rows,
            item.version,
            None if item.dropped is None else to_datetime(item.dropped),
            names.get(item.base.item) if item.base else None,
        )
        for shown, item in tables
    ]


def _columns(snap: Snapshot, state: State) -> list[Column]:
    from clonefs.tables.rows.columns import table_schema

    metadata = state.metadata
    required = {name for rule in metadata.constraints if rule.kind == "not_null" for name in rule.columns}
    return [
        Column(
            field.name,
            str(field.type),
            field.nullable and field.name not in required,
            metadata.column_comments.get(field.name),
        )
        for field in table_schema(snap, state.totals, metadata)
    ]


def describe(snap: Snapshot, name: Name) -> Description:
    from clonefs.tables.rows.columns import partition_columns

    if len(name.parts) == items.TABLE_DEPTH:
        state = reading.state_of(snap, name)
    else:
        container = namespace.find(snap, name.parts)
        state = State(name, container, None, container.totals, container.metadata)
    item, metadata = state.item, state.metadata
    parts = [state.totals] if item.is_table else [table.totals for _, table in _tables(snap, name)]
    rows = [totals.rows for totals in parts]
    return Description(
        name=".".join(name.parts),
        kind=kind_of(item),
        version=state.version.number if state.version else item.version,
        changed=state.version is None and item.is_dirty,
        files=sum(totals.files for totals in parts),
        bytes=sum(totals.bytes for totals in parts),
        foreign_bytes=sum(totals.foreign_bytes for totals in parts),
        rows=None if None in rows else sum(filter(None, rows)),
        format=state.totals.table_format or "Parquet",
        base=_origins(snap)(item),
        columns=_columns(snap, state),
        partition_columns=list(partition_columns(state.totals, metadata)),
        constraints=list(metadata.constraints),
        properties=metadata.properties,
        comment=metadata.comment,
        retention_seconds=retention.of(snap, item) // SECOND,
        owner=permissions.user_name(item.attributes.uid),
        protected=namespace.protector(snap, item) is not None,
        created=to_datetime(item.created),
        expires=None if item.expires is None else to_datetime(item.expires),
        tags=item.tags if item.is_table else dict.fromkeys(item.tags, 0),
    )


def files(engine: Engine, snap: Snapshot, name: Name) -> list[FileReport]:
    state = reading.state_of(snap, name)
    entries = ((path, entry) for path, entry in tree.walk(snap, state.root) if not entry.is_directory)
    reports = []
    for file in reading.with_objects(snap, entries):
        data = is_data_file(file.path, file.entry)
        url = engine.url_of(file.stored) if file.stored else None
        reports.append(
            FileReport("/".join(file.path), file.entry.size, file.entry.rows if data else None, url, data)
        )
    return reports


def version_report(table: str, item: Item, version: Version) -> VersionReport:
    return VersionReport(
        table,
        version.number,
        to_datetime(version.time),
        version.kind,
        version.operation,
        version.message,
        version.author,
        version.transaction,
        version.totals.files,
        version.totals.bytes,
        version.totals.rows,
        sorted(tag for tag, number in item.tags.items() if number == version.number),
    )


def log(snap: Snapshot, name: Name, limit: int | None) -> list[VersionReport]:
    """Retained versions, newest first; with `@…`, from that one back."""
    reports = []
    missing = None
    for parts, item in namespace.tables_in(snap, namespace.find(snap, name.parts)):
        try:
            newest = item.version if name.when is None else history.resolve(snap, item, name.when).number
        except NotFound as error:
            missing = error
            continue
        found = versions.retained(snap, item.id, newest, limit)
        reports += [version_report(".".join(parts), item, version) for version in found]
    if missing and not reports:
        raise missing
    return sorted(reports, key=lambda report: (report.time, report.version), reverse=True)[:limit]


def file_changes(snap: Snapshot, old: NodeId | None, new: NodeId | None) -> Iterator[Difference]:
    """The files that were added, removed, or given other bytes."""
    for change in tree.diff(snap, old, new):
        before, after = (
            entry if entry and not entry.is_directory else None for entry in (change.old, change.new)
        )
        if not (before.has_content_of(after) if before and after else before is after):
            yield Difference(change.path, before, after)


def diff(snap: Snapshot, first: Name, second: Name) -> Diff:
    before, after = reading.state_of(snap, first), reading.state_of(snap, second)
    added: list[str] = []
    removed: list[str] = []
    changed: list[str] = []
    for change in file_changes(snap, before.root, after.root):
        (added if change.old is None else removed if change.new is None else changed).append(
            "/".join(change.path)
        )
    return Diff(
        added, removed, changed, before.totals.rows, after.totals.rows, _column_changes(snap, before, after)
    )


def _column_changes(snap: Snapshot, before: State, after: State) -> list[ColumnChange]:
    origins = {
        (s.totals.schemas, s.totals.partition_keys, s.metadata.declared_schema) for s in (before, after)
    }
    if len(origins) == 1:
        return []
    old, new = ({column.name: column.type for column in _columns(snap, state)} for state in (before, after))
    return [
        ColumnChange(name, old.get(name), new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]
