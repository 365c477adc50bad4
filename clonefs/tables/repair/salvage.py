"""`recover --salvage`: a sound catalog out of the rows that a damaged journal still gives.

A table keeps only versions that are whole. All else goes to a new database that only its owner can enter.
"""

import os
import stat
from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import btree, counts, items, nodes, versions
from clonefs.catalog.entry import Attributes, Entry
from clonefs.catalog.items import ROOT, TABLE_DEPTH, Item
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId, NodeId
from clonefs.catalog.versions import Version
from clonefs.tables import history, namespace, retention
from clonefs.tables.names import LEVELS
from clonefs.tables.repair.remains import Remains, holding
from clonefs.tables.times import LONGEST

#: The schemas of that database: for what is left of a table, and for what has lost its name.
INCOMPLETE, UNNAMED = "incomplete", "unnamed"
_NO_METADATA = Metadata()


class Loss(Struct, frozen=True):
    #: The database, schema or table that it concerns.
    name: str
    message: str
    #: The files of the table's newest version that were not found. `*` stands for names that are gone.
    paths: list[str] = []


def mend(txn: Transaction, database: str, keys: set[str]) -> list[Loss]:
    """Make the replayed rows agree. `keys` are the store's. The caller then sets the heads and recounts."""
    losses = _stand_in_for_lost_items(txn, database) + _untangle_names(txn)
    remains = Remains(txn)
    for table in items.everything(txn):
        if table.is_table:
            losses += _mend_table(txn, table, remains, database)
    return losses + _keep_loose_trees(txn, database, keys)


def private_directory(txn: Transaction) -> Attributes:
    """Whatever guarded these files is lost with their names."""
    return Attributes(stat.S_IFDIR | 0o700, os.geteuid(), os.getegid(), txn.now, txn.now, txn.now)


def add_table(
    txn: Transaction, parts: tuple[str, str, str], root: NodeId | None, metadata: Metadata = _NO_METADATA
) -> str:
    table = namespace.new_item(txn, _schema(txn, *parts[:2]), parts[2], private_directory(txn))
    nodes.seal(txn, root)
    history.begin(
        txn, replace(table, head=root, totals=btree.totals(txn, root), metadata=metadata), "salvage"
    )
    return ".".join(parts)


def _schema(txn: Transaction, *names: str) -> Item:
    item = namespace.by_id(txn, ROOT)
    for name in names:
        item = items.child(txn, item.id, name) or items.save(
            txn, None, namespace.new_item(txn, item, name, private_directory(txn))
        )
    return item


def _stand_in_for_lost_items(txn: Transaction, database: str) -> list[Loss]:
    known = {item.id: item for item in items.everything(txn)}
    depths = {ROOT: 0} | {item.parent: item.depth - 1 for item in known.values() if item.depth}
    depths |= {row[0]: TABLE_DEPTH for row in txn.db.rows("SELECT DISTINCT item FROM versions")}
    losses = []
    for depth, lost in sorted((depth, item) for item, depth in depths.items() if item not in known):
        parent = _schema(txn, *(database, UNNAMED)[: depth - 1]).id if depth else ItemId(0)
        name = f"{LEVELS[depth]}_{lost}" if depth else ""
        # A shorter retention than the lost one would let the collector finish what the damage began.
        item = Item(lost, parent, name, depth, private_directory(txn), txn.now, retention=LONGEST)
        if kept := versions.everything(txn, lost):
            whole = max((version.number for version in kept if version.kind != "partial"), default=0)
            item = replace(item, version=kept[-1].number, whole_version=whole, metadata=kept[-1].metadata)
        message = (
            f"its {'name, ' * bool(depth)}settings and permissions are lost. It is private to this user, and"
            " keeps its history until you set a retention."
        )
        losses.append(Loss(namespace.full_name(txn, items.save(txn, None, item)), message))
    return losses


def _untangle_names(txn: Transaction) -> list[Loss]:
    """A row that has missed a drop, an undrop or a rename may contradict the newer ones."""
    losses = []
    for item in items.everything(txn):
        for link in namespace.lineage(txn, item) if item.dropped is None else ():
            if link.dropped is not None:
                items.update(txn, link, dropped=None, removed=False, due=None, expires=None)
                losses.append(Loss(namespace.full_name(txn, link), "it is back, as what it holds is."))
    rivals = defaultdict(list)
    for item in items.everything(txn):
        if item.dropped is None:
            rivals[item.parent, item.name].append(item)
    for named in rivals.values():
        named.sort(key=lambda item: max(item.made_by, item.moved.transaction if item.moved else 0))
        for item in named[:-1]:
            message = f"it was {namespace.full_name(txn, item)}, until a drop or a rename that is lost."
            losses.append(
                Loss(namespace.full_name(txn, items.update(txn, item, name=_unique(item))), message)
            )
    return losses


def _unique(item: Item) -> str:
    return f"{item.name[:50]}_{item.id}"


def _mend_table(txn: Transaction, table: Item, remains: Remains, database: str) -> list[Loss]:
    name, is_live = namespace.full_name(txn, table), table.dropped is None
    known = {version.number: version for version in versions.everything(txn, table.id)}
    whole = {number: version for number, version in known.items() if remains.is_whole(version.root)}
    versions.delete(txn, [known[number].id for number in known.keys() - whole.keys()])
    current = {table.version, table.whole_version} - {0}
    is_intact = current <= whole.keys()
    if is_intact and is_live:
        versions.set_ended(txn, table.id, current, None, None)
    # Nobody knows when these ended. No instant may pick them for a lost one, and no retention end them.
    cut_off = [v for n, v in whole.items() if v.ended is None and not (is_intact and n in current)]
    for version in cut_off:
        versions.set_ended(txn, table.id, [version.number], version.time + 1, None)
    tags = {tag: number for tag, number in table.tags.items() if number in whole}
    tags |= {f"salvaged-v{version.number}": version.number for version in cut_off}
    is_retained = table.dropped is None or table.dropped + retention.of(txn, table) > txn.now
    expected = {*known, *table.tags.values(), *(current if is_retained else ())}
    expected |= {version.number + 1 for version in cut_off if version.number < table.version}
    lost = sorted(expected - whole.keys())
    if tags != table.tags:
        table = items.update(txn, table, tags=tags)
    if not lost:
        return []
    said = [f"{_numbers(lost)} {'is' if len(lost) == 1 else 'are'} lost."]
    paths: list[str] = []
    if not is_intact:
        said.append(_go_back(txn, table, whole, said[0]))
        newest = known.get(table.version)
        if is_live and newest and table.version not in whole and (root := remains.of(newest.root, paths)):
            kept = add_table(txn, (database, INCOMPLETE, _unique(table)), root, newest.metadata)
            said.append(f"What is left of v{newest.number} is {kept}.")
    return [Loss(name, " ".join(said), list(dict.fromkeys(paths)))]


def _numbers(numbers: list[int]) -> str:
    among = set(numbers)
    firsts, lasts = ([n for n in numbers if n + step not in among] for step in (-1, 1))
    return ", ".join(f"v{a}" if a == b else f"v{a}-v{b}" for a, b in zip(firsts, lasts, strict=True))


def _go_back(txn: Transaction, table: Item, whole: dict[int, Version], why: str) -> str:
    if not whole:
        # Left empty, it would pass for a table with no rows.
        items.delete(txn, table)
        return "The table is gone, as no version of it is whole."
    finished = [number for number, version in whole.items() if version.kind != "partial"]
    back = whole[max(finished or whole)]
    if table.dropped is not None:
        items.update(txn, table, version=max(whole), whole_version=max(finished, default=0))
        return f"An undrop gives v{back.number}."
    again = items.update(
        txn, table, head=back.root, totals=back.totals, metadata=back.metadata, whole_version=0
    )
    history.commit(txn, again, "salvage", f"{why} This is v{back.number} again.")
    return f"The table is as it was at v{back.number}."


def _keep_loose_trees(txn: Transaction, database: str, keys: set[str]) -> list[Loss]:
    """Trees of no version still have the paths of their files. The newest that has a file keeps it."""
    # A lost record may be the collector's, and then its garbage is back without its bytes.
    ours = txn.db.stream("SELECT id, key FROM objects WHERE source IS NULL")
    remains = Remains(txn, [stored for rows in ours for stored, key in rows if key not in keys])
    for (root,) in txn.db.rows("SELECT DISTINCT root FROM versions"):
        remains.adds_files(root)
    loose = txn.db.rows(f"SELECT id FROM nodes WHERE {counts.TRUE_COUNT['nodes']} = 0 ORDER BY id DESC")
    kept = {
        str(node): holding(txn, Entry(str(node), private_directory(txn)), remains.of(node, []))
        for (node,) in loose
        if remains.adds_files(node)
    }
    if not kept:
        return []
    name = add_table(txn, (database, UNNAMED, "directories"), btree.apply(txn, None, kept))
    return [Loss(name, "these directories have files that no table has any more.")]
