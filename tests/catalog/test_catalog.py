"""Transactions, on both databases."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest
from lakes import eventually, import_files

from clonefs.catalog import changelog, migrations
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.connection import insert, rows_for
from clonefs.catalog.transaction import Clock
from clonefs.errors import CatalogUnavailable, InvalidInput


def add(txn):
    """Reads before it writes, so two that overlap would collide."""
    [(count,)] = txn.db.rows("SELECT COUNT(*) FROM schemas")
    insert(txn.db, "schemas", [(count, b"")])
    return txn.seq, txn.new_id(), txn.now


def added(snap):
    return snap.db.rows("SELECT COUNT(*) FROM schemas")[0][0]


def test_writers_in_many_handles_and_threads_take_turns(catalog):
    with closing(Catalog(catalog.database, Clock())) as second, ThreadPoolExecutor(8) as pool:
        results = sorted(pool.map(lambda handle: handle.write(add), [catalog, second] * 50))
    assert catalog.read(added) == 100
    for column in zip(*results, strict=True):
        assert list(column) == sorted(set(column))


def test_waiting_writers_share_a_commit_and_one_that_fails_takes_no_other_with_it(catalog):
    entered, release = Event(), Event()

    def failing(txn):
        add(txn)
        raise InvalidInput("no.")

    with ThreadPoolExecutor(6) as pool:
        pool.submit(catalog.write, lambda txn: (entered.set(), release.wait()))
        entered.wait()
        outcomes = [pool.submit(catalog.write, work) for work in (add, add, failing, add, add)]
        eventually(lambda: len(catalog._waiting) == 5)
        release.set()
    assert [type(outcome.exception()) for outcome in outcomes].count(InvalidInput) == 1
    assert catalog.read(added) == 4
    tokens = catalog.read(lambda snap: snap.db.rows("SELECT token FROM transactions WHERE seq > 2"))
    assert (len(tokens), len(set(tokens))) == (4, 1)


def test_a_snapshot_stands_still_and_blocks_no_writer(catalog):
    with catalog.snapshot() as snap:
        assert added(snap) == 0
        catalog.write(add)
        assert added(snap) == 0
    assert catalog.read(added) == 1


def test_time_never_goes_backwards(catalog):
    catalog.clock.advance(days=1)
    *_, later = catalog.write(add)
    catalog.clock.advance(days=-2)
    assert catalog.write(add)[-1] > later


def test_any_number_of_rows_goes_in_and_comes_out(catalog):
    rows = [(number, b"?%s$1" * (number % 3)) for number in range(2345)]
    catalog.write(lambda txn: insert(txn.db, "schemas (id, body)", rows))
    with catalog.snapshot() as snap:
        assert [row for batch in snap.db.stream("SELECT * FROM schemas ORDER BY id") for row in batch] == rows
        assert sorted(rows_for(snap.db, "SELECT * FROM schemas WHERE id IN ({ids})", range(40_000))) == rows


def test_a_follower_is_told_when_the_log_no_longer_reaches_it(catalog):
    for item in (7, 8, 9):
        catalog.write(lambda txn, item=item: txn.touch(item, ("a",)))
    assert catalog.read(lambda snap: changelog.since(snap, 2, 1)).touched == {8: {("a",)}, 9: {("a",)}}
    catalog.clock.advance(hours=1)
    catalog.write(lambda txn: changelog.trim(txn, 4))
    assert catalog.read(lambda snap: changelog.since(snap, 2, 1)).touched is None


def test_a_later_release_upgrades_the_catalog_and_this_one_then_refuses_it(catalog, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(migrations, "STEPS", (*migrations.STEPS, "ALTER TABLE schemas ADD COLUMN note TEXT"))
        later.setattr(migrations, "FORMAT", migrations.FORMAT + 1)
        catalog.upgrade()
        assert catalog.read(lambda snap: snap.db.rows("SELECT note FROM schemas")) == []
    for action in (catalog.upgrade, lambda: catalog.write(add)):
        with pytest.raises(CatalogUnavailable, match=r"newer release.*Upgrade clonefs"):
            action()


def test_forked_workers_use_their_parents_handle_without_harming_it(any_lake):
    import_files(any_lake, "db.s.t", {"a": b"apple"})
    script = f"""import clonefs, os
lake = clonefs.open({str(any_lake.directory)!r})
held = lake.engine.lease.current()
for worker in range(3):
    if not os.fork():
        for number in range(10):
            lake.clone("db.s.t", f"db.s.clone{{worker}}-{{number}}")
        is_its_own = lake.engine.lease.current() != held
        lake.close()
        os._exit(not is_its_own)
statuses = [os.wait()[1] for _ in range(3)]
lake.engine.lease.renew()
print(statuses, len(lake.ls()), lake.engine.lease.id == held)"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"[0, 0, 0] 31 True\n"


def test_a_fork_waits_for_what_another_thread_has_under_way(any_lake):
    import_files(any_lake, "db.s.t", {"a": b"apple"})
    script = f"""import clonefs.catalog.sqlite, os, threading, time
clonefs.catalog.sqlite.PATIENCE_SECONDS = 2
lake, entered = clonefs.open({str(any_lake.directory)!r}), threading.Event()
threading.Thread(target=lake.engine.write, args=[lambda txn: (entered.set(), time.sleep(0.2))]).start()
entered.wait()
if not os.fork():
    lake.clone("db.s.t", "db.s.clone")
    os._exit(0)
print(os.wait()[1], len(lake.ls()))"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"0 2\n"
