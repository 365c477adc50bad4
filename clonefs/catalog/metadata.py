"""What a table says about itself. It is versioned and cloned with the files, and is a stored format."""

from typing import Literal

from msgspec import Struct


class Constraint(Struct, frozen=True, omit_defaults=True):
    """`not_null` and `check` bind writes; keys are informational."""

    name: str
    kind: Literal["not_null", "check", "primary_key", "unique"]
    columns: tuple[str, ...] = ()
    #: A `check`'s condition, in DuckDB's SQL.
    expression: str | None = None


class Metadata(Struct, frozen=True, omit_defaults=True):
    #: Declared columns, as a serialized Arrow schema. Columns found only in files come after them.
    declared_schema: bytes | None = None
    partition_columns: tuple[str, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    properties: dict[str, str] = {}
    comment: str | None = None
    column_comments: dict[str, str] = {}
