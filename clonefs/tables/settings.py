"""Settings, properties and tags."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from msgspec.structs import replace

from clonefs.catalog import items
from clonefs.catalog.items import Item
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Transaction
from clonefs.errors import AlreadyExists, InvalidInput, NotFound, TooLarge
from clonefs.tables import history, names, namespace, permissions, retention, selection, times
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


def _require_same_meaning(txn: Transaction, source: Source, tag: str) -> None:
    """A schema or database that has the tag may gain tables under it, but not lose or rename one."""
    if source.version or tag not in source.item.tags:
        for child in source.children:
            _require_same_meaning(txn, child, tag)
        return
    old, new = (
        {(table.name.removeprefix(top.name), table.item.id) for table in top.tables()}
        for top in (selection.with_tag(txn, _row_of(txn, source), tag), source)
    )
    if not old <= new:
        raise AlreadyExists(
            f"{source.name} already has the tag {tag}, on other tables. Remove that first, with --delete."
        )


def delete_tag(txn: Transaction, top: Item, tag: str) -> int:
    below = [item for _, item in namespace.subtree(txn, top)]
    if not top.is_table:
        below += (_row_of(txn, source) for source in selection.with_tag(txn, top, tag).everything())
    tagged = {item.id: item for item in below if tag in item.tags}
    if not tagged:
        name = namespace.full_name(txn, top)
        raise NotFound(f"{name} has no tag {tag}. See `clonefs log {name}`.")
    for item in tagged.values():
        _set_tags(txn, item, {name: value for name, value in item.tags.items() if name != tag})
    return sum(item.is_table for item in tagged.values())


def _row_of(txn: Transaction, source: Source) -> Item:
    """A source's own item bears its name of the past."""
    item = items.get(txn, source.item.id)
    assert item is not None
    return item


def _set_tags(txn: Transaction, item: Item, tags: dict[str, int]) -> None:
    item = items.save(txn, item, retention.scheduled(txn, replace(item, tags=tags)))
    if item.is_table:
        retention.reschedule(txn, item)
