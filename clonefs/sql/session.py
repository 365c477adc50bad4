"""Running a script: which statement each word starts, and what lasts from one to the next."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import pyarrow as pa

from clonefs.errors import ClonefsError
from clonefs.sql import access, altering, changing, creating, queries, showing, tokens, upkeep
from clonefs.sql.context import Action, Context
from clonefs.sql.cursor import Cursor
from clonefs.tables import names
from clonefs.volume import Volume

_ROW_CHANGES = {"INSERT": changing.insert, "UPDATE": changing.update, "DELETE": changing.delete}
_STATEMENTS: dict[str, Callable[[Cursor], Action]] = {
    **_ROW_CHANGES,
    "TRUNCATE": changing.truncate,
    "CREATE": creating.create,
    "ALTER": altering.alter,
    "COMMENT": altering.comment,
    "DROP": upkeep.drop,
    "UNDROP": upkeep.undrop,
    "RESTORE": upkeep.restore,
    "VACUUM": upkeep.vacuum,
    "USE": upkeep.use,
    "DESCRIBE": showing.describe,
    "DESC": showing.describe,
    "SHOW": showing.show,
    "SUMMARIZE": partial(queries.select, prefix="SUMMARIZE "),
    "GRANT": partial(access.change, "grant"),
    "REVOKE": partial(access.change, "revoke"),
    "DENY": partial(access.change, "deny"),
}
_REFUSED = {
    "MERGE": "Use UPDATE … FROM and INSERT … WHERE NOT EXISTS on a clone, and publish that.",
    **dict.fromkeys(
        ("BEGIN", "START", "COMMIT", "ROLLBACK"),
        "Each statement is atomic. For several at once, change a clone and publish it.",
    ),
    **dict.fromkeys(
        ("COPY", "EXPORT", "IMPORT"), "Use `clonefs import`, `clonefs export` or read_csv in a query."
    ),
    "OPTIMIZE": "CREATE OR REPLACE TABLE … AS SELECT writes a table anew.",
    "REPLACE": "Use CREATE OR REPLACE.",
    **dict.fromkeys(
        ("ANALYZE", "ATTACH", "CALL", "DECLARE", "EXECUTE", "EXPLAIN", "INSTALL", "LOAD", "PRAGMA", "SET"),
        "`clonefs sql --help` lists the statements.",
    ),
}


def parse(script: str, statement: list[tokens.Token]) -> Action:
    """Looks at nothing but the text."""
    cursor = Cursor(script, statement)
    with_ = cursor.until(*_ROW_CHANGES, "MERGE", "SELECT", "FROM") if cursor.sees("WITH") else []
    cursor.refuse(_REFUSED)
    if with_ and (verb := cursor.accept(*_ROW_CHANGES)):
        action = _ROW_CHANGES[verb](cursor, with_)
    elif with_ or cursor.sees(*queries.OPENERS):
        action = queries.select(cursor := Cursor(script, statement))
    elif verb := cursor.accept(*_STATEMENTS):
        action = _STATEMENTS[verb](cursor)
    else:
        raise cursor.expected("a statement such as SELECT, CREATE or UPDATE")
    cursor.end()
    return action


class Session:
    """Keeps what `USE` chose. Not for several threads at once."""

    def __init__(self, volume: Volume, database: str | None = None) -> None:
        if database is not None:
            names.check_item_name(database, 1)
        self._context = Context(volume, database)

    def run(self, statements: str) -> pa.Table:
        """The rows of the last statement."""
        last = pa.table({})
        for last in self.results(statements):  # noqa: B007
            pass
        return last

    def results(self, script: str) -> Iterator[pa.Table]:
        """Run each statement, up to the first that fails. After a syntax error anywhere, none has run."""
        several = len(list(islice(tokens.statements(script), 2))) > 1
        # Twice, so that the tokens of a long script are never all in memory.
        for statement in tokens.statements(script) if several else ():
            parse(script, statement)
        for statement in tokens.statements(script):
            action = parse(script, statement)
            try:
                self._context.volume.engine.catch_up()
                result = action(self._context)
            except ClonefsError as error:
                if not several or str(error).startswith(("line ", "syntax error")):
                    raise
                raise type(error)(f"{tokens.place(script, statement[0].start)}: {error}") from error
            yield result
