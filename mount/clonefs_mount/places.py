"""Where an inode lies: in a head, in a version, or in a table's Delta view. These calls block."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import ItemId
from clonefs.tables import locations
from clonefs.tables.locations import Found, Location
from clonefs.tables.names import DELTA_SUFFIX

if TYPE_CHECKING:
    from clonefs.delta.view import DeltaView

_PAGE = 512


class DeltaPath(Struct, frozen=True):
    item: ItemId
    path: Parts
    view: "DeltaView"


Where = Location | DeltaPath


def find(snap: Snapshot, directory: Where, names: Sequence[str]) -> list[Found | None]:
    if isinstance(directory, DeltaPath):
        entries = (directory.view.lookup((*directory.path, name)) for name in names)
        return [Found(entry) if entry else None for entry in entries]
    found = locations.lookup_all(snap, directory, names)
    return [known or _delta_root(snap, directory, name) for name, known in zip(names, found, strict=True)]


def _delta_root(snap: Snapshot, directory: Location, name: str) -> Found | None:
    if name.endswith(DELTA_SUFFIX) and name.count("@") == 1:
        table = locations.lookup(snap, directory, name.removesuffix(DELTA_SUFFIX))
        if table and table.item and locations.is_table(snap, table.item):
            return replace(table, entry=replace(table.entry, name=name))
    return None


def page(snap: Snapshot, directory: Where, after: str) -> tuple[list[Found], bool]:
    """The next entries in name order, and whether they are the last."""
    if isinstance(directory, DeltaPath):
        return [Found(entry) for entry in directory.view.listing(directory.path) if entry.name > after], True
    found = locations.listing(snap, directory, after, _PAGE)
    return found, len(found) < _PAGE
