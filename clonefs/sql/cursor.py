"""Reading one statement's tokens from left to right."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from clonefs.errors import InvalidInput, Refused
from clonefs.sql.tokens import Token, nesting, place

T = TypeVar("T")


class Cursor:
    """A phrase is keywords and symbols with spaces between them, such as `IF NOT EXISTS`."""

    def __init__(self, script: str, tokens: Sequence[Token], index: int = 0) -> None:
        self.script, self.tokens, self.index = script, tokens, index

    @property
    def done(self) -> bool:
        return self.index >= len(self.tokens)

    def peek(self, ahead: int = 0) -> Token:
        """Past the end, an empty symbol."""
        if self.index + ahead < len(self.tokens):
            return self.tokens[self.index + ahead]
        return Token("symbol", "", self.tokens[-1].end)

    def next(self) -> Token:
        token = self.peek()
        self.index += 1
        return token

    def is_joined(self) -> bool:
        """Whether the next token follows the last with no space."""
        return not self.done and self.index > 0 and self.tokens[self.index - 1].end == self.peek().start

    def sees(self, *phrases: str) -> str | None:
        for phrase in phrases:
            keys = phrase.split()
            if all(self.peek(ahead).key == key for ahead, key in enumerate(keys)):
                last, after = self.peek(len(keys) - 1), self.peek(len(keys))
                # In `history.orders`, the word is a name.
                if not (last.kind == "word" and after.key == "." and after.start == last.end):
                    return phrase
        return None

    def accept(self, *phrases: str) -> str | None:
        if phrase := self.sees(*phrases):
            self.index += len(phrase.split())
        return phrase

    def expect(self, *phrases: str) -> str:
        if phrase := self.accept(*phrases):
            return phrase
        raise self.expected(" or ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1]))))

    def identifier(self, what: str) -> str:
        if not self.peek().is_name:
            raise self.expected(what)
        return self.next().value

    def text(self, what: str) -> str:
        """A string. BigQuery and Databricks also write one in double quotes, and BigQuery in three."""
        if self.peek().kind != "string" and not self.peek().text.startswith('"'):
            raise self.expected(f"{what} in quotes")
        token = self.next()
        is_triple = len(token.text) >= 6 and token.text[:3] == token.text[-3:] == '"""'
        return token.text[3:-3] if is_triple else token.value

    def integer(self, what: str) -> int:
        text = self.peek().text
        if self.peek().kind != "number" or not (text.isascii() and text.isdecimal()) or len(text) > 15:
            raise self.expected(what)
        return int(self.next().text)

    def until(self, *phrases: str) -> list[Token]:
        """All before one of these phrases or a closing bracket, outside brackets, or else before the end."""
        start, depth = self.index, 0
        while not self.done and (depth or not self.sees(*phrases)):
            if (depth := depth + nesting(self.peek())) < 0:
                break
            self.index += 1
        if depth > 0:
            raise self.expected("a closing bracket")
        return list(self.tokens[start : self.index])

    def expression(self, what: str, *before: str) -> list[Token]:
        if not (tokens := self.until(*before)):
            raise self.expected(what)
        return tokens

    def each(self) -> Iterator[None]:
        """Once for each item of a list with commas."""
        yield
        while self.accept(","):
            yield

    def listed(self, item: Callable[[], T]) -> list[T]:
        """A list in parentheses."""
        self.expect("(")
        found = [item() for _ in self.each()]
        if not self.accept(")"):
            raise self.expected("a comma or )")
        return found

    def refuse(self, advice_by_phrase: dict[str, str]) -> None:
        """What warehouses have and we lack, if it comes next."""
        if phrase := self.sees(*advice_by_phrase):
            raise self.unsupported(phrase.removesuffix(" ("), advice_by_phrase[phrase])

    def end(self) -> None:
        if not self.done:
            raise self.expected("the end of the statement")

    def where(self, token: Token | None = None) -> str:
        return place(self.script, (token or self.peek()).start)

    def expected(self, what: str) -> InvalidInput:
        found = "the end of the statement" if self.done else repr(self.peek().text[:40])
        hint = ' A name with a hyphen needs quotes: "my-name".' if found == "'-'" else ""
        return InvalidInput(f"syntax error at {self.where()}: expected {what}, and found {found}.{hint}")

    def unsupported(self, what: str, advice: str, token: Token | None = None) -> Refused:
        return Refused(f"{self.where(token)}: {what} is not supported. {advice}")
