"""A consistent view of the catalog, and a change to it."""

from collections import Counter
from collections.abc import Container
from copy import copy
from functools import cached_property
from threading import Lock

from cachetools import LRUCache
from msgspec import Struct

from clonefs.catalog import migrations
from clonefs.catalog.connection import Connection
from clonefs.catalog.entry import Node, Parts
from clonefs.catalog.values import ItemId, LeaseId, NodeId, ObjectId

#: The view that everybody shares. Any other view is the id of the lease that owns it.
SHARED = LeaseId(0)
_CACHED_NODES = 2048


class Clock:
    """The database's clock, moved on by whatever a test has added."""

    def __init__(self) -> None:
        self.offset_ns = 0

    def advance(self, *, days: float = 0, hours: float = 0, minutes: float = 0, seconds: float = 0) -> None:
        self.offset_ns += int((((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 10**9)


class VolumeRow(Struct):
    """The one row that every write transaction reads first and writes last."""

    format: int
    id: str
    #: Where the store was when the catalog was made, for hosts that join.
    store: str
    endpoint: str | None
    identity: str
    #: Why this catalog may no longer write.
    superseded: str | None
    seq: int
    time: int
    next_id: int
    queued_record: int
    stored_record: int
    checkpoint_record: int
    last_gc: int | None


VOLUME_COLUMNS = VolumeRow.__struct_fields__


class Actor(Struct, frozen=True):
    """Who makes a change."""

    author: str = ""
    uid: int = 0
    gid: int = 0
    umask: int = 0o022
    #: Tells one writing process from another; 0 if unknown.
    process: int = 0
    view: LeaseId = SHARED
    #: A mount's mark on the changes that its own inodes already show.
    source: int = 0
    lease: LeaseId | None = None
    #: What that lease uses now, which may be ahead of its last renewal.
    pins: Container[int] = frozenset()


class SealedNodes:
    """Recently read sealed nodes. They never change, so any snapshot may use them."""

    def __init__(self) -> None:
        self._nodes: LRUCache[NodeId, Node] = LRUCache(_CACHED_NODES)
        self._lock = Lock()

    def get(self, node: NodeId) -> Node | None:
        with self._lock:
            return self._nodes.get(node)

    def add(self, node: Node) -> None:
        with self._lock:
            self._nodes[node.id] = node


class Snapshot:
    """The catalog at one instant."""

    def __init__(self, db: Connection, location: str, clock: Clock, sealed: SealedNodes, view: LeaseId):
        self.db = db
        self.view = view
        self.sealed_nodes = sealed
        self.location = location
        self._clock = clock

    @cached_property
    def _volume_and_clock(self) -> tuple[VolumeRow, int]:
        [(*columns, now)] = self.db.rows(f"SELECT {', '.join(VOLUME_COLUMNS)}, now_ns() FROM volume")
        volume = VolumeRow(*columns)
        migrations.require_known(volume.format, self.location)
        # Whole microseconds, so that a time that we print names exactly that time.
        return volume, (now + self._clock.offset_ns) // 1000 * 1000

    @property
    def volume(self) -> VolumeRow:
        return self._volume_and_clock[0]

    @property
    def now(self) -> int:
        volume, clock = self._volume_and_clock
        return max(volume.time, clock)

    def in_view(self, view: LeaseId) -> "Snapshot":
        """The same instant, with the items of another view, for reading."""
        other = copy(self)
        other.view = view
        return other

    def cached_node(self, node: NodeId) -> Node | None:
        return self.sealed_nodes.get(node)

    def cache_node(self, node: Node) -> None:
        if node.sealed:
            self.sealed_nodes.add(node)


class Transaction(Snapshot):
    """One change, with what is to be counted, logged and journaled when it ends."""

    def __init__(self, start: Snapshot, actor: Actor) -> None:
        super().__init__(start.db, start.location, start._clock, start.sealed_nodes, actor.view)
        self._volume_and_clock = start._volume_and_clock
        self.actor = actor
        self.node_counts: Counter[NodeId] = Counter()
        self.object_counts: Counter[ObjectId] = Counter()
        #: Nodes as this transaction has them. They stay out of the shared cache, as it may roll back.
        self.nodes: dict[NodeId, Node] = {}
        #: Paths that mounts must look at again. `None` stands for the table's versions.
        self.touched: dict[ItemId, set[Parts | None]] = {}
        #: The ids of changed rows that belong in the journal, by SQL table.
        self.journaled: dict[str, set[int]] = {}

    @property
    def seq(self) -> int:
        return self.volume.seq

    def new_id(self) -> int:
        """An id that no node, object, item, version or lease of this volume has had."""
        self.volume.next_id += 1
        return self.volume.next_id - 1

    def touch(self, item: ItemId, path: Parts | None = ()) -> None:
        if self.view == SHARED:
            self.touched.setdefault(item, set()).add(path)

    def journal(self, table: str, *ids: int) -> None:
        if ids:
            self.journaled.setdefault(table, set()).update(ids)

    def claim_journal(self) -> None:
        """Queue a record even if no row changes. Any other catalog stops when it meets that record."""
        self.journaled.setdefault("items", set())

    def cached_node(self, node: NodeId) -> Node | None:
        return self.nodes.get(node) or self.sealed_nodes.get(node)

    def cache_node(self, node: Node) -> None:
        self.nodes[node.id] = node
