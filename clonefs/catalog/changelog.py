"""The log of recent transactions, which mounts follow and a lost reply is looked up in."""

from msgspec import Struct, msgpack

from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId

# Past this many paths, looking at the whole table again is cheaper than listing them.
_PATHS_PER_TABLE = 64
_KEPT_NS = 600 * 10**9

Touched = dict[ItemId, set[Parts | None]]
_decode = msgpack.Decoder(Touched).decode


class Changes(Struct, frozen=True):
    seq: int
    #: `None` if the log no longer reaches back far enough, so that anything may have changed.
    touched: Touched | None


def append(txn: Transaction, token: int) -> None:
    touched = {
        item: paths if len(paths) <= _PATHS_PER_TABLE else {(), None} for item, paths in txn.touched.items()
    }
    txn.db.run(
        "INSERT INTO transactions (seq, time, token, source, touched) VALUES (?, ?, ?, ?, ?)",
        (txn.seq, txn.now, token, txn.actor.source, msgpack.encode(touched)),
    )


def has_landed(snap: Snapshot, seq: int, token: int) -> bool:
    return bool(snap.db.rows("SELECT 1 FROM transactions WHERE seq = ? AND token = ?", (seq, token)))


def since(snap: Snapshot, seq: int, source: int) -> Changes:
    """What was touched after `seq`, but for the paths that `source` itself changed."""
    newest = snap.volume.seq
    if newest == seq:
        return Changes(seq, {})
    rows = snap.db.rows("SELECT source, touched FROM transactions WHERE seq > ?", (seq,))
    if len(rows) != newest - seq:
        return Changes(newest, None)
    touched: Touched = {}
    for author, body in rows:
        for item, paths in _decode(body).items():
            if news := paths & {None} if author == source else paths:
                touched.setdefault(item, set()).update(news)
    return Changes(newest, touched)


def trim(txn: Transaction, seen_by_all: int) -> None:
    txn.db.run("DELETE FROM transactions WHERE seq < ? AND time < ?", (seen_by_all, txn.now - _KEPT_NS))
