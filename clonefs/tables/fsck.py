"""`fsck`: recount every reference, and check the store against the catalog."""

from collections.abc import Iterator

from msgspec import Struct

from clonefs.catalog import counts, objects
from clonefs.catalog.transaction import Snapshot
from clonefs.tables.engine import Engine, Progress


class Problem(Struct, frozen=True):
    kind: str
    message: str


class Checkup(Struct, frozen=True):
    problems: list[Problem]
    objects_checked: int


def run(engine: Engine, *, deep: bool, repair: bool, progress: Progress) -> Checkup:
    with engine.lease.looking():
        with engine.catalog.snapshot() as snap:
            problems = list(_miscounts(snap))
            ours: dict[str, int] = dict(
                snap.db.rows(
                    "SELECT key, size FROM objects WHERE state = 'live' AND source IS NULL AND refs > 0"
                )
            )
        stored = {listed.key: listed.size for listed in engine.store.list(objects.DATA_FOLDER)}
    problems += [
        Problem("missing", f"{engine.store.url}/{key} is missing, or does not have {size} bytes")
        for key, size in ours.items()
        if stored.get(key) != size
    ]
    return Checkup(problems, len(ours))


def _miscounts(snap: Snapshot) -> Iterator[Problem]:
    for table, references in (("nodes", counts.NODE_REFERENCES), ("objects", counts.OBJECT_REFERENCES)):
        for row, recorded, found in snap.db.rows(
            f"SELECT id, SUM(recorded), SUM(found) FROM (SELECT id, refs AS recorded, 0 AS found FROM {table}"
            f" UNION ALL SELECT id, 0, 1 FROM ({references}) AS pointers) AS tally"
            " GROUP BY id HAVING SUM(recorded) <> SUM(found)"
        ):
            yield Problem("count", f"{table[:-1]} {row} counts {recorded} references and has {found}")
