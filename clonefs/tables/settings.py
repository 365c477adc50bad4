"""Settings, properties and tags."""

from collections.abc import Container, Mapping
from datetime import datetime, timedelta

from msgspec.structs import replace

from clonefs.catalog import items
from clonefs.catalog.items import Item
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId
from clonefs.errors import AlreadyExists, InvalidInput, NotFound, Refused, TooLarge
from clonefs.tables import history, lifecycle, names, namespace, permissions, retention, selection, times
from clonefs.tables.names import Instant, Name, Tag, When
from clonefs.tables.selection import Source

#: `None` or an empty text takes a setting away.
Value = str | int | bool | timedelta | datetime | None

MAX_TEXT_BYTES = 64 * 1024
_RETENTION_PROPERTY = "delta.deletedfileretentionduration"
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def check_text(text: str, what: str) -> str:
    if (size := names.utf8_size(text, what)) > MAX_TEXT_BYTES:
        raise TooLarge(f"the {what} has {size} bytes; the limit is {MAX_TEXT_BYTES}.")
    return text


def applied(txn: Transaction, item: Item, settings: Mapping[str, Value]) -> Item:
    """The item with these settings, not saved."""
    for key, value in settings.items():
        item = _with_setting(txn, item, key, None if value == "" else value)
    return item


def apply(txn: Transaction, item: Item, settings: Mapping[str, Value]) -> Item:
    """Set all or none. A table's comment and properties are versioned, so changing them makes a version."""
    new = applied(txn, item, settings)
    if not item.depth and (new.expires or new.metadata != item.metadata):
        raise InvalidInput("the volume itself has only `retention`, `protected` and `owner`.")
    before = retention.of(txn, item)
    metadata = new.metadata
    if new.attributes != item.attributes:
        txn.touch(item.parent, (item.name,))
    saved = items.save(txn, item, retention.scheduled(txn, replace(new, metadata=item.metadata)))
    if saved.expires is not None and saved.expires != item.expires:
        namespace.require_unprotected(txn, saved, "set an expiry on")
    retention.reschedule(txn, saved, before)
    return set_metadata(txn, saved, metadata, "set")


def set_metadata(txn: Transaction, item: Item, metadata: Metadata, operation: str) -> Item:
    if metadata == item.metadata:
        return item
    if item.is_table:
        return history.replace_head(txn, item, item.head, metadata, operation)
    return items.update(txn, item, metadata=metadata)


def _with_setting(txn: Transaction, item: Item, key: str, value: Value) -> Item:
    text = None if value is None else check_text(str(value), f"value of {key[:40]}")
    span = value if isinstance(value, timedelta) else text
    unset = text is None or text.lower() in ("none", "never", "default")
    match key.lower():
        case "retention":
            if unset and not item.depth:
                return replace(item, retention=retention.DEFAULT)
            if text and text.lower() in ("none", "never"):
                raise InvalidInput(
                    f"retention={text} is ambiguous. Give a duration, or `default` for the parent's."
                )
            return replace(item, retention=None if unset or span is None else times.parse_duration(span))
        case "expires":
            expiry = value if isinstance(value, datetime) else span
            return replace(
                item, expires=None if unset or expiry is None else times.parse_expiry(expiry, txn.now)
            )
        case "protected":
            if (truth := _TRUTH.get((text or "false").lower())) is None:
                raise InvalidInput(f"protected is true or false, not {text!r}.")
            return replace(item, protected=truth)
        case "comment":
            return replace(item, metadata=replace(item.metadata, comment=text))
        case "owner":
            uid = permissions.user_id(text or "")
            claim = items.Claim(uid, txn.now) if item.is_table else None
            return replace(item, attributes=replace(item.attributes, uid=uid, owned=txn.now), claim=claim)
        case lowered:
            _check_property(key)
            properties = {name: known for name, known in item.metadata.properties.items() if name != key}
            if text is not None:
                properties[key] = text
            item = replace(item, metadata=replace(item.metadata, properties=properties))
            return _with_setting(txn, item, "retention", value) if lowered == _RETENTION_PROPERTY else item


def _check_property(key: str) -> None:
    from difflib import get_close_matches

    if not check_text(key, "property's name").strip():
        raise InvalidInput("a property needs a name, as in team=finance.")
    # Taken for a property, a mistyped `retention` or `protected` would silently guard nothing.
    if close := get_close_matches(
        key.strip().lower(), ("retention", "protected", "expires"), n=1, cutoff=0.85
    ):
        raise InvalidInput(
            f"{key!r} is too like the setting `{close[0]}` to be a property. Did you mean that?"
        )


def add_tag(txn: Transaction, top: Item, when: When, tag: str) -> int:
    """Tag a table's version, or a schema or database with all that it holds. Says how many tables."""
    names.check_tag(tag)
    selected = selection.select(txn, Name(namespace.parts_of(txn, top), when))
    _require_same_meaning(txn, selected, tag)
    for source in selected.everything():
        item = _row_of(txn, source)
        if source.version:
            value = source.version.number
        elif isinstance(when, Instant):
            value = when.time
        else:
            value = item.tags.get(when.tag, txn.now) if isinstance(when, Tag) else txn.now
        if item.is_table and item.tags.get(tag, value) != value:
            raise AlreadyExists(
                f"{source.name} already has the tag {tag}, on v{item.tags[tag]}. Remove that first, with"
                " --delete."
            )
        _set_tags(txn, item, item.tags | {tag: value})
    return len(selected.tables())


def _require_same_meaning(txn: Transaction, selected: Source, tag: str) -> None:
    """What is tagged again may gain tables, but not lose or rename one. No other's tag may change."""
    sources = selected.everything()
    growing = [source for source in sources if tag not in source.item.tags]
    again = [source for source in sources if tag in source.item.tags and not source.version]
    for source, before in zip(again, selection.with_tag(txn, (one.item for one in again), tag), strict=True):
        old, new = (
            {(table.name.removeprefix(top.name), table.item.id) for table in top.tables()}
            for top in (before, source)
        )
        if not old <= new:
            raise AlreadyExists(
                f"{source.name} already has the tag {tag}, on other tables. Remove that first, with --delete."
            )
        if old != new:
            growing.append(source)
    inside = {source.item.id for source in sources}
    for source in growing:
        if whole := _part_of(txn, _row_of(txn, source), tag, inside):
            raise AlreadyExists(
                f"to tag {source.name} would change {whole}@{tag}. Choose another tag, or delete that one."
            )


def _part_of(txn: Transaction, item: Item, tag: str, ignoring: Container[ItemId]) -> str | None:
    """The name of the highest schema or database whose tag covers the item."""
    for above in lifecycle.tagged_with(txn, item, tag):
        if above.id not in ignoring:
            return _part_of(txn, above, tag, ignoring) or namespace.full_name(txn, above)
    return None


def delete_tag(txn: Transaction, top: Item, tag: str) -> int:
    """From all that is below `top`, or was when it was tagged, unless another's tag of that name needs it."""
    below = {item.id: item for _, item in namespace.subtree(txn, top)}
    for source in selection.with_tag(txn, [one for one in below.values() if not one.is_table], tag):
        below |= {one.item.id: _row_of(txn, one) for one in source.everything() if one.item.id not in below}
    tagged = sorted((item for item in below.values() if tag in item.tags), key=lambda item: item.depth)
    if not tagged:
        name = namespace.full_name(txn, top)
        raise NotFound(f"{name} has no tag {tag}. See `clonefs log {name}`.")
    going: dict[ItemId, Item] = {}
    for item in tagged:
        if not _part_of(txn, item, tag, going):
            going[item.id] = item
    if not going or (tag in top.tags and top.id not in going):
        whole = _part_of(txn, tagged[0], tag, going)
        raise Refused(
            f"{namespace.full_name(txn, tagged[0])} has the tag {tag} as part of {whole}@{tag}. Delete it"
            f" there, with `clonefs tag {whole} {tag} --delete`."
        )
    for item in going.values():
        _set_tags(txn, item, {name: value for name, value in item.tags.items() if name != tag})
    return sum(item.is_table for item in going.values())


def _row_of(txn: Transaction, source: Source) -> Item:
    """A source's own item bears its name of the past."""
    item = items.get(txn, source.item.id)
    assert item is not None
    return item


def _set_tags(txn: Transaction, item: Item, tags: dict[str, int]) -> None:
    item = items.save(txn, item, retention.scheduled(txn, replace(item, tags=tags)))
    if item.is_table:
        retention.reschedule(txn, item)
