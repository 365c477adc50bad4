"""One name in a directory, and the totals that ride up the tree. These are stored formats."""

import stat
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from clonefs.catalog.values import Format, NodeId, ObjectId, SchemaId

#: A path inside a table, one name per part.
Parts = tuple[str, ...]

TableFormat = Literal["Delta", "Iceberg", "Hudi"]
# Bits of `Totals.signs`. Iceberg takes two steps: such a file, then a directory `metadata` around it.
_DELTA, _ICEBERG, _HUDI, _METADATA_JSON = 1, 2, 4, 8
_SIGN_OF_DIRECTORY = {"_delta_log": _DELTA, ".hoodie": _HUDI}


class Attributes(Struct, frozen=True, array_like=True, gc=False):
    """What `stat` and `getxattr` show, besides the size. Times are nanoseconds."""

    mode: int = 0
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    ctime: int = 0
    #: When the owner was set, in the catalog's time. A later clone of the table overrides the owner.
    owned: int = 0
    atime: int | None = None
    xattrs: tuple[tuple[bytes, bytes], ...] = ()


class Totals(Struct, frozen=True, array_like=True, gc=False):
    """Sums over everything below a node."""

    files: int = 0
    bytes: int = 0
    foreign_bytes: int = 0
    data_files: int = 0
    counted_rows: int = 0
    #: Data files whose footer cannot be read.
    uncounted: int = 0
    #: Files that would be data if they were Parquet: CSV, JSON, a README.
    other_files: int = 0
    #: Files that show a writer at work: footerless Parquet, and whatever is in a job's scratch directory.
    unfinished: int = 0
    schemas: tuple[SchemaId, ...] = ()
    #: The keys of the `key=value` directories that lead to data files, outermost first.
    partition_keys: tuple[str, ...] = ()
    #: Signs of another table format.
    signs: int = 0
    #: The parts of the longest path.
    depth: int = 0

    @property
    def table_format(self) -> TableFormat | None:
        """The format whose own log, and not the files, says what the rows are."""
        if self.signs & _ICEBERG:
            return "Iceberg"
        if self.signs & _DELTA:
            return "Delta"
        return "Hudi" if self.signs & _HUDI else None

    @property
    def rows(self) -> int | None:
        if self.table_format or self.uncounted or (self.other_files and not self.data_files):
            return None
        return self.counted_rows


NOTHING = Totals()


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A file, directory, symlink or special file. Above the leaves: a child node, under its first name."""

    name: str
    attributes: Attributes = Attributes()
    #: A directory's root node; an empty directory has none.
    child: NodeId | None = None
    totals: Totals | None = None
    #: A file's bytes; an empty file has none.
    object: ObjectId | None = None
    size: int = 0
    format: Format = Format.OTHER
    rows: int | None = None
    schema: SchemaId | None = None
    foreign: bool = False
    #: A symlink's target.
    target: bytes | None = None
    #: A device file's number.
    device: int = 0

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.attributes.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.attributes.mode)

    def has_content_of(self, other: "Entry") -> bool:
        """Whether both are the same kind of thing and, unless directories, read the same."""
        return stat.S_IFMT(self.attributes.mode) == stat.S_IFMT(other.attributes.mode) and (
            (self.object, self.target, self.device) == (other.object, other.target, other.device)
        )


def is_hidden(name: str, *, directory: bool) -> bool:
    """Whether readers of a table pass over this name."""
    return name[0] in "_." and not (directory and "=" in name and not is_scratch(name))


def is_scratch(name: str) -> bool:
    return name == "_temporary" or name.startswith(".spark-staging-")


def is_data_file(path: Parts, entry: Entry) -> bool:
    return (
        entry.format is Format.PARQUET
        and not is_hidden(path[-1], directory=False)
        and not any(is_hidden(name, directory=True) for name in path[:-1])
    )


def add_up(entries: Iterable[Entry]) -> Totals:
    """The totals of a node with these entries."""
    files = size = foreign = data_files = rows = uncounted = others = unfinished = signs = depth = 0
    schemas: dict[SchemaId, None] = {}
    keys: dict[str, None] = {}
    for entry in entries:
        if (below := entry.totals) is not None:
            depth = max(depth, below.depth + entry.is_directory)
            files += below.files
            size += below.bytes
            foreign += below.foreign_bytes
            if not entry.is_directory:
                signs |= below.signs
            elif is_hidden(entry.name, directory=True):
                unfinished += below.files if is_scratch(entry.name) else below.unfinished
                signs |= _SIGN_OF_DIRECTORY.get(entry.name, 0)
                continue
            else:
                signs |= below.signs & ~_METADATA_JSON
                if below.signs & _METADATA_JSON and entry.name == "metadata":
                    signs |= _ICEBERG
                if below.data_files and entry.name.find("=") > 0:
                    keys[entry.name.partition("=")[0]] = None
            keys.update(dict.fromkeys(below.partition_keys))
            data_files += below.data_files
            rows += below.counted_rows
            uncounted += below.uncounted
            others += below.other_files
            unfinished += below.unfinished
            schemas.update(dict.fromkeys(below.schemas))
        elif not entry.is_directory:
            files += 1
            size += entry.size
            if entry.foreign:
                foreign += entry.size
            if entry.format is Format.FOOTERLESS:
                unfinished += 1
            elif is_hidden(entry.name, directory=False):
                continue
            elif entry.format is Format.PARQUET:
                data_files += 1
                rows += entry.rows or 0
                uncounted += entry.rows is None
                if entry.schema is not None:
                    schemas[entry.schema] = None
            elif entry.size:
                others += 1
                if entry.name.endswith((".metadata.json", ".metadata.json.gz")):
                    signs |= _METADATA_JSON
    counts = (files, size, foreign, data_files, rows, uncounted, others, unfinished)
    return Totals(*counts, tuple(schemas), tuple(keys), signs, max(depth, 1))


class Node(Struct, frozen=True):
    """A node of one directory's B-tree, with its entries in order. Leaves are level 0."""

    id: NodeId
    level: int
    sealed: bool
    entries: list[Entry]
