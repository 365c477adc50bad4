"""All that is asked of sqlglot, which is slow to import."""

import logging
from collections.abc import Iterator

import sqlglot
from msgspec import Struct
from sqlglot import exp

from clonefs.tables.rows.duck import QueryFailed

# It logs a warning for whatever it does not know, and we raise an error instead.
logging.getLogger("sqlglot").addHandler(logging.NullHandler())


class Mention(Struct, frozen=True):
    """Where a query names a table, and where it gives it an alias. Offsets count characters."""

    name: int
    alias: int | None


def to_duckdb(expression: str, dialect: str) -> str | None:
    try:
        return sqlglot.parse_one(expression, dialect=dialect).sql(
            "duckdb", unsupported_level=sqlglot.ErrorLevel.RAISE
        )
    # On text of another dialect its builders raise whatever their arguments cause.
    except Exception:
        return None


def mentions(query: str) -> list[Mention]:
    """The tables that a query reads, without those that its WITH clauses define."""
    try:
        tree = sqlglot.parse_one(query, dialect="duckdb")
    except Exception as error:
        details = getattr(error, "errors", None) or [{}]
        near = f" near {details[0]['highlight'][:40]!r}" if details[0].get("highlight") else ""
        raise QueryFailed(
            f"the query is nested too deeply{near}, or its syntax is not supported. Write it another way."
        ) from None
    found = []
    for table in tree.find_all(exp.Table):
        parts = table.parts
        if not parts or not all(isinstance(part, exp.Identifier) and "start" in part.meta for part in parts):
            continue
        if len(parts) > 1 or table.name.lower() not in _defined_for(table):
            alias = table.args.get("alias")
            found.append(
                Mention(
                    parts[0].meta["start"], alias.this.meta.get("start") if alias and alias.this else None
                )
            )
    return found


def _defined_for(table: exp.Table) -> Iterator[str]:
    """A WITH clause's names hold in its query and its later parts, and with RECURSIVE in all of them."""
    node: exp.Expr = table
    while (parent := node.parent) is not None:
        if isinstance(parent, exp.With):
            visible = parent.expressions if parent.recursive else parent.expressions[: node.index]
            yield from (part.alias.lower() for part in visible)
        elif (clause := parent.args.get("with_")) and clause is not node:
            yield from (part.alias.lower() for part in clause.expressions)
        node = parent
