"""GRANT, REVOKE and DENY, as entries in the ACL of a table's, schema's or database's directory."""

import grp
from typing import Literal

from msgspec import Struct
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
    attributes = item.attributes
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
    return namespace.set_attributes(txn, item, replace(attributes, ctime=txn.now))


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
