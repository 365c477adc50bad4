"""Who may read the log. It holds files' names and values from them, so only who may read them all."""

import stat
from collections.abc import Collection

from msgspec.structs import replace

from clonefs.catalog.entry import Attributes, Entry
from clonefs.catalog.items import Claim
from clonefs.tables import permissions
from clonefs.tables.permissions import ACCESS_ACL, READ, SEARCH, Who

_SUPERUSER = 0


def gate(entry: Entry, claim: Claim | None) -> Attributes:
    """Only what decides who gets past, so that equally guarded entries give equal gates."""
    shown = permissions.claimed(entry.attributes, claim)
    acl = shown.xattrs and tuple(pair for pair in shown.xattrs if pair[0] == ACCESS_ACL)
    return Attributes(shown.mode, shown.uid, shown.gid, xattrs=acl)


def log_directory(table: Attributes, gates: Collection[Attributes]) -> Attributes:
    """The table's own permissions are not among the gates: the way to the log leads through them."""
    gates = [gate for gate in gates if not _is_open(gate)]
    everyone = Attributes(stat.S_IFDIR | 0o555, _SUPERUSER, table.gid)
    for gid in {gate.gid for gate in gates} - {table.gid}:
        everyone = permissions.with_rights(everyone, (Who.GROUP, gid), READ | SEARCH)
    for user in {table.uid, *(gate.uid for gate in gates)} - {_SUPERUSER}:
        # Anyone else has only what a group or "other" gives, which an entry of their own would override.
        trial = _behind(permissions.with_rights(everyone, (Who.USER, user), READ | SEARCH), gates)
        if permissions.acl_of(trial).get((Who.USER, user)):
            everyone = permissions.with_rights(everyone, (Who.USER, user), READ | SEARCH)
    for gate in gates:
        for principal, rights in permissions.acl_of(gate).items():
            if principal[0] in (Who.USER, Who.GROUP) and rights & READ:
                everyone = permissions.with_rights(everyone, principal, READ | SEARCH)
    allowed = _behind(everyone, gates)
    owners = [uid for (who, uid), rights in permissions.acl_of(allowed).items() if who == Who.USER and rights]
    if table.uid in owners:
        allowed = replace(permissions.with_rights(allowed, (Who.USER, table.uid), None), uid=table.uid)
    return permissions.with_mode(allowed, allowed.mode & 0o555)


def log_file(directory: Attributes) -> Attributes:
    readable = permissions.with_mode(directory, directory.mode & 0o444)
    return replace(readable, mode=stat.S_IFREG | stat.S_IMODE(readable.mode))


def _is_open(gate: Attributes) -> bool:
    needed = 0o555 if stat.S_ISDIR(gate.mode) else 0o444
    return gate.mode & needed == needed and not gate.xattrs


def _behind(attributes: Attributes, gates: Collection[Attributes]) -> Attributes:
    ordered = sorted(gates, key=lambda gate: (gate.mode, gate.uid, gate.gid, gate.xattrs))
    directories = [gate for gate in ordered if stat.S_ISDIR(gate.mode)]
    searchable = permissions.narrowed(attributes, _SUPERUSER, directories, bits=SEARCH)
    return permissions.narrowed(searchable, _SUPERUSER, ordered, bits=READ)
