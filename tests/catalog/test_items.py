"""An item that was read before its row changed cannot corrupt the counts."""

import pytest
from lakes import contents, import_files

from clonefs.catalog import items
from clonefs.tables import namespace


def test_a_stale_item_fails_its_transaction(any_lake):
    import_files(any_lake, "db.s.t", {"a": b"apple"})
    stale = any_lake.engine.read(lambda snap: namespace.find(snap, ("db", "s", "t")))
    import_files(any_lake, "db.s.t", {"b": b"banana"}, replace=True)
    for change in (
        lambda txn: items.update(txn, stale, protected=True),
        lambda txn: items.delete(txn, stale),
        lambda txn: items.save(txn, None, stale),
    ):
        with pytest.raises(AssertionError, match="has changed since it was read"):
            any_lake.engine.write(change)
    assert contents(any_lake, "db.s.t") == {"b": b"banana"}
