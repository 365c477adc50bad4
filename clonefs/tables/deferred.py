"""Changes by path that wait for the end of a transaction, and that only their maker sees until then."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from threading import Lock
from typing import TypeVar

from msgspec import Struct

from clonefs.catalog.entry import Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.errors import Refused
from clonefs.tables import history, namespace
from clonefs.tables.engine import Engine

T = TypeVar("T")
Work = Callable[[Transaction], object]


class _Step(Struct, frozen=True):
    work: Work
    #: What it reads or changes, each with all that lies below it.
    paths: tuple[Parts, ...]


class Deferred:
    """Thread-safe. A look at a path rehearses the steps that bear on it, and rolls them back."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps: list[_Step] = []
        #: The numbers of the steps that name a path, and of those that name it or anything below it.
        self._at: defaultdict[Parts, list[int]] = defaultdict(list)
        self._within: defaultdict[Parts, list[int]] = defaultdict(list)
        #: For each path at or above a file that has been written, one such file.
        self._files: dict[Parts, Parts] = {}
        self._lock = Lock()

    def add(self, work: Work, *paths: Parts) -> None:
        """Raises now what `work` would. With no paths it is never rehearsed."""
        self._engine.require_outside_run()
        if paths:
            self._rehearse(self._leading_to(paths), work)
        with self._lock:
            for path in paths:
                self._at[path].append(len(self._steps))
                for depth in range(len(path) + 1):
                    self._within[path[:depth]].append(len(self._steps))
            self._steps.append(_Step(work, paths))

    def add_file(self, place: Work, path: Parts) -> None:
        """`place` finds its table at this point, though the file itself lands last."""
        self.add(place)
        self._files.update((path[:depth], path) for depth in range(len(path) + 1))

    def require_unwritten(self, *paths: Parts) -> None:
        """Before a step that would act on the old file in place of one that has been written."""
        for file in filter(None, map(self._files.get, paths)):
            raise Refused(
                f"this transaction has written {'/'.join(file)}, which lands at its end. Until then it cannot"
                " be appended to, copied, moved or removed."
            )

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def bears_on(self, path: Parts) -> bool:
        return bool(self._steps and self._leading_to((path,)))

    def origins(self, path: Parts) -> set[Parts]:
        """Where what will lie at `path` may lie now."""
        return {path, *(other for step in self._leading_to((path,)) for other in step.paths)}

    def read(self, path: Parts, work: Callable[[Snapshot], T]) -> T:
        """`work` looks only at `path` and below."""
        steps = self._leading_to((path,))
        return self._rehearse(steps, work) if steps else self._engine.read(work)

    def apply(self, txn: Transaction, files: list[Parts]) -> None:
        """First, what the steps' tables and those of `files` hold becomes a version of its own."""
        for parts in dict.fromkeys(path[:TABLE_DEPTH] for path in (*self._at, *files)):
            if (item := namespace.search(txn, parts)) and item.is_table:
                history.capture(txn, item)
        for step in self._steps:
            step.work(txn)

    def _leading_to(self, paths: tuple[Parts, ...]) -> list[_Step]:
        """The steps above, at or below the paths, and the earlier ones that those depend on."""
        found: set[int] = set()
        with self._lock:
            wanted = [(path, len(self._steps)) for path in paths]
            while wanted:
                path, before = wanted.pop()
                above = (self._at.get(path[:depth], ()) for depth in range(len(path)))
                for number in chain(self._within.get(path, ()), *above):
                    if number < before and number not in found:
                        found.add(number)
                        wanted += [(other, number) for other in self._steps[number].paths]
            return [self._steps[number] for number in sorted(found)]

    def _rehearse(self, steps: list[_Step], work: Callable[[Transaction], T]) -> T:
        def after_steps(txn: Transaction) -> T:
            for step in steps:
                step.work(txn)
            return work(txn)

        return self._engine.rehearse(after_steps)
