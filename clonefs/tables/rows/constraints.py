"""Whether rows meet their table's constraints."""

from collections.abc import Iterable

import pyarrow as pa
from msgspec import Struct

from clonefs.catalog import btree
from clonefs.catalog.entry import is_data_file
from clonefs.catalog.metadata import Constraint, Metadata
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import NodeId
from clonefs.errors import ConstraintViolated
from clonefs.tables import inspection, namespace, reading
from clonefs.tables.engine import Engine
from clonefs.tables.names import Name
from clonefs.tables.reading import OpenTable, State, TableFile
from clonefs.tables.rows import columns
from clonefs.tables.rows.duck import Duck, QueryFailed, condition, identifier, literal
from clonefs.tables.rows.rows import Rows

_SHOWN_COLUMNS, _SHOWN_CHARACTERS = 20, 80


class Finding(Struct, frozen=True):
    name: str
    kind: str
    #: The constraint as SQL states it.
    definition: str
    #: How many rows break it. Every row of a repeated key counts.
    violations: int
    #: One of them: each column's value as text, or `None` for NULL.
    example: dict[str, str | None] | None = None


class Verdict(Struct, frozen=True):
    table: str
    ok: bool
    constraints: list[Finding]


def binding(constraints: Iterable[Constraint]) -> list[Constraint]:
    return [rule for rule in constraints if rule.kind in ("not_null", "check")]


def definition(rule: Constraint) -> str:
    if rule.kind == "check":
        return f"CHECK ({rule.expression})"
    return f"{rule.kind.replace('_', ' ').upper()} ({', '.join(rule.columns)})"


def shown(row: dict[str, str | None]) -> str:
    """A row in part of one line."""
    values = [f"{name} = {_cut(text)}" for name, text in list(row.items())[:_SHOWN_COLUMNS]]
    text = ", ".join(values + ["…"] * (len(row) > _SHOWN_COLUMNS))
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _cut(text: str | None) -> str:
    return "NULL" if text is None else text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)


def require_rows(duck: Duck, table: str, rules: Iterable[Constraint], rows: str) -> None:
    """`rows` names a DuckDB table or view."""
    if not (rules := binding(rules)):
        return
    cases = " ".join(f"WHEN {_breaks(rule)} THEN {number}" for number, rule in enumerate(rules))
    query = f"SELECT * FROM (SELECT CASE {cases} END AS broken FROM {rows}) WHERE broken IS NOT NULL LIMIT 1"
    for (number,) in duck.db.execute(query).fetchall():
        rule = rules[number]
        row = _example(duck, rule, _offenders(rule, rows)) or {}
        raise ConstraintViolated(
            f"a row breaks the constraint {rule.name} of {table}, {definition(rule)}, so nothing landed:"
            f" {shown(row)}. Mend such rows, or drop the constraint."
        )


def require_met(
    engine: Engine, name: str, metadata: Metadata, old_root: NodeId | None, new_root: NodeId | None
) -> None:
    """The data files that the second tree adds or changes must meet the constraints. Both are held."""

    def look(snap: Snapshot) -> tuple[State, list[TableFile]]:
        added = (
            (change.path, change.new)
            for change in inspection.file_changes(snap, old_root, new_root)
            if change.new and is_data_file(change.path, change.new)
        )
        # The tree may belong to no table yet, so the volume stands in for its item.
        item, parts = namespace.find(snap, ()), tuple(name.split(".", 2))
        state = State(Name(parts), item, new_root, btree.totals(snap, new_root), metadata)
        return state, list(reading.with_objects(snap, added))

    state, files = engine.read(look)
    if not files:
        return
    try:
        with OpenTable(engine, state) as opened, Duck(engine) as duck:
            require_rows(duck, name, metadata.constraints, _rows(duck, opened, files))
    except QueryFailed as error:
        raise ConstraintViolated(
            f"the constraints of {name} cannot be checked on its new files, so nothing landed: {error}"
        ) from error


def check(engine: Engine, name: Name) -> Verdict:
    findings = []
    with reading.open_table(engine, name) as opened:
        if rules := opened.state.metadata.constraints:
            with Duck(engine) as duck:
                rows = _rows(duck, opened, None)
                for rule in rules:
                    offenders = _offenders(rule, rows)
                    count = duck.count(f"SELECT count(*) FROM ({offenders})")
                    example = _example(duck, rule, offenders) if count else None
                    findings.append(Finding(rule.name, rule.kind, definition(rule), count, example))
    return Verdict(str(name), not any(finding.violations for finding in findings), findings)


def _rows(duck: Duck, opened: OpenTable, files: list[TableFile] | None) -> str:
    """A column that a constraint names is NULL once no file has it."""
    state = opened.state
    schema = duck.engine.read(lambda snap: columns.table_schema(snap, state.totals, state.metadata))
    for name in dict.fromkeys(name for rule in state.metadata.constraints for name in rule.columns):
        if name.lower() not in map(str.lower, schema.names):
            schema = schema.append(pa.field(name, pa.null()))
    return Rows(duck, opened, files, schema).view


def _breaks(rule: Constraint) -> str:
    if rule.kind == "check":
        return f"NOT {condition(rule.expression or '')}"
    return " OR ".join(f"{identifier(name)} IS NULL" for name in rule.columns)


def _offenders(rule: Constraint, rows: str) -> str:
    if binding([rule]):
        return f"FROM {rows} WHERE {_breaks(rule)}"
    key = ", ".join(map(identifier, rule.columns))
    # NULL equals nothing, so the join leaves out the keys that hold one.
    repeated = (
        f"FROM {rows} SEMI JOIN (SELECT {key} FROM {rows} GROUP BY {key} HAVING count(*) > 1) USING ({key})"
    )
    return repeated if rule.kind == "unique" else f"{repeated} UNION ALL FROM {rows} WHERE {_breaks(rule)}"


def _example(duck: Duck, rule: Constraint, offenders: str) -> dict[str, str | None] | None:
    """The constraint's own columns come first."""
    types = duck.types(offenders)
    names = sorted(types, key=lambda name: name not in rule.columns)
    quote = literal("'")
    values = [
        f"{quote} || {identifier(name)} || {quote}"
        if types[name] == "VARCHAR"
        else f"{identifier(name)}::VARCHAR"
        for name in names
    ]
    row = duck.db.execute(f"SELECT {', '.join(values)} FROM ({offenders}) LIMIT 1").fetchone()
    return dict(zip(names, row, strict=True)) if row else None
