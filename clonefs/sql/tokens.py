"""A script as statements of tokens, each of which knows its place.

sqlglot's tokenizer cannot do this: whether `[` opens a name or a list depends on what stands around it, and a
bracketed name may hold a quote.
"""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from clonefs.errors import InvalidInput, TooLarge

MAX_STATEMENT_BYTES = 1 << 20
MAX_SCRIPT_BYTES = 64 << 20
MAX_NESTING = 40

Kind = Literal["word", "quoted", "string", "number", "symbol"]
_PATTERN = re.compile(
    r"""(?P<space>[\s\ufeff\u200b]++|--[^\r\n]*+)
    |(?P<string>'(?:[^']++|'')*+'|[eE]'(?:[^'\\]++|\\.|'')*+'|[nN]'(?:[^']++|'')*+')
    |(?P<word>[^\W\d][\w$]*+)
    |(?P<number>[0-9]\w*+)
    |(?P<quoted>"(?:[^"]++|"")*+"|`(?:[^`]++|``)*+`)
    |(?P<comment>/\*)
    |(?P<dollars>\$(?:[^\W\d]\w*+)?\$)
    |(?P<symbol>[^'"`])""",
    re.VERBOSE | re.DOTALL,
)
_BRACKETED = re.compile(r"\[((?:[^\]\[\r\n]|\]\](?![\s,;)\]]|$)){1,255}+)\]")
_LIST = re.compile(
    r"^(?![^\W\d])|[,(*/|=<>]|::|\s[-+%']|\sfor\s|\s$|^(null|true|false|case\s.*|interval\s.*)$", re.I
)
_BEFORE_A_NAME = re.compile(
    r"\.|AS|CLONE|COLUMN|CONSTRAINT|DATABASE|DESCRIBE|DETAIL|EXISTS|FROM|HISTORY|INTO|JOIN|OF|SCHEMA|TABLE|TO"
    r"|UPDATE|USE|WITH"
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{1,2})|([0-7]{1,3})|(.))|''", re.DOTALL)
_ESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}


class Unfinished(InvalidInput):
    """The text ends inside a string, a quoted name or a comment."""


class Token(Struct, frozen=True, gc=False):
    kind: Kind
    #: As typed.
    text: str
    start: int
    #: A keyword in capitals or a symbol, and empty for all else.
    key: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_name(self) -> bool:
        return self.kind in ("word", "quoted")

    @property
    def value(self) -> str:
        """Without its quotes."""
        text = self.text
        if self.kind not in ("string", "quoted"):
            return text
        if text[0] == "$":
            mark = text.index("$", 1) + 1
            return text[mark:-mark]
        if text[0] in "eE":
            return _ESCAPE.sub(_unescaped, text[2:-1].encode()).decode(errors="replace")
        return text[2 if text[0] in "nN" else 1 : -1].replace(text[-1] * 2, text[-1])


def _unescaped(found: re.Match[bytes]) -> bytes:
    """As DuckDB does in a query."""
    if found[1] or found[2]:
        return bytes([int(found[1] or found[2], 16 if found[1] else 8) % 256])
    return _ESCAPED.get(found[3], found[3] or b"'")


def place(script: str, offset: int) -> str:
    lines = re.split(r"\r\n?|\n", script[:offset].removeprefix("\ufeff"))
    return f"line {len(lines)}, column {len(lines[-1]) + 1}"


def statements(script: str) -> Iterator[list[Token]]:
    """Empty ones are left out."""
    _require_text(script)
    tokens: list[Token] = []
    depth = 0
    for token in _tokens(script):
        if token.key == ";":
            if tokens:
                yield _within_limit(script, tokens)
            tokens, depth = [], 0
            continue
        tokens.append(token)
        if token.start - tokens[0].start > MAX_STATEMENT_BYTES:
            _within_limit(script, tokens)
        if (depth := depth + nesting(token)) > MAX_NESTING:
            raise TooLarge(f"{place(script, token.start)}: brackets may nest at most {MAX_NESTING} deep.")
    if tokens:
        yield _within_limit(script, tokens)


def nesting(token: Token) -> int:
    return 1 if token.key in ("(", "[", "{") else -1 if token.key in (")", "]", "}") else 0


def is_complete(script: str) -> bool:
    """Whether a prompt has read enough: nothing but comments, or all up to a semicolon."""
    try:
        tokens = list(_tokens(script))
    except Unfinished:
        return False
    return not tokens or tokens[-1].key == ";"


def require_size(script_bytes: int) -> None:
    if script_bytes > MAX_SCRIPT_BYTES:
        raise TooLarge(
            f"the script is longer than {MAX_SCRIPT_BYTES >> 20} MiB, which is the limit. Split it."
        )


def _require_text(script: str) -> None:
    try:
        size = len(script) if len(script) > MAX_SCRIPT_BYTES else len(script.encode())
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{place(script, error.start)}: the SQL is not UTF-8. Save it as that.") from None
    require_size(size)
    if "\0" in script:
        raise InvalidInput(
            f"{place(script, script.index(chr(0)))}: SQL cannot hold a NUL. Write it as chr(0)."
        )


def _within_limit(script: str, tokens: list[Token]) -> list[Token]:
    if len(script[tokens[0].start : tokens[-1].end].encode()) > MAX_STATEMENT_BYTES:
        raise TooLarge(
            f"{place(script, tokens[0].start)}: the statement is longer than {MAX_STATEMENT_BYTES >> 20} MiB,"
            " which is the limit. Split it, or read the rows from a file with read_csv or read_parquet."
        )
    return tokens


def _tokens(script: str) -> Iterator[Token]:
    position, last = 0, None
    while position < len(script):
        if (found := _PATTERN.match(script, position)) is None:
            raise _unfinished(script, position, script[position])
        text = found[0]
        match found.lastgroup:
            case "space":
                position = found.end()
                continue
            case "comment":
                position = _comment_end(script, position)
                continue
            case "word":
                last = Token("word", text, position, text.upper() if text.isascii() else "")
            case "symbol":
                name = _bracketed_name(script, position, last) if text == "[" else None
                last = Token("quoted", name, position) if name else Token("symbol", text, position, text)
            case "dollars":
                if (end := script.find(text, found.end())) < 0:
                    raise _unfinished(script, position, text[:20])
                last = Token("string", script[position : end + len(text)], position)
            case "number":
                last = Token("number", text, position)
            case kind:
                last = Token("string" if kind == "string" else "quoted", text, position)
        position = last.end
        yield last


def _bracketed_name(script: str, position: int, last: Token | None) -> str | None:
    """`[orders]` is a name, while `x[i]`, `[1]` and `[a, b]` are DuckDB's."""
    if (found := _BRACKETED.match(script, position)) is None or last is None:
        return None
    if _BEFORE_A_NAME.fullmatch(last.key) or script.startswith(".[", found.end()):
        return found[0]
    is_subscript = last.end == position and (last.kind != "symbol" or nesting(last) < 0)
    return None if is_subscript or last.key == "ARRAY" or _LIST.search(found[1]) else found[0]


def _comment_end(script: str, start: int) -> int:
    depth = 0
    for mark in _COMMENT_MARK.finditer(script, start):
        if not (depth := depth + (1 if mark[0] == "/*" else -1)):
            return mark.end()
    raise _unfinished(script, start, "/*")


def _unfinished(script: str, position: int, mark: str) -> Unfinished:
    advice = " A quote inside a string is written twice, as in 'it''s'." if mark == "'" else ""
    return Unfinished(f"syntax error at {place(script, position)}: this {mark} is never closed.{advice}")
