"""GRANT, REVOKE, DENY and SHOW GRANTS."""

import pyarrow as pa

from clonefs.catalog.items import TABLE_DEPTH
from clonefs.sql import names
from clonefs.sql.context import Action, Context, report
from clonefs.sql.cursor import Cursor
from clonefs.sql.names import Typed
from clonefs.tables import grants, namespace
from clonefs.tables.grants import READING, WRITING

_PRIVILEGES = {
    **dict.fromkeys(("SELECT", "READ", "USAGE", "USE SCHEMA", "USE CATALOG"), READING),
    **dict.fromkeys(("INSERT", "UPDATE", "DELETE", "TRUNCATE", "MODIFY", "WRITE"), WRITING),
    **dict.fromkeys(("CREATE TABLE", "CREATE SCHEMA", "CREATE"), WRITING),
    **dict.fromkeys(("ALL PRIVILEGES", "ALL"), READING | WRITING),
}


def change(verb: grants.Verb, cursor: Cursor) -> Action:
    rights = 0
    for _ in cursor.each():
        if cursor.peek().is_name and not cursor.sees(*_PRIVILEGES):
            advice = "The privileges are SELECT, USAGE, MODIFY, INSERT, UPDATE, DELETE, CREATE and ALL."
            raise cursor.unsupported(f"the privilege {cursor.peek().text[:40]}", advice)
        rights |= _PRIVILEGES[cursor.expect(*_PRIVILEGES)]
        if cursor.sees("("):
            raise cursor.unsupported("a privilege on columns", "Permissions are on whole files.")
    typed, depth = _securable(cursor)
    cursor.expect("FROM" if verb == "revoke" else "TO")
    grantees = [_grantee(cursor) for _ in cursor.each()]
    cursor.refuse({"WITH GRANT OPTION": "Only an owner changes permissions."})

    def run(context: Context) -> pa.Table:
        parts, principals = (
            names.parts_of(context, typed, depth),
            [grants.principal(*one) for one in grantees],
        )
        item = context.volume.engine.command(
            lambda txn: grants.apply(txn, namespace.find(txn, parts), verb, rights, principals)
        )
        return report(*grants.listed(item.attributes))

    return run


def show(cursor: Cursor) -> Action:
    typed, depth = _securable(cursor)

    def run(context: Context) -> pa.Table:
        parts = names.parts_of(context, typed, depth)
        return report(
            *grants.listed(context.volume.engine.read(lambda snap: namespace.find(snap, parts)).attributes)
        )

    return run


def _securable(cursor: Cursor) -> tuple[Typed, int]:
    cursor.expect("ON")
    cursor.refuse(dict.fromkeys(("ALL TABLES", "FUTURE TABLES"), "Name each table, or guard their schema."))
    depth = names.DEPTHS.get(cursor.accept(*names.DEPTHS) or "", TABLE_DEPTH)
    cursor.accept(": :", "OBJECT : :")
    return names.present(cursor, "a name"), depth


def _grantee(cursor: Cursor) -> tuple[grants.Kind | None, str]:
    if cursor.accept("PUBLIC", "ROLE PUBLIC"):
        return "public", ""
    said = cursor.accept("USER", "GROUP", "ROLE") if cursor.peek(1).kind != "symbol" else None
    if cursor.peek().kind == "symbol":
        raise cursor.expected("a user, a group or PUBLIC")
    return None if said is None else "user" if said == "USER" else "group", cursor.next().value
