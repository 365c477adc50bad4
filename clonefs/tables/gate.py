"""Constraints bind what lands at once, but rows are read outside any transaction."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from clonefs.catalog import nodes
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import NodeId
from clonefs.errors import Conflict
from clonefs.tables.engine import Engine

T = TypeVar("T")
_ATTEMPTS = 5
#: A table's name, its metadata, and two trees: the files that the second adds must meet the constraints.
_Question = tuple[str, Metadata, NodeId | None, NodeId | None]


class _Unchecked(Exception):
    pass


class Gate:
    def __init__(self) -> None:
        self.passed: list[_Question] = []
        self.waiting: list[_Question] = []

    def admit(self, name: str, metadata: Metadata, old: NodeId | None, new: NodeId | None) -> None:
        """Both trees were sealed before this transaction, since it is rolled back for the check."""
        binding = any(rule.kind in ("not_null", "check") for rule in metadata.constraints)
        if binding and old != new and (question := (name, metadata, old, new)) not in self.passed:
            self.waiting.append(question)


def _are_sealed(roots: tuple[NodeId | None, ...], snap: Snapshot) -> bool:
    return all(root is None or nodes.load(snap, root).sealed for root in roots)


def land(engine: Engine, seal: Callable[[Transaction], object], work: Callable[[Transaction, Gate], T]) -> T:
    """Run `work` as a command once every tree that it admits is checked. `seal` comes before each try."""
    gate = Gate()

    def guarded(txn: Transaction) -> T:
        gate.waiting.clear()
        result = work(txn, gate)
        if gate.waiting:
            raise _Unchecked
        return result

    engine.catch_up()
    for _ in range(_ATTEMPTS):
        with engine.lease.looking():
            engine.write(seal)
            try:
                result = engine.write(guarded)
            except _Unchecked:
                from clonefs.tables.rows import constraints

                for question in gate.waiting:
                    # A head that was written just after `seal` can still change in place, once checked.
                    if engine.read(partial(_are_sealed, question[2:])):
                        constraints.require_met(engine, *question)
                        gate.passed.append(question)
                continue
        engine.announce()
        return result
    raise Conflict(
        "the tables kept changing while their constraints were checked, so nothing landed. Try again."
    )
