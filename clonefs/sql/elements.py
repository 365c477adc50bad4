"""Columns and constraints, as CREATE TABLE and ALTER TABLE … ADD state them."""

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog.metadata import Constraint
from clonefs.sql import column_types, queries
from clonefs.sql.column_types import ColumnType
from clonefs.sql.cursor import Cursor
from clonefs.tables.rows.definitions import Definition

CONSTRAINT_OPENERS = ("CONSTRAINT", "PRIMARY KEY", "UNIQUE", "CHECK (", "FOREIGN KEY")
_NO_FOREIGN_KEYS = dict.fromkeys(("FOREIGN KEY", "REFERENCES"), "Leave it out: tables are independent.")
_NOT_ON_COLUMNS = {
    **dict.fromkeys(
        ("DEFAULT", "GENERATED", "IDENTITY", "AUTOINCREMENT", "AUTO_INCREMENT"), "Give values in INSERT."
    ),
    **dict.fromkeys(("COLLATE", "MASK", "WITH MASKING"), "Leave it out."),
    **dict.fromkeys(("FIRST", "AFTER"), "A new column comes last."),
}
#: What warehouses say of a key that is informational, as all of ours are.
_OF_KEYS = ("NOT ENFORCED", "NONCLUSTERED", "NORELY", "RELY")


class Column(Struct, frozen=True):
    name: str
    type: ColumnType
    comment: str | None
    constraints: list[Constraint]


def column(cursor: Cursor) -> Column:
    name = cursor.identifier("a column's name")
    kind, comment, rules = column_types.parse(cursor), None, []
    while True:
        cursor.refuse(_NOT_ON_COLUMNS | _NO_FOREIGN_KEYS)
        if cursor.accept("COMMENT"):
            comment = cursor.text("a comment")
        elif cursor.accept("OPTIONS"):
            comment = description(cursor)
        elif cursor.sees("NOT NULL", *CONSTRAINT_OPENERS):
            rules.append(constraint(cursor, name))
        elif not cursor.accept("NULL"):
            return Column(name, kind, comment, rules)


def description(cursor: Cursor) -> str | None:
    """BigQuery's OPTIONS of a column."""
    cursor.expect("(")
    if cursor.peek().is_name and not cursor.sees("DESCRIPTION"):
        raise cursor.unsupported(f"the option {cursor.peek().text[:40]}", "A column has only a description.")
    cursor.expect("DESCRIPTION =")
    text = None if cursor.accept("NULL") else cursor.text("a description")
    cursor.expect(")")
    return text


def constraint(cursor: Cursor, on: str | None = None) -> Constraint:
    """Of the table, or of the column `on`."""
    name = cursor.identifier("a constraint's name") if cursor.accept("CONSTRAINT") else ""
    cursor.refuse(_NO_FOREIGN_KEYS)
    kind = cursor.expect("CHECK", "PRIMARY KEY", "UNIQUE", *(["NOT NULL"] if on else []))
    if kind == "NOT NULL":
        return Constraint(name, "not_null", (on or "",))
    if kind == "CHECK":
        cursor.expect("(")
        expression = queries.text_of(cursor.expression("a condition"))
        cursor.expect(")")
        cursor.accept("ENFORCED")
        cursor.refuse({"NOT ENFORCED": "A CHECK always binds."})
        return Constraint(name, "check", expression=expression)
    rule = Constraint(name, "unique" if kind == "UNIQUE" else "primary_key")
    cursor.accept("NONCLUSTERED")
    columns = [on] if on else cursor.listed(lambda: cursor.identifier("a column's name"))
    while cursor.accept(*_OF_KEYS):
        pass
    cursor.refuse({"ENFORCED": "Keys are informational, and `clonefs check` verifies them."})
    return replace(rule, columns=tuple(columns))


def define(definition: Definition, columns: list[Column], constraints: list[Constraint]) -> None:
    """All the columns first, since a constraint may name one that comes later."""
    for one in columns:
        definition.add_column(one.name, one.type.resolve(definition.duck))
        if one.comment:
            definition.comment_on(one.name, one.comment)
    for rule in [*(rule for one in columns for rule in one.constraints), *constraints]:
        definition.add_constraint(rule)
