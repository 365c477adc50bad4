"""A column's type as any of the warehouses spells it, in DuckDB's spelling."""

import duckdb
from duckdb.sqltypes import DuckDBPyType
from msgspec import Struct

from clonefs.errors import InvalidInput, TooLarge
from clonefs.sql import queries
from clonefs.sql.cursor import Cursor
from clonefs.sql.tokens import MAX_NESTING, Token, place
from clonefs.tables.rows.duck import Duck, failure, identifier

_SPELLINGS = {
    "TIMESTAMP WITH TIME ZONE": "TIMESTAMPTZ",
    "TIMESTAMP WITH LOCAL TIME ZONE": "TIMESTAMPTZ",
    "TIMESTAMP WITHOUT TIME ZONE": "TIMESTAMP",
    "TIME WITH TIME ZONE": "TIMETZ",
    "DOUBLE PRECISION": "DOUBLE",
    "CHARACTER VARYING": "VARCHAR",
    "TIMESTAMP_LTZ": "TIMESTAMPTZ",
    "TIMESTAMP_TZ": "TIMESTAMPTZ",
    "DATETIMEOFFSET": "TIMESTAMPTZ",
    "TIMESTAMP_NTZ": "TIMESTAMP",
    "DATETIME2": "TIMESTAMP",
    "FLOAT64": "DOUBLE",
    "BYTE": "TINYINT",
    "BYTEINT": "TINYINT",
    "BYTES": "BLOB",
    "BIT": "BOOLEAN",
    "NCHAR": "VARCHAR",
    "NUMBER": "DECIMAL",
    "UNIQUEIDENTIFIER": "UUID",
}
#: As Snowflake and BigQuery mean these with no digits given.
_BARE = {"NUMBER": "DECIMAL(38, 0)", "NUMERIC": "DECIMAL(38, 9)"}
#: A length or a precision on these changes nothing in Parquet.
_UNSIZED = ("VARCHAR", "NVARCHAR", "STRING", "BLOB", "BINARY", "VARBINARY", "TIME", "TIMESTAMPTZ")


class ColumnType(Struct, frozen=True):
    text: str
    script: str
    first: Token

    def resolve(self, duck: Duck) -> DuckDBPyType:
        try:
            return duck.db.sql(f"SELECT NULL::{self.text}").types[0]
        except duckdb.Error as error:
            raise InvalidInput(f"{place(self.script, self.first.start)}: {failure(error)}") from error


def parse(cursor: Cursor) -> ColumnType:
    first = cursor.peek()
    return ColumnType(_type(cursor, 0), cursor.script, first)


def _type(cursor: Cursor, depth: int) -> str:
    text = _nested(cursor, depth + 1) or _simple(cursor)
    while cursor.accept("["):
        text += f"[{cursor.integer('a length or ]')}]" if not cursor.sees("]") else "[]"
        cursor.expect("]")
        depth += 1
        _require_shallow(cursor, depth)
    return text


def _nested(cursor: Cursor, depth: int) -> str | None:
    kinds = [f"{kind} {bracket}" for kind in ("ARRAY", "MAP", "STRUCT") for bracket in "<("]
    if not (opening := cursor.accept(*kinds)):
        return None
    _require_shallow(cursor, depth)
    kind, bracket = opening.split()
    inner = []
    for _ in cursor.each():
        field = identifier(cursor.identifier("a field's name")) if kind == "STRUCT" else ""
        cursor.accept(":")
        inner.append(f"{field} {_type(cursor, depth)}")
        if kind == "ARRAY":
            break
    cursor.expect(">" if bracket == "<" else ")")
    return f"{inner[0]}[]" if kind == "ARRAY" else f"{kind}({', '.join(inner)})"


def _simple(cursor: Cursor) -> str:
    if not cursor.peek().is_name or cursor.sees("NOT", "NULL", "PRIMARY", "UNIQUE", "CHECK", "COMMENT"):
        raise cursor.expected("a type")
    # SQL Server's tools put types in brackets too.
    spelled = cursor.accept(*_SPELLINGS) or cursor.next().value.upper()
    name = _SPELLINGS.get(spelled, spelled if spelled.isidentifier() else identifier(spelled))
    if not cursor.accept("("):
        return _BARE.get(spelled, name)
    arguments = queries.text_of(cursor.expression("a length or a precision"))
    cursor.expect(")")
    if name == "TIMESTAMP" and cursor.accept("WITH TIME ZONE"):
        return "TIMESTAMPTZ"
    return name if name in _UNSIZED or spelled == "DATETIME2" else f"{name}({arguments})"


def _require_shallow(cursor: Cursor, depth: int) -> None:
    if depth > MAX_NESTING // 2:
        raise TooLarge(f"{cursor.where()}: types may nest at most {MAX_NESTING // 2} deep.")
