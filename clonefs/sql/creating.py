"""CREATE: clones in each warehouse's words, tables, schemas and databases."""

from collections.abc import Callable

import pyarrow as pa
from msgspec import Struct, field

from clonefs.catalog.entry import NOTHING, Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.catalog.metadata import Constraint, Metadata
from clonefs.catalog.transaction import Transaction
from clonefs.errors import AlreadyExists, InvalidInput, Refused
from clonefs.sql import elements, names, queries
from clonefs.sql.context import Action, Context, report, status
from clonefs.sql.cursor import Cursor
from clonefs.sql.options import Options
from clonefs.sql.queries import Query
from clonefs.tables import clone, clone_commands, namespace, settings
from clonefs.tables.names import LEVELS, Name
from clonefs.tables.rows import row_changes
from clonefs.tables.rows.definitions import Definition
from clonefs.tables.rows.duck import Duck
from clonefs.tables.rows.row_changes import Change

_Making = Callable[[Context, Parts], pa.Table]
_NOT_CREATED = {
    **dict.fromkeys(
        ("VIEW", "MATERIALIZED VIEW", "SECURE VIEW", "TEMP VIEW", "TEMPORARY VIEW", "DYNAMIC TABLE"),
        "There are no views, nor clones of views. Use CREATE TABLE … AS SELECT.",
    ),
    **dict.fromkeys(
        ("TEMP", "TEMPORARY", "TRANSIENT", "VOLATILE"),
        "Give the table OPTIONS (expiration_timestamp = …), or a short retention.",
    ),
    "EXTERNAL": "Use `clonefs import --in-place`.",
    **dict.fromkeys(
        (
            "INDEX",
            "UNIQUE INDEX",
            "FUNCTION",
            "MACRO",
            "PROCEDURE",
            "SEQUENCE",
            "STAGE",
            "STREAM",
            "ROLE",
            "USER",
        ),
        "Only tables, schemas and databases can be created.",
    ),
}


def create(cursor: Cursor) -> Action:
    replacing = bool(cursor.accept("OR REPLACE"))
    cursor.refuse(_NOT_CREATED)
    snapshot = bool(cursor.accept("SNAPSHOT"))
    depth = names.level(cursor)
    if replacing and cursor.sees("IF NOT EXISTS"):
        raise InvalidInput(f"{cursor.where()}: OR REPLACE and IF NOT EXISTS contradict each other. Keep one.")
    if_missing = bool(cursor.accept("IF NOT EXISTS"))
    typed = names.present(cursor, f"a {LEVELS[depth]}'s name")
    if snapshot or cursor.sees("CLONE", "DEEP", "SHALLOW", "AS CLONE"):
        make = _clone(cursor, depth, replacing=replacing, read_only=snapshot)
    elif depth == TABLE_DEPTH:
        make = _table(cursor, replacing)
    elif replacing:
        raise cursor.unsupported(f"OR REPLACE of a {LEVELS[depth]} without CLONE", "Drop it first.")
    else:
        make = _container(cursor)

    def run(context: Context) -> pa.Table:
        parts = names.parts_of(context, typed, depth)
        try:
            if not (if_missing and names.exists(context, parts)):
                return make(context, parts)
        except AlreadyExists as error:
            if not (if_missing and names.exists(context, parts)):
                raise AlreadyExists(str(error).replace("add --replace", "say OR REPLACE")) from error
        return status(f"{'.'.join(parts)} already exists, and is left as it is.")

    return run


def _clone(cursor: Cursor, depth: int, *, replacing: bool, read_only: bool) -> _Making:
    deep = cursor.expect("CLONE", "SHALLOW CLONE", "DEEP CLONE", "AS CLONE OF") == "DEEP CLONE"
    if cursor.sees("VIEW") and cursor.peek(1).is_name:
        raise cursor.unsupported("a clone of a VIEW", "Use CREATE TABLE … AS SELECT.")
    source = names.versioned(cursor, f"a {LEVELS[depth]}'s name")
    if source.is_view:
        raise Refused(f"{source} is a view, which cannot be cloned. Use CREATE TABLE … AS SELECT.")
    options = Options()
    # A clone always has its base's grants.
    while options.accept(cursor) or cursor.accept("COPY GRANTS"):
        pass
    cursor.refuse(
        dict.fromkeys(("IGNORE", "WHERE", "PARTITIONED BY", "PARTITION BY"), "A clone is of the whole.")
    )

    def make(context: Context, parts: Parts) -> pa.Table:
        engine, name = context.volume.engine, names.name_of(context, source, depth)
        chosen = clone.Options(replacing, read_only, settings=options.values(context))
        notes = clone_commands.run_clone(engine, engine, name, parts, chosen, deep=deep)
        return status(" ".join([f"Cloned {name} to {'.'.join(parts)}.", *notes]))

    return make


def _container(cursor: Cursor) -> _Making:
    options = Options()
    while options.accept(cursor):
        pass

    def make(context: Context, parts: Parts) -> pa.Table:
        values = options.values(context)

        def work(txn: Transaction) -> None:
            namespace.require_free(txn, namespace.make_parents(txn, parts), parts[-1])
            settings.apply(txn, namespace.make_parents(txn, (*parts, "")), values)

        context.volume.engine.command(work)
        return status(f"Created the {LEVELS[len(parts)]} {'.'.join(parts)}.")

    return make


class _Layout(Struct):
    columns: list[elements.Column] = []
    constraints: list[Constraint] = []
    keys: list[str] = []
    options: Options = field(default_factory=Options)

    def element(self, cursor: Cursor) -> None:
        if cursor.sees(*elements.CONSTRAINT_OPENERS):
            self.constraints.append(elements.constraint(cursor))
        else:
            self.columns.append(elements.column(cursor))

    def key(self, cursor: Cursor, *, may_define: bool) -> None:
        """Hive gives a partition column's type here, and not among the others."""
        if cursor.peek(1).key == "(":
            raise cursor.unsupported("partitioning by an expression", "Make it a column, and name that.")
        if may_define and cursor.peek(1).is_name:
            self.columns.append(elements.column(cursor))
            self.keys.append(self.columns[-1].name)
        else:
            self.keys.append(cursor.identifier("a column's name"))

    def accept(self, cursor: Cursor) -> bool:
        if cursor.accept("PARTITIONED BY", "PARTITION BY"):
            if cursor.sees("("):
                cursor.listed(lambda: self.key(cursor, may_define=True))
            else:
                for _ in cursor.each():
                    self.key(cursor, may_define=False)
        elif cursor.accept("USING"):
            if not cursor.accept("PARQUET", "DELTA"):
                advice = "Every table is Parquet, and can be read as Delta."
                raise cursor.unsupported(f"USING {cursor.peek().text[:40]}", advice)
        else:
            return self.options.accept(cursor)
        return True


def _table(cursor: Cursor, replacing: bool) -> _Making:
    cursor.refuse(dict.fromkeys(("LIKE", "COPY"), "Use CLONE, and TRUNCATE if you want no rows."))
    layout = _Layout()
    if cursor.sees("("):
        cursor.listed(lambda: layout.element(cursor))
    while layout.accept(cursor):
        pass
    if cursor.sees("CLONE", "DEEP CLONE", "SHALLOW CLONE", "AS CLONE"):
        raise cursor.unsupported(
            "a CLONE with columns or clauses before it", "Put options after the base's name."
        )
    query = Query(cursor.script, queries.read(cursor)) if cursor.accept("AS") else None
    if not query and not layout.columns:
        raise cursor.expected("columns in parentheses, AS SELECT or CLONE")

    def attempt(context: Context, parts: Parts) -> Change:
        with Duck(context.volume.engine) as duck:
            definition = Definition(duck, ".".join(parts), pa.schema([]), NOTHING, Metadata())
            bound = query.bind(context, duck) if query else None
            if bound and not layout.columns:
                for name, kind in bound.columns():
                    definition.add_column(name, kind)
            elements.define(definition, layout.columns, layout.constraints)
            definition.partition_by(layout.keys)
            return row_changes.create(
                parts,
                definition,
                (lambda staged: bound.run(f"INSERT INTO {staged} ")) if bound else None,
                layout.options.values(context),
                replacing=replacing,
                source=bound.rows.get(Name(parts)) if bound else None,
            )

    return lambda context, parts: report(row_changes.retrying(lambda: attempt(context, parts)))
