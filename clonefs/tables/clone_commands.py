"""`clone` and `cp` as commands: the checks before their transaction, and what the user is told after it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from clonefs.catalog.entry import Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.catalog.transaction import Transaction
from clonefs.tables import addressing, clone, delta_log, history, mounts, names, selection
from clonefs.tables.cp import Copier, Operand
from clonefs.tables.engine import Engine, Progress, no_progress
from clonefs.tables.names import Name
from clonefs.tables.selection import Source


def run_clone(
    engine: Engine,
    target: Engine,
    name: Name,
    parts: Parts,
    options: clone.Options,
    *,
    deep: bool,
    progress: Progress = no_progress,
) -> list[str]:
    """Returns what the clone lacks."""

    def share(txn: Transaction) -> Source:
        clone.create(txn, source := selection.select(txn, name), parts, options)
        return source

    def make() -> list[Source]:
        if deep:
            from clonefs.tables.transfer import deep_clone

            source = deep_clone.run(engine, target, name, parts, options, progress)
        else:
            source = engine.land(share)
        return [source] if name.when is None else []

    return _run(engine, [name], make)


def run_cp(
    engine: Engine,
    sources: Sequence[str | os.PathLike[str]],
    destination: str | os.PathLike[str],
    *,
    recursive: bool,
    archive: bool,
    into: bool,
) -> list[str]:
    """Returns what the copies of whole tables lack."""

    def operand(path: str | os.PathLike[str], *, follow: bool) -> Operand:
        typed = os.fspath(path)
        return Operand(addressing.parts_of(engine, path, follow=follow or typed.endswith("/")), typed)

    def share(txn: Transaction) -> list[Source]:
        copier = Copier(txn, recursive=recursive, archive=archive)
        copier.copy(copied, target, into=into)
        return copier.cloned_heads

    copied = [operand(source, follow=not (recursive or archive)) for source in sources]
    target = operand(destination, follow=True)
    whole = [names.of_path(one.parts, engine.now()) for one in copied if 0 < len(one.parts) <= TABLE_DEPTH]
    return _run(engine, whole, lambda: engine.land(share))


def _run(engine: Engine, sources: Iterable[Name], make: Callable[[], list[Source]]) -> list[str]:
    """`make` returns the heads that it has cloned."""
    replies = engine.catch_up()
    for name in sources:
        delta_log.require_self_contained(engine, name)
    return [note for source in make() for table in source.tables() for note in _lacks(table, replies)]


def _lacks(table: Source, replies: list[mounts.Reply]) -> Iterator[str]:
    writing = [path for reply in replies for item, path in reply.writing if item == table.item.id]
    for path in writing:
        yield f"{'/'.join(path)} in {table.name} is open for writing, so its new bytes are not in the clone."
    if table.item.unfinished and not (writing and table.item.unfinished == "open"):
        yield (
            f"the head of {table.name} is partial: {history.WHY_UNFINISHED[table.item.unfinished]}."
            f" {table.name}@latest is its last whole version."
        )
