"""When a head becomes a version, and which version a name means."""

from msgspec.structs import replace

from clonefs.catalog import btree, items, leases, nodes, tree, versions
from clonefs.catalog.entry import Totals, is_scratch
from clonefs.catalog.items import SEVERAL_WRITERS, Item, Unfinished
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import SHARED, Actor, Snapshot, Transaction
from clonefs.catalog.values import Format, NodeId
from clonefs.catalog.versions import Kind, Version
from clonefs.errors import InvalidInput, NotFound
from clonefs.tables import names, namespace, retention
from clonefs.tables.names import Instant, Number, Tag, When
from clonefs.tables.times import SECOND, format_duration, format_instant

QUIET = 5 * SECOND
#: A table that is written without a pause still gets a version this often.
BUSY = 300 * SECOND

WHY_UNFINISHED: dict[Unfinished, str] = {
    "open": "a file is open for writing",
    "scratch": "a job has left files in its scratch directory",
    "footerless": "a Parquet file has no footer",
    "emptied": "it has lost its last data file",
}


def changed(txn: Transaction, item: Item, head: NodeId | None, *, wrote: bool) -> Item:
    """The item after a file operation, not saved yet. `wrote` is false for a removal or a change of mode."""
    writer = item.writer
    if wrote:
        alone = txn.actor.process and writer in (0, txn.actor.process)
        writer = txn.actor.process if alone else SEVERAL_WRITERS
    return replace(
        item,
        head=head,
        totals=_totals(txn, head),
        first_change=item.first_change or txn.now,
        last_change=txn.now,
        writer=writer,
    )


def _totals(txn: Transaction, head: NodeId | None) -> Totals:
    # A directory that is moved or shared brings paths that nobody has looked at.
    names.check_depth((totals := btree.totals(txn, head)).depth)
    return totals


def holds_work_of_others(item: Item, process: int) -> bool:
    """Whether a version is needed before `process` removes or overwrites a file that it did not write."""
    return item.writer not in (0, process)


def commit(txn: Transaction, item: Item, operation: str, message: str = "") -> Item:
    """Make the head a whole version, however it looks."""
    nodes.seal(txn, item.head)
    return _add_version(txn, item, item, "commit", operation, message, txn.now)


def replace_head(
    txn: Transaction, item: Item, head: NodeId | None, metadata: Metadata, operation: str, message: str = ""
) -> Item:
    """Give a table other files or metadata as one version. What it had stays a version too."""
    if item.version or item.head is not None:
        item = capture(txn, item)
    nodes.seal(txn, head)
    if head != item.head:
        txn.touch(item.id)
    attributes = replace(item.attributes, mtime=txn.now, ctime=txn.now)
    new = replace(item, head=head, totals=_totals(txn, head), metadata=metadata, attributes=attributes)
    return _add_version(txn, item, new, "commit", operation, message, txn.now)


def begin(txn: Transaction, item: Item, operation: str, message: str = "") -> Item:
    """Save a new table, whose head is sealed, with its first version."""
    return _add_version(txn, None, item, "commit", operation, message, txn.now)


def capture(txn: Transaction, item: Item) -> Item:
    """See to it that the head is a version: `auto`, or `partial` if it looks unfinished."""
    if txn.view != SHARED or not (item.is_dirty or item.unfinished):
        return item
    unfinished = _why_unfinished(txn, item)
    if not item.is_dirty and unfinished:
        if unfinished == item.unfinished:
            return item
        return items.save(txn, item, retention.scheduled(txn, replace(item, unfinished=unfinished)))
    nodes.seal(txn, item.head)
    # The head has been as it is since its last change, and time travel should find it so.
    time = item.last_change or txn.now
    kind: Kind = "partial" if unfinished else "auto"
    return _add_version(txn, item, replace(item, unfinished=unfinished), kind, "write", "", time)


def ripe_tables(snap: Snapshot, actor: Actor) -> list[Item]:
    """The tables that a mount should `capture` now."""
    tables = items.unsettled(snap)
    being_written = leases.pinned(snap, actor, [table.id for table in tables])
    return [table for table in tables if is_ripe(snap, table, being_written=table.id in being_written)]


def is_ripe(snap: Snapshot, item: Item, *, being_written: bool) -> bool:
    if item.last_change is None or item.first_change is None:
        return item.unfinished == "open" and not being_written
    if snap.now - item.last_change >= QUIET and not being_written:
        return True
    # Not for removals alone: halfway through a long `rm -r` is no state to return to.
    return snap.now - item.first_change >= BUSY and (being_written or item.writer != 0)


def _why_unfinished(txn: Transaction, item: Item) -> Unfinished | None:
    if leases.is_pinned(txn, item.id):
        return "open"
    if not item.totals.unfinished and item.totals.data_files:
        return None
    whole = versions.get(txn, item.id, item.whole_version)
    if item.totals.unfinished:
        for change in tree.diff(txn, whole.root if whole else None, item.head):
            if change.new is None or change.new.is_directory:
                continue
            if change.old is None or not change.new.has_content_of(change.old):
                if any(map(is_scratch, change.path[:-1])):
                    return "scratch"
                if change.new.format is Format.FOOTERLESS:
                    return "footerless"
    lost_data = whole and whole.totals.data_files and not item.totals.data_files
    if lost_data or (whole and whole.totals.files and not item.totals.files):
        newest = versions.get(txn, item.id, item.version)
        since = item.last_change or (newest.time if newest else 0)
        if txn.now - since < retention.EMPTY_UNTIL_WHOLE:
            return "emptied"
    return None


def _add_version(
    txn: Transaction, old: Item | None, item: Item, kind: Kind, operation: str, message: str, time: int
) -> Item:
    number = item.version + 1
    whole = kind != "partial"
    if whole:
        retention.end_versions(txn, item, {item.version, item.whole_version})
    else:
        retention.end_versions(txn, item, {item.version} - {item.whole_version})
    author = txn.actor.author
    content = (item.head, item.totals, item.metadata)
    versions.add(
        txn, Version(txn.new_id(), item.id, number, time, kind, operation, message, author, txn.seq, *content)
    )
    new = replace(
        item,
        version=number,
        whole_version=number if whole else item.whole_version,
        unfinished=None if whole else item.unfinished,
        first_change=None,
        last_change=None,
        writer=0,
    )
    return items.save(txn, old, retention.scheduled(txn, new))


def needs_capture(item: Item, when: When) -> bool:
    """Whether the head is what `when` means, though no version holds it yet."""
    if isinstance(when, Instant):
        return item.last_change is not None and item.last_change <= when.time
    return when is None


def resolve(snap: Snapshot, item: Item, when: When) -> Version:
    match when:
        case Instant(time):
            return _as_of(snap, item, time)
        case Number(number):
            pass
        case Tag(tag):
            if tag not in item.tags:
                name = namespace.full_name(snap, item)
                raise NotFound(f"{name} has no tag {tag}. See `clonefs log {name}`.")
            number = item.tags[tag]
        case _:
            number = item.whole_version
    version = versions.get(snap, item.id, number) if number <= item.version else None
    if version and (version.expires is None or version.expires > snap.now):
        return version
    name = namespace.full_name(snap, item)
    if when == "latest":
        raise NotFound(f"{name} has no whole version yet. `clonefs commit {name}` makes one.")
    if 0 < number <= item.version and (oldest := versions.oldest_retained(snap, item.id)):
        raise NotFound(
            f"v{number} of {name} is no longer kept: its retention is"
            f" {format_duration(retention.of(snap, item))}, and the oldest is v{oldest.number}"
            f" ({format_instant(oldest.time)}). See `clonefs log {name}`."
        )
    raise NotFound(f"{name} has no version v{number}. See `clonefs log {name}`.")


def _as_of(snap: Snapshot, item: Item, instant: int) -> Version:
    if instant > snap.now:
        raise InvalidInput(
            f"{format_instant(instant)} is in the future: it is now {format_instant(snap.now)}."
            " An instant is UTC unless it has an offset."
        )
    kept = retention.of(snap, item)
    earliest = snap.now - kept
    if instant >= earliest and (version := _current_at(snap, item, instant)):
        return version
    name = namespace.full_name(snap, item)
    problem = (
        f"{name} has no version as of {format_instant(instant)}: its retention is {format_duration(kept)}"
    )
    start = max(instant, earliest)
    if oldest := _current_at(snap, item, start) or versions.whole_after(snap, item.id, start):
        problem += (
            f", and the oldest instant there is {format_instant(max(start, oldest.time))} (v{oldest.number})"
        )
    raise NotFound(f"{problem}. See `clonefs log {name}`.")


def _current_at(snap: Snapshot, item: Item, instant: int) -> Version | None:
    version = versions.whole_at(snap, item.id, instant, item.version)
    # After a purge, or once retention has been raised, the one that was current then may be gone.
    return version if version and (version.ended is None or instant < version.ended) else None
