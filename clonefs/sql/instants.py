"""Expressions that mean an instant, in any of the warehouses' dialects. "Now" is the catalog's clock."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal

import duckdb

from clonefs.errors import InvalidInput
from clonefs.sql.context import Context
from clonefs.sql.cursor import Cursor
from clonefs.sql.tokens import Token
from clonefs.tables import times
from clonefs.tables.rows.duck import Duck, literal

Later = Callable[[Context], int]
_MAX_TOKENS = 200
_ISO = re.compile(r" *[0-9]{4}-[0-9]+-[0-9]+[ T][0-9]+:[0-9:.]+")
_DIALECTS = ("bigquery", "snowflake", "databricks", "tsql")
_NOW = {"CURRENT_TIMESTAMP", "CURRENT_DATETIME", "NOW", "SYSDATE", "SYSDATETIME", "SYSUTCDATETIME"}
_NOW |= {"GETDATE", "GETUTCDATE", "LOCALTIMESTAMP"}
_TYPES = ("TIMESTAMP WITH TIME ZONE", "TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMP_TZ", "TIMESTAMP_LTZ")
_TYPES_AS_TIMESTAMP = ("TIMESTAMP_TZ", "TIMESTAMP_LTZ", "TIMESTAMP_NTZ")
_UNITS = [
    f"{unit}{s}"
    for unit in ["MICROSECOND", "MILLISECOND", "SECOND", "MINUTE", "HOUR", "DAY", "WEEK", "MONTH", "YEAR"]
    for s in ("", "S")
]


def parse(cursor: Cursor) -> Later:
    """Operands joined by `+`, `-` and `::`, so that it is clear where the expression ends in a query."""
    start = cursor.index
    _skip_operand(cursor)
    while operator := cursor.accept("+", "-", ": :", "AT TIME ZONE"):
        if not (operator == ": :" and cursor.accept(*_TYPES)):
            _skip_operand(cursor)
    tokens = _limited(cursor, list(cursor.tokens[start : cursor.index]))

    def evaluate(context: Context) -> int:
        now = context.volume.engine.now()
        if _is_text(tokens[-1]) and all(token.key in (*_TYPES, "DATE", "DATETIME") for token in tokens[:-1]):
            return times.parse_instant(tokens[-1].value, now)
        value = _value(context, tokens, now, (date,))
        if not isinstance(value, date):
            raise InvalidInput(
                f"{cursor.where(tokens[0])}: {_as_typed(cursor, tokens)!r} is not an instant. Write one as"
                " '2026-03-31 23:59:59' or as CURRENT_TIMESTAMP - INTERVAL 2 HOUR."
            )
        return times.parse_instant(
            value if isinstance(value, datetime) else datetime.combine(value, time()), now
        )

    return evaluate


def parse_offset(cursor: Cursor) -> Later:
    """Seconds from now, such as `-60 * 5`."""
    tokens = _limited(cursor, cursor.expression("a number of seconds"))

    def evaluate(context: Context) -> int:
        now = context.volume.engine.now()
        seconds = _value(context, tokens, now, (int, float, Decimal))
        if not isinstance(seconds, int | float | Decimal) or not -now / times.SECOND <= float(seconds) <= 0:
            raise InvalidInput(
                f"{cursor.where(tokens[0])}: {_as_typed(cursor, tokens)!r} is not an offset into the past."
                " Write an hour ago as -3600."
            )
        return now + round(float(seconds) * 10**6) * 1000

    return evaluate


def _is_text(token: Token) -> bool:
    return token.kind == "string" or token.text.startswith('"')


def _skip_operand(cursor: Cursor) -> None:
    if cursor.accept("INTERVAL"):
        cursor.accept("-")
        if not cursor.sees("("):
            cursor.next()
        _skip_parentheses(cursor)
        cursor.accept(*_UNITS)
    elif cursor.sees(*_TYPES, "DATE", "DATETIME") and _is_text(cursor.peek(1)):
        cursor.index += 2
    elif cursor.peek().kind == "word":
        cursor.next()
        _skip_parentheses(cursor)
    elif _is_text(cursor.peek()) or cursor.peek().kind == "number":
        cursor.next()
    elif not _skip_parentheses(cursor):
        raise cursor.expected("an instant, such as '2026-03-31 23:59:59'")


def _skip_parentheses(cursor: Cursor) -> bool:
    if not cursor.accept("("):
        return False
    cursor.until()
    return bool(cursor.expect(")"))


def _limited(cursor: Cursor, tokens: list[Token]) -> list[Token]:
    if len(tokens) > _MAX_TOKENS:
        raise InvalidInput(f"{cursor.where(tokens[0])}: an instant may take {_MAX_TOKENS} words and symbols.")
    return tokens


def _as_typed(cursor: Cursor, tokens: list[Token]) -> str:
    return cursor.script[tokens[0].start : tokens[-1].end][:100]


def _value(context: Context, tokens: list[Token], now: int, kinds: tuple[type, ...]) -> object:
    """By the first dialect in which it is one of these kinds."""
    with Duck(context.volume.engine) as duck:
        for text in _translations("".join(_words(tokens, now))):
            with suppress(duckdb.Error):
                if isinstance(value := duck.db.execute(f"SELECT ({text})").fetchall()[0][0], kinds):
                    return value
    return None


def _words(tokens: list[Token], now: int) -> Iterator[str]:
    cursor = Cursor("", tokens)
    while not cursor.done:
        yield "" if cursor.is_joined() else " "
        token = cursor.next()
        if token.key in _NOW or token.key == "CURRENT_DATE":
            cursor.accept("( )")
            yield f"CAST({_in_utc(now)} AS {'TIMESTAMP' if token.key in _NOW else 'DATE'})"
        elif token.key in _TYPES_AS_TIMESTAMP:
            yield "TIMESTAMP"
        elif _is_text(token):
            yield _without_zone(token.value, now)
        elif token.key == "CONVERT_TIMEZONE" and cursor.peek(2).key == "," and cursor.peek(4).key != ",":
            # With one zone it gives the same instant, which the translation would take for a local time.
            cursor.index += 3
            yield "("
        elif token.key == "DATEADD" and (unit := cursor.peek(1).key) in ("M", "W", "Y"):
            raise InvalidInput(
                f"the unit {unit} of DATEADD differs between Fabric and Snowflake. Spell it out."
            )
        else:
            yield token.text


def _without_zone(text: str, now: int) -> str:
    """The dialects disagree on what a cast does with a zone, and DuckDB's drops it."""
    if iso := _ISO.match(text):
        return _in_utc(times.parse_instant(text, now)) if text[iso.end() :].strip() else literal(text)
    with suppress(InvalidInput):
        if ":" in text:
            return _in_utc(times.parse_instant(text, now))
    return literal(text)


def _in_utc(instant: int) -> str:
    return literal(times.format_instant(instant).removesuffix(" UTC"))


def _translations(text: str) -> Iterator[str]:
    yield text
    from clonefs.sql import dialects

    for dialect in _DIALECTS:
        if translated := dialects.to_duckdb(text, dialect):
            yield translated
