"""Owners, modes and POSIX ACLs. The kernel enforces them; these rules keep them right."""

import stat
import struct
from collections.abc import Iterable
from enum import IntEnum

from msgspec.structs import replace

from clonefs.catalog.entry import Attributes
from clonefs.catalog.items import Claim
from clonefs.errors import InvalidInput, TooLarge

ACCESS_ACL = b"system.posix_acl_access"
DEFAULT_ACL = b"system.posix_acl_default"
READ, WRITE, SEARCH = 4, 2, 1
MAX_XATTR_BYTES = 128 * 1024
_HEADER = struct.pack("<I", 2)
_ENTRY = struct.Struct("<HHI")
_NO_ID = 0xFFFFFFFF


class Who(IntEnum):
    """The kernel's tags, in the order in which it wants them."""

    OWNER = 1
    USER = 2
    OWNING_GROUP = 4
    GROUP = 8
    MASK = 16
    OTHER = 32


Principal = tuple[Who, int]
Acl = dict[Principal, int]
OWNER, OWNING_GROUP = (Who.OWNER, _NO_ID), (Who.OWNING_GROUP, _NO_ID)
MASK, OTHER = (Who.MASK, _NO_ID), (Who.OTHER, _NO_ID)


def claimed(attributes: Attributes, claim: Claim | None) -> Attributes:
    """A file's attributes as its table shows them: whoever cloned the table owns all that it started with."""
    if claim is None or attributes.owned > claim.time or attributes.uid == claim.uid:
        return attributes
    # A set-user-id program must not start to run as the new owner.
    return replace(attributes, uid=claim.uid, mode=attributes.mode & ~stat.S_ISUID)


def for_new(parent: Attributes, mode: int, uid: int, gid: int, umask: int, now: int) -> Attributes:
    """The attributes of something made inside `parent`."""
    if parent.mode & stat.S_ISGID:
        gid = parent.gid
        mode |= stat.S_ISGID if stat.S_ISDIR(mode) else 0
    new = Attributes(mode, uid, gid, now, now, now)
    inherited = get_xattr(parent, DEFAULT_ACL)
    if stat.S_ISLNK(mode):
        return new
    if inherited is None:
        return replace(new, mode=mode & ~umask)
    acl = _decode(inherited)
    for principal, shift in _mode_entries(acl):
        acl[principal] &= mode >> shift & 7
    return with_acl(_with_xattr(new, DEFAULT_ACL, inherited) if stat.S_ISDIR(mode) else new, acl)


def with_mode(attributes: Attributes, mode: int) -> Attributes:
    changed = replace(attributes, mode=stat.S_IFMT(attributes.mode) | stat.S_IMODE(mode))
    if get_xattr(attributes, ACCESS_ACL) is None:
        return changed
    acl = acl_of(attributes)
    return with_acl(changed, acl | {principal: mode >> shift & 7 for principal, shift in _mode_entries(acl)})


def get_xattr(attributes: Attributes, name: bytes) -> bytes | None:
    return next((value for key, value in attributes.xattrs if key == name), None)


def set_xattr(attributes: Attributes, name: bytes, value: bytes | None) -> Attributes:
    """Set an extended attribute or, with `None`, remove it. An ACL also sets the mode."""
    if name == ACCESS_ACL and value is not None:
        return with_acl(attributes, _decode(value))
    changed = _with_xattr(attributes, name, value)
    if sum(len(key) + len(text) for key, text in changed.xattrs) > MAX_XATTR_BYTES:
        raise TooLarge(f"a file's extended attributes may take at most {MAX_XATTR_BYTES} bytes.")
    return changed


def acl_of(attributes: Attributes) -> Acl:
    if (stored := get_xattr(attributes, ACCESS_ACL)) is not None:
        return _decode(stored)
    return {principal: attributes.mode >> shift & 7 for principal, shift in _mode_entries({})}


def with_acl(attributes: Attributes, acl: Acl) -> Attributes:
    extended = any(who in (Who.USER, Who.GROUP) for who, _ in acl)
    if extended and not acl[MASK] and acl[OTHER]:
        # The kernel skips the ACL while the group bits are empty, and would let a denied user in as "other".
        acl = {key: rights if key in (OWNER, OTHER) else 0 for key, rights in acl.items()} | {MASK: READ}
    mode = attributes.mode & ~0o777 | sum(acl[principal] << shift for principal, shift in _mode_entries(acl))
    stored = _HEADER + b"".join(
        _ENTRY.pack(who, rights, number) for (who, number), rights in sorted(acl.items())
    )
    return _with_xattr(replace(attributes, mode=mode), ACCESS_ACL, stored if MASK in acl else None)


def with_rights(attributes: Attributes, principal: Principal, rights: int | None) -> Attributes:
    """Give one principal exactly `rights` (0 denies), or with `None` remove its entry."""
    acl = _effective(attributes)
    if rights is None:
        acl.pop(principal, None)
    else:
        acl[principal] = rights
    return with_acl(attributes, _masked(acl))


def narrowed(attributes: Attributes, owner: int, gates: Iterable[Attributes], *, bits: int = 7) -> Attributes:
    """A directory for `owner`, that gives others at most what `attributes` gave those who passed every gate.

    With `bits` = `SEARCH` a gate is a parent, which shuts out whoever cannot search it. With 7 it is a peer,
    and others keep only the rights that it gives them as well.
    """
    acl = _effective(attributes)
    if attributes.uid != owner and acl[OWNER] & 7 != 7:
        acl[Who.USER, attributes.uid] = acl[OWNER]
    if attributes.uid != owner:
        acl[OWNER] = 7
    for gate in gates:
        acl = _limited(acl, attributes.gid, gate, bits)
    acl.pop((Who.USER, owner), None)
    return with_acl(replace(attributes, uid=owner), _masked(acl))


def _limited(acl: Acl, gid: int, gate: Attributes, bits: int) -> Acl:
    """Nobody's groups are known here, so each entry gets what the gate gives its least favoured member."""
    allowed = {
        principal: rights if bits == 7 else 7 * bool(rights & bits)
        for principal, rights in _by_number(_effective(gate), gate).items()
    }
    gate_groups = {key: rights for key, rights in allowed.items() if key[0] == Who.GROUP}
    anyone = allowed[OTHER]
    for rights in gate_groups.values():
        anyone &= rights
    least = acl[OTHER]
    for (who, _), rights in acl.items():
        least &= rights if who in (Who.GROUP, Who.OWNING_GROUP) else 7
    limited = {OWNER: acl[OWNER], OTHER: acl[OTHER] & allowed[OTHER]}
    for principal, rights in acl.items():
        if principal not in limited:
            limited[principal] = rights & allowed.get(
                (Who.GROUP, gid) if principal == OWNING_GROUP else principal, anyone
            )
    # Whoever the gate names and holds back must be named here too, or would come in by a group or as "other".
    widest = 0
    for (who, _), rights in limited.items():
        widest |= rights if who not in (Who.OWNER, Who.USER) else 0
    for principal, rights in allowed.items():
        reach = widest if principal[0] == Who.USER else limited[OTHER]
        if principal not in limited and principal != (Who.GROUP, gid) and reach & ~rights:
            limited[principal] = rights & least
    return limited


def _by_number(acl: Acl, attributes: Attributes) -> Acl:
    """The same rights, with the owner and the owning group as named entries."""
    named = {key: rights for key, rights in acl.items() if key not in (OWNER, OWNING_GROUP)}
    group = (Who.GROUP, attributes.gid)
    return named | {(Who.USER, attributes.uid): acl[OWNER], group: named.get(group, 0) | acl[OWNING_GROUP]}


def _effective(attributes: Attributes) -> Acl:
    """The ACL with its mask applied and left out."""
    acl = acl_of(attributes)
    mask = acl.pop(MASK, 7)
    return {key: rights if key in (OWNER, OTHER) else rights & mask for key, rights in acl.items()}


def _masked(acl: Acl) -> Acl:
    if len(acl) == 3:
        return acl
    mask = 0
    for principal, rights in acl.items():
        mask |= 0 if principal in (OWNER, OTHER) else rights
    return acl | {MASK: mask}


def _mode_entries(acl: Acl) -> tuple[tuple[Principal, int], ...]:
    """The entries that the mode's three digits mirror, with their shifts."""
    return (OWNER, 6), (MASK if MASK in acl else OWNING_GROUP, 3), (OTHER, 0)


def _decode(stored: bytes) -> Acl:
    return {
        (Who(who), number if who in (Who.USER, Who.GROUP) else _NO_ID): rights
        for who, rights, number in _ENTRY.iter_unpack(stored[len(_HEADER) :])
    }


def _with_xattr(attributes: Attributes, name: bytes, value: bytes | None) -> Attributes:
    others = tuple(pair for pair in attributes.xattrs if pair[0] != name)
    return replace(attributes, xattrs=others if value is None else (*others, (name, value)))


def user_id(user: str | int) -> int:
    import pwd

    if str(user).isdecimal() and int(user) < _NO_ID:
        return int(user)
    try:
        return pwd.getpwnam(str(user)).pw_uid
    except (KeyError, ValueError):
        raise InvalidInput(f"this host has no user {user!r}. Give a user's name or number.") from None


def user_name(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
