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
from clonefs.tables.names import Name, When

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
    """Tag a table's version, or that of each table in a schema or database that has one. Says how many."""
    names.check_tag(tag)
    selected = selection.select(txn, Name(namespace.parts_of(txn, top), when))
    tables = [source for source in selected.tables() if source.item.dropped is None]
    for source in tables:
        table, version = namespace.by_id(txn, source.item.id), source.version
        assert version is not None
        if table.tags.get(tag, version.number) != version.number:
            raise AlreadyExists(
                f"{source.name} already has the tag {tag}, on v{table.tags[tag]}. Remove that first, with"
                " --delete."
            )
        retention.reschedule(txn, items.update(txn, table, tags=table.tags | {tag: version.number}))
    return len(tables)


def delete_tag(txn: Transaction, top: Item, tag: str) -> int:
    tagged = [table for _, table in namespace.tables_in(txn, top) if tag in table.tags]
    if not tagged:
        name = namespace.full_name(txn, top)
        raise NotFound(f"{name} has no tag {tag}. See `clonefs log {name}`.")
    for table in tagged:
        tags = {name: number for name, number in table.tags.items() if name != tag}
        retention.reschedule(txn, items.update(txn, table, tags=tags))
    return len(tagged)
