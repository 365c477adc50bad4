"""What a purge ends, and how it is told to the user."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from clonefs.catalog.entry import Entry, Parts
from clonefs.catalog.items import Item
from clonefs.catalog.versions import Version

_SHOWN = 10


class PurgedTable(Struct, frozen=True):
    name: str
    dropped: bool
    versions: list[int]
    #: They go with their versions.
    tags: list[str]
    #: Taken out of its head.
    rows: int


class Survivor(Struct, frozen=True):
    """Somewhere that the data is, or may be, after the purge."""

    kind: Literal[
        "protected", "format", "partial", "foreign", "unchecked", "open", "bucket", "host", "catalog", "busy"
    ]
    message: str


class Purge(Struct, frozen=True):
    tables: list[PurgedTable]
    versions_ended: int
    #: The size of the objects that leave the store.
    bytes_ended: int
    survivors: list[Survivor]
    #: Tables that keep files of the ended versions as their own. Nothing of theirs changes.
    shared_with: list[str] = []
    #: False for a plan.
    done: bool = False


class Ending(Struct, frozen=True):
    """What one table loses."""

    parts: Parts
    item: Item
    versions: list[Version]
    #: The files of its head that hold rows to purge, with how many, and the empty partitions of such rows.
    files: list[tuple[Parts, Entry, int]] = []

    def report(self) -> PurgedTable:
        numbers = {version.number for version in self.versions}
        tags = sorted(tag for tag, number in self.item.tags.items() if number in numbers)
        rows = sum(rows for _, _, rows in self.files)
        return PurgedTable(".".join(self.parts), self.item.dropped is not None, sorted(numbers), tags, rows)


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _SHOWN:,} more" if len(ordered) > _SHOWN else ""
    return ", ".join(ordered[:_SHOWN]) + more


def protected(name: str) -> Survivor:
    return Survivor("protected", f"{name} is protected. Lift that with `clonefs set`, and purge again.")
