"""TBLPROPERTIES, OPTIONS and their like, as the settings of `clonefs set`."""

from collections.abc import Callable

from clonefs.errors import InvalidInput
from clonefs.sql import instants
from clonefs.sql.context import Context
from clonefs.sql.cursor import Cursor
from clonefs.tables import settings, times

_PROPERTIES = ("TBLPROPERTIES", "DBPROPERTIES", "WITH DBPROPERTIES", "PROPERTIES")
_OPTIONS = "expiration_timestamp, description, labels and max_time_travel_hours"
_REFUSED = {
    **dict.fromkeys(
        ("LOCATION", "MANAGED LOCATION"), "Data lives in the volume's store. See `clonefs export`."
    ),
    **dict.fromkeys(
        ("CLUSTER BY", "CLUSTERED BY", "SORTED BY"), "Use PARTITIONED BY, or ORDER BY in the query."
    ),
    **dict.fromkeys(("STORED AS", "ROW FORMAT", "DEFAULT COLLATE"), "Leave it out: files are Parquet."),
}


class Options:
    """The clauses of one statement."""

    def __init__(self) -> None:
        self._values: dict[str, settings.Value | Callable[[Context], settings.Value]] = {}

    def values(self, context: Context) -> dict[str, settings.Value]:
        return {key: value(context) if callable(value) else value for key, value in self._values.items()}

    def accept(self, cursor: Cursor) -> bool:
        """Read one clause, if one comes next."""
        cursor.refuse(_REFUSED)
        if cursor.accept(*_PROPERTIES):
            cursor.listed(lambda: self._property(cursor))
        elif cursor.accept("OPTIONS"):
            if not cursor.accept("( )"):
                cursor.listed(lambda: self._option(cursor))
        elif cursor.accept("COMMENT"):
            cursor.accept("=")
            self._set(cursor, "comment", cursor.text("a comment"))
        elif cursor.accept("DATA_RETENTION_TIME_IN_DAYS ="):
            self._set(cursor, "retention", f"{cursor.integer('a number of days')}d")
        elif cursor.peek().kind == "word" and cursor.peek(1).key == "=":
            advice = "Put a property of your own into TBLPROPERTIES."
            raise cursor.unsupported(f"the option {cursor.peek().text[:40]}", advice)
        else:
            return False
        return True

    def unset(self, cursor: Cursor) -> None:
        what = cursor.expect(*_PROPERTIES[:2], "COMMENT", "DATA_RETENTION_TIME_IN_DAYS")
        if what in _PROPERTIES:
            cursor.accept("IF EXISTS")
            cursor.listed(lambda: self._set(cursor, _key(cursor), None))
        else:
            self._set(cursor, "comment" if what == "COMMENT" else "retention", None)

    def _set(
        self, cursor: Cursor, key: str, value: settings.Value | Callable[[Context], settings.Value]
    ) -> None:
        if key in self._values:
            raise InvalidInput(f"{cursor.where()}: {key[:40]!r} is set twice. Keep one.")
        self._values[key] = value

    def _property(self, cursor: Cursor) -> None:
        key = _key(cursor)
        cursor.accept("=")
        if cursor.sees("TRUE", "FALSE"):
            self._set(cursor, key, cursor.next().key.lower())
        elif cursor.peek().kind == "number" or cursor.sees("-"):
            self._set(cursor, key, "".join(token.text for token in cursor.until(",")))
        else:
            self._set(cursor, key, cursor.text("a value"))

    def _option(self, cursor: Cursor) -> None:
        first, name = cursor.peek(), cursor.identifier("an option's name").lower()
        keys = {
            "expiration_timestamp": "expires",
            "description": "comment",
            "max_time_travel_hours": "retention",
        }
        if name not in (*keys, "labels"):
            raise cursor.unsupported(f"the option {name[:40]}", f"The options are {_OPTIONS}.", first)
        cursor.expect("=")
        if name == "labels":
            cursor.expect("[")
            for _ in cursor.each():
                self._label(cursor)
            cursor.expect("]")
        elif cursor.accept("NULL"):
            self._set(cursor, keys[name], None)
        elif name == "description":
            self._set(cursor, "comment", cursor.text("a description"))
        elif name == "max_time_travel_hours":
            self._set(cursor, "retention", f"{cursor.integer('a number of hours')}h")
        else:
            instant = instants.parse(cursor)
            self._set(cursor, "expires", lambda context: times.to_datetime(instant(context)))

    def _label(self, cursor: Cursor) -> None:
        cursor.expect("(")
        key = cursor.text("a label's name")
        cursor.expect(",")
        # Under a prefix, so that a label such as `owner` is not taken for the setting.
        self._set(cursor, f"label.{key}", cursor.text("a label's value"))
        cursor.expect(")")


def _key(cursor: Cursor) -> str:
    if cursor.peek().kind == "string":
        return cursor.next().value
    key = cursor.identifier("a property's name")
    while cursor.accept("."):
        key += "." + cursor.identifier("a property's name")
    return key
