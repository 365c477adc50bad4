"""`clone` as a command: the checks before its transaction, and what the user must be told after it."""

from collections.abc import Iterable

from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Transaction
from clonefs.tables import clone, delta_log, history, mounts, reading
from clonefs.tables.engine import Engine, Progress
from clonefs.tables.names import Name


def run(
    engine: Engine,
    target: Engine,
    name: Name,
    parts: Parts,
    options: clone.Options,
    *,
    deep: bool,
    progress: Progress,
) -> list[str]:
    def share(txn: Transaction) -> clone.Source:
        source = clone.select(txn, name)
        clone.create(txn, source, parts, options)
        return source

    replies = reading.catch_up(engine)
    delta_log.require_self_contained(engine, name)
    if deep:
        from clonefs.tables.transfer import deep_clone

        source = deep_clone.run(engine, target, name, parts, options, progress)
    else:
        source = engine.write(share)
        engine.announce()
    return notes([source], replies) if name.when is None else []


def notes(sources: Iterable[clone.Source], replies: list[mounts.Reply]) -> list[str]:
    """What clones of these heads lack."""
    said = []
    for table in (table for source in sources for table in source.tables()):
        writing = [path for reply in replies for item, path in reply.writing if item == table.item.id]
        for path in writing:
            said.append(
                f"{'/'.join(path)} in {table.name} is open for writing, so its new bytes are not in the"
                " clone."
            )
        if table.item.unfinished and not (writing and table.item.unfinished == "open"):
            said.append(
                f"the head of {table.name} is partial: {history.WHY_UNFINISHED[table.item.unfinished]}."
                f" {table.name}@latest is its last whole version."
            )
    return said
