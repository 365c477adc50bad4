"""GRANT, REVOKE and DENY, as entries in the ACL of a table's, schema's or database's directory.

A grant to write a table also opens the directories inside it. That is only shown and never stored in
them: their ACLs are versioned, so a restore would undo a revocation.
"""

import grp
from collections.abc import Callable
from typing import Literal

from msgspec import Struct, msgpack
from msgspec.structs import replace

from clonefs.catalog.entry import Attributes
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Transaction
from clonefs.errors import InvalidInput, Refused
from clonefs.tables import namespace, permissions
from clonefs.tables.permissions import MASK, OTHER, OWNER, OWNING_GROUP, READ, SEARCH, WRITE, Principal, Who

Verb = Literal["grant", "revoke", "deny"]
Kind = Literal["user", "group", "public"]
#: Whoever writes into a directory must also list it.
READING, WRITING = READ | SEARCH, WRITE
#: On a table: who got the right to write it by a GRANT, and not by `setfacl`, which means one directory.
_WRITERS = b"clonefs.writers"


class Grant(Struct, frozen=True):
    kind: Kind
    grantee: str
    owner: bool
    #: `ALL`, `SELECT` or `NONE`.
    privileges: str


def principal(kind: Kind | None, name: str) -> Principal:
    """With no `kind`, a user if this host has one of that name, and else a group."""
    if kind == "public":
        return OTHER
    if kind != "group":
        try:
            return Who.USER, permissions.user_id(name)
        except InvalidInput:
            if kind:
                raise
    if name.isdecimal() and len(name) < 11 and int(name) < OTHER[1]:
        return Who.GROUP, int(name)
    try:
        return Who.GROUP, grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise InvalidInput(
            f"this host has no {kind or 'user or group'} {name[:100]!r}. Give the name or number of one."
        ) from None


def apply(txn: Transaction, item: Item, verb: Verb, rights: int, principals: list[Principal]) -> Item:
    attributes, writers = item.attributes, _writers(item)
    for named in principals:
        if named == (Who.USER, attributes.uid):
            if verb == "grant":
                continue
            raise Refused(
                f"{permissions.user_name(attributes.uid)} owns {namespace.full_name(txn, item)}, and an owner"
                " cannot be shut out. Give it another owner first."
            )
        # The owning group's own entry would otherwise let its members in, or keep them out.
        also = [OWNING_GROUP] if named in (OTHER, (Who.GROUP, attributes.gid)) else []
        for entry in (named, *also):
            attributes = permissions.with_rights(attributes, entry, _after(attributes, entry, verb, rights))
            if verb == "grant" and rights & WRITE and item.is_table:
                writers.add(entry)
            elif verb != "grant":
                writers.discard(entry)
    attributes = permissions.set_xattr(
        attributes, _WRITERS, msgpack.encode(sorted(writers)) if writers else None
    )
    return namespace.set_attributes(txn, item, replace(attributes, ctime=txn.now))


def _writers(table: Item) -> set[Principal]:
    if (stored := permissions.get_xattr(table.attributes, _WRITERS)) is None:
        return set()
    granted = msgpack.decode(stored, type=set[Principal])
    return {entry for entry in granted if (_held(table.attributes, entry) or 0) & WRITE}


def _let_in(directory: Attributes, table: Item) -> list[Principal]:
    """Only where anybody may read already, and where the directory itself says nothing of them."""
    if not (writers := _writers(table)) or directory.mode & READING != READING:
        return []
    return [
        entry
        for entry in writers
        if _held(directory, entry) == (READING if entry in (OTHER, OWNING_GROUP) else None)
    ]


def opened(directory: Attributes, table: Item) -> Attributes:
    """A directory inside the table, as it is shown."""
    for entry in _let_in(directory, table):
        directory = permissions.with_rights(directory, entry, READING | WRITING)
    return directory


def changed(directory: Attributes, table: Item, change: Callable[[Attributes], Attributes]) -> Attributes:
    """What to store after a change that was made to the directory as it is shown."""
    new = change(opened(directory, table))
    for entry in _let_in(directory, table):
        if (held := permissions.acl_of(new).get(entry, 0)) & WRITE:
            new = permissions.with_rights(
                new, entry, held & ~WRITE if entry in (OTHER, OWNING_GROUP) else None
            )
    return new


def listed(attributes: Attributes) -> list[Grant]:
    grants = []
    for entry in sorted(permissions.acl_of(attributes).keys() - {MASK}):
        (who, number), rights = entry, _held(attributes, entry) or 0
        privileges = "NONE" if not rights & SEARCH else "ALL" if rights & WRITE else "SELECT"
        if who in (Who.OWNER, Who.USER):
            name = permissions.user_name(attributes.uid if entry == OWNER else number)
            grants.append(Grant("user", name, entry == OWNER, privileges))
        elif who == Who.OTHER:
            grants.append(Grant("public", "PUBLIC", False, privileges))
        else:
            name = _group_name(attributes.gid if entry == OWNING_GROUP else number)
            grants.append(Grant("group", name, entry == OWNING_GROUP, privileges))
    return grants


def _held(attributes: Attributes, entry: Principal) -> int | None:
    acl = permissions.acl_of(attributes)
    if entry not in acl or entry in (OWNER, OTHER):
        return acl.get(entry)
    return acl[entry] & acl.get(MASK, 7)


def _after(attributes: Attributes, entry: Principal, verb: Verb, rights: int) -> int | None:
    held = _held(attributes, entry)
    if verb == "grant":
        return (held or 0) | rights | READING
    if rights & READING:
        return None if verb == "revoke" and entry[0] in (Who.USER, Who.GROUP) else 0
    if held is None:
        return None if verb == "revoke" else (_held(attributes, OTHER) or 0) & ~rights
    return held & ~rights


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
