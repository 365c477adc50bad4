"""A query on its way to DuckDB: the user's own text, in which each table's name gives way to a view."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, pairwise

import duckdb
import pyarrow as pa
from msgspec import Struct

from clonefs.errors import InvalidInput
from clonefs.sql import information_schema, names, travel
from clonefs.sql.context import Action, Context
from clonefs.sql.cursor import Cursor
from clonefs.sql.names import Typed
from clonefs.sql.tokens import Token, nesting, place
from clonefs.tables.names import Name
from clonefs.tables.rows import duck as ducks
from clonefs.tables.rows.duck import Duck, QueryFailed, identifier
from clonefs.tables.rows.rows import Rows, open_together

OPENERS = ("SELECT", "WITH", "FROM", "VALUES", "PIVOT", "UNPIVOT", "(")
_READS_A_TABLE = frozenset({"FROM", "PIVOT", "UNPIVOT"})
_NO_TOKEN = Token("symbol", "", 0)
#: Arrow would give DuckDB's inner form of these, or a wrong number or time.
_SHOWN_AS = dict.fromkeys(("uhugeint", "bignum", "bit", "time with time zone"), "VARCHAR") | {
    "variant": "JSON"
}


class Slot(Struct, frozen=True):
    """A name or a type that is known only once the tables are open."""

    key: str


#: The user's tokens, and our own SQL between them.
Piece = Token | Slot | str


class _Table(Struct):
    """One mention: the pieces `start` to `end`."""

    typed: Typed
    start: int
    end: int
    #: What the query calls it, unless it has an alias of its own.
    alias: str | None


def sql_of(token: Token) -> str:
    if token.kind == "quoted":
        return identifier(token.value)
    return token.text[1:] if token.kind == "string" and token.text[0] in "nN" else token.text


def text_of(tokens: Sequence[Token]) -> str:
    """In DuckDB's spelling, without comments."""
    gaps = [" " * (before.end != after.start) for before, after in pairwise(tokens)]
    return "".join(sql_of(token) + gap for token, gap in zip(tokens, [*gaps, ""], strict=True))


@cache
def _parser() -> duckdb.DuckDBPyConnection:
    """With no threads of its own, which a forked child would lack."""
    return ducks.connect({"threads": "1"})


class Query:
    """`target` is the first token of a table whose rows are to be numbered."""

    def __init__(self, script: str, pieces: Sequence[Piece], target: Token | None = None) -> None:
        self._script, self._target = script, target
        self._pieces, travels = _without_travel(script, pieces)
        self._texts = _texts(self._pieces)
        self._tables: list[_Table] = []
        self._check_syntax()
        if target or any(isinstance(piece, Token) and piece.key in _READS_A_TABLE for piece in self._pieces):
            self._find_tables(travels)
            self._shorten_qualifiers()
        if travels:
            where = self._place(min(travels))
            raise InvalidInput(f"syntax error at {where}: only a table's name can be followed by a version.")

    def bind(self, context: Context, duck: Duck, also: Sequence[Name] = (), *, exact: bool = True) -> "Bound":
        """Open the tables that it names, and those in `also`, as of one instant. See `Rows.exact`."""
        stored = [table for table in self._tables if not table.typed.is_view]
        named = {table.start: names.name_of(context, table.typed) for table in stored}
        self._require_target_joined(named)
        wanted = list(dict.fromkeys([*named.values(), *also]))
        rows = {
            name: Rows(duck, opened) for name, opened in zip(wanted, open_together(duck, wanted), strict=True)
        }
        texts, target = list(self._texts), None
        for table in self._tables:
            if table.typed.is_view:
                duck.db.register(view := duck.new_name(), information_schema.view(context, table.typed))
            else:
                source = rows[named[table.start]]
                if is_target := self._pieces[table.start] is self._target:
                    target = source
                view = source.numbered if is_target else source.view
                view = source.exact(view) if exact else view
            alias = f"AS {identifier(table.alias)} " if table.alias else ""
            texts[table.start : table.end] = [f" {view} {alias}"] + [""] * (table.end - table.start - 1)
        return Bound(self, duck, texts, rows, frozenset(named.values()), target)

    def _require_target_joined(self, named: dict[int, Name]) -> None:
        """In Fabric, `UPDATE t … FROM t JOIN u` names one `t`. Taken for two, it would change every row."""
        target = next((table for table in self._tables if self._pieces[table.start] is self._target), None)
        if target is None or target.alias is None:
            return
        tokens = [piece if isinstance(piece, Token) else _NO_TOKEN for piece in self._pieces]
        depths = list(accumulate(map(nesting, tokens)))
        is_used = any(
            name.value.casefold() == target.typed.parts[-1].text.casefold() and dot.key == "."
            for name, dot in pairwise(tokens)
        )
        for other in self._tables:
            is_twin = other.start > target.start and named.get(other.start) == named.get(target.start)
            if is_twin and not depths[other.start] and (other.alias or not is_used):
                raise InvalidInput(
                    f"{self._place(other.start)}: this is a second copy of the table to change, and nothing"
                    " joins the two. Name only the other tables here, and join them in WHERE."
                )

    @contextmanager
    def _placing(
        self, texts: list[str], explain: Callable[[BaseException], Exception], skip: int = 0
    ) -> Iterator[None]:
        """Give DuckDB's errors the place in the user's script."""
        try:
            yield
        except duckdb.Error as error:
            if not isinstance(failure := explain(error), QueryFailed):
                raise failure from error
            syntax = isinstance(error, duckdb.ParserException)
            ends = list(accumulate(len(text.encode()) for text in texts))
            index = len(texts) if failure.offset is None else bisect_right(ends, failure.offset - skip)
            if syntax and str(failure).startswith("syntax error"):
                piece = self._pieces[index] if index < len(texts) else None
                found = repr(piece.text[:40]) if isinstance(piece, Token) else "the end of this part"
                raise InvalidInput(
                    f"syntax error at {self._place(index)}: did not expect {found}."
                ) from error
            # While it runs, the offset may be into a view's text and not the user's.
            binding = syntax or isinstance(error, duckdb.BinderException | duckdb.CatalogException)
            if binding and failure.offset is not None:
                raise InvalidInput(f"{self._place(index)}: {failure}") from error
            raise failure from error

    def _place(self, index: int) -> str:
        if index < len(self._pieces) and isinstance(piece := self._pieces[index], Token):
            return place(self._script, piece.start)
        ends = [piece.end for piece in self._pieces[:index] if isinstance(piece, Token)]
        return place(self._script, ends[-1] if ends else 0)

    def _check_syntax(self) -> None:
        """By DuckDB first: on some wrong queries, such as many joins with no ON, sqlglot never ends."""
        texts, keys = list(self._texts), [getattr(piece, "key", "") for piece in self._pieces]
        # DuckDB takes only one name before `.*`, which is all that will be left of them.
        for index in (n for n, key in enumerate(keys) if key == "*" and keys[n - 1] == "."):
            while index > 3 and keys[index - 3] == ".":
                texts[index - 4 : index - 2] = " ", ""
                index -= 2
        with self._placing(texts, ducks.failure), _parser().cursor() as parser:
            parser.execute("SET errors_as_json = true").extract_statements("".join(texts))

    def _cursor_at(self, index: int) -> Cursor:
        """Over enough tokens for any name."""
        tokens = []
        for piece in self._pieces[index : index + 16]:
            if not isinstance(piece, Token):
                break
            tokens.append(piece)
        return Cursor(self._script, tokens)

    def _find_tables(self, travels: dict[int, travel.Travel]) -> None:
        from clonefs.sql import dialects

        ends = list(accumulate(map(len, self._texts)))
        for mention in dialects.mentions("".join(self._texts)):
            start = bisect_right(ends, mention.name)
            # A string is a local file, which DuckDB reads by itself.
            if not isinstance(first := self._pieces[start], Token) or not first.is_name:
                continue
            typed = names.dotted(cursor := self._cursor_at(start))
            end, when = start + cursor.index, typed.travel
            for last in [end - 1] + ([] if mention.alias is None else [bisect_right(ends, mention.alias)]):
                when = when or travels.pop(last, None)
            alias = typed.parts[-1].text if mention.alias is None else None
            self._tables.append(_Table(Typed(typed.parts, when), start, end, alias))

    def _shorten_qualifiers(self) -> None:
        """`silver.orders.id` becomes `orders.id`, since DuckDB knows the table only by its alias."""
        bare = [table for table in self._tables if table.alias]
        inside = {index for table in self._tables for index in range(table.start, table.end)}
        shared = Counter(last for *_, last in {_folded(table.typed) for table in bare})
        for index, piece in enumerate(self._pieces if bare else ()):
            if not isinstance(piece, Token) or not piece.is_name or index in inside:
                continue
            before = self._pieces[index - 1] if index else None
            if isinstance(before, Token) and before.key == ".":
                continue
            tokens = self._cursor_at(index).tokens
            for length in (5, 3, 1):
                if len(tokens) <= length or tokens[length].key != ".":
                    continue
                parts = _folded(names.dotted(cursor := Cursor(self._script, tokens[:length])))
                meant = [table for table in bare if _ends_alike(parts, _folded(table.typed))]
                if meant and cursor.done:
                    for table in meant if shared[parts[-1]] > 1 else ():
                        table.alias = str(table.typed)
                    self._texts[index : index + length] = [f" {identifier(meant[0].alias or '')}"] + [""] * (
                        length - 1
                    )
                    break


class Bound(Struct, frozen=True):
    """A query whose tables are open."""

    query: Query
    duck: Duck
    texts: list[str]
    rows: dict[Name, Rows]
    #: The tables that its text names.
    reads: frozenset[Name]
    target: Rows | None

    def fetch(self, prefix: str) -> pa.Table:
        with self.query._placing(self.texts, self.duck.explained, len(prefix)):
            relation = self._relation(prefix)
            if not any(kind.id in _SHOWN_AS for kind in relation.types):
                return relation.to_arrow_table()
            values = [
                f"#{n}::{_SHOWN_AS[kind.id]}" if kind.id in _SHOWN_AS else f"#{n}"
                for n, kind in enumerate(relation.types, 1)
            ]
            return relation.project(", ".join(values)).to_arrow_table().rename_columns(relation.columns)

    def run(self, prefix: str = "", slots: Mapping[str, str] = {}) -> None:
        texts = [
            f" {slots[piece.key]} " if isinstance(piece, Slot) else text
            for piece, text in zip(self.query._pieces, self.texts, strict=True)
        ]
        with self.query._placing(texts, self.duck.explained, len(prefix.encode())):
            self.duck.db.execute(prefix + "".join(texts))

    def columns(self) -> list[tuple[str, duckdb.sqltypes.DuckDBPyType]]:
        with self.query._placing(self.texts, self.duck.explained):
            relation = self._relation("")
            return list(zip(relation.columns, relation.types, strict=True))

    def _relation(self, prefix: str) -> duckdb.DuckDBPyRelation:
        text = prefix + "".join(self.texts)
        try:
            return self.duck.db.sql(text)
        except (duckdb.BinderException, duckdb.CatalogException):
            # The same error again, this time with its offset.
            self.duck.db.execute(text)
            raise


def read(cursor: Cursor) -> list[Token]:
    """The rest of the statement, which is a query and nothing else."""
    if not cursor.sees(*OPENERS):
        raise cursor.expected("a query")
    return cursor.until()


def select(cursor: Cursor, prefix: str = "") -> Action:
    query = Query(cursor.script, read(cursor))

    def run(context: Context) -> pa.Table:
        with Duck(context.volume.engine) as duck:
            return query.bind(context, duck, exact=False).fetch(prefix)

    return run


def _without_travel(script: str, pieces: Sequence[Piece]) -> tuple[list[Piece], dict[int, travel.Travel]]:
    """Neither parser knows these clauses. Each is set aside under the index of the name before it."""
    tokens = [piece if isinstance(piece, Token) else _NO_TOKEN for piece in pieces]
    cursor = Cursor(script, tokens)
    kept: list[Piece] = []
    travels = {}
    while (index := cursor.index) < len(tokens):
        after_name = (
            index and tokens[index - 1].kind in ("word", "quoted", "number") and kept[-1] is tokens[index - 1]
        )
        if tokens[index].key in travel.OPENERS and after_name and (found := travel.parse(cursor)):
            travels[len(kept) - 1] = found
        else:
            kept.append(pieces[index])
            cursor.index += 1
    return kept, travels


def _texts(pieces: Sequence[Piece]) -> list[str]:
    texts = []
    for before, piece, after in zip([None, *pieces], pieces, [*pieces[1:], None], strict=False):
        if not isinstance(piece, Token):
            texts.append(f" {piece} " if isinstance(piece, str) else " __clonefs_slot ")
            continue
        joined = isinstance(before, Token) and before.end == piece.start
        text = sql_of(piece)
        if piece.kind == "word":
            # So that `default.orders` and `silver.order` are names, as in the warehouses.
            leads = isinstance(after, Token) and after.key == "." and after.start == piece.end
            text = (
                identifier(text)
                if leads or (joined and texts[-1].endswith(".") and not _is_number(texts[-2:]))
                else text
            )
        texts.append(text if joined else f" {text}")
    return texts


def _is_number(texts: list[str]) -> bool:
    """As before the exponent of `1.e5`."""
    return texts[0].strip()[:1].isdigit()


def _folded(typed: Typed) -> tuple[str, ...]:
    return tuple(part.text.casefold() for part in typed.parts)


def _ends_alike(qualifier: tuple[str, ...], table: tuple[str, ...]) -> bool:
    shorter = min(len(qualifier), len(table))
    return len(qualifier) > 1 and qualifier[-shorter:] == table[-shorter:]
