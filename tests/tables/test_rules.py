"""The rules of docs/design.md that need no mount. Each test fails if its rule's code is taken out."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
import synthetic
from faults import Crash, Faults, still_leases  # noqa: F401
from lakes import contents, files_under, import_files, put, remove, stored_objects

import clonefs
from clonefs.catalog import btree, objects, tree
from clonefs.catalog.connection import ConnectionLost
from clonefs.errors import Collected, Damaged, NotFound, StoreError
from clonefs.tables import collector, history, namespace, reading

pytestmark = pytest.mark.usefixtures("still_leases")
TABLE = "db.s.t"
FILES = {"a": b"apple", "p=1/b": b"banana"}


@pytest.fixture
def lake(make_volume):
    """Keeps no history, so that only the rule under test stands between data and the collector."""
    volume = make_volume(retention="0s")
    import_files(volume, TABLE, FILES)
    # Its lease would hold the collector back.
    volume.close()
    with clonefs.open(volume.directory) as reopened:
        yield reopened


@pytest.fixture
def other(lake):
    """Another process's handle, whose requests and commits can be failed."""
    with Faults(lake.directory, lake.clock) as faults:
        yield faults


def in_store(lake):
    return sorted(files_under(Path(lake.engine.store.url, "data")).values())


def recovered(lake, tmp_path):
    clonefs.recover(tmp_path / "recovered", store=lake.engine.store.url, take_over=True)
    return clonefs.open(tmp_path / "recovered")


def collect_beside(lake, other):
    """Collect as far as `other` allows, however often it reports. Says how many objects went."""
    deleted = 0
    for _ in range(2):
        other.volume.engine.lease.renew()
        deleted += lake.gc().objects_deleted
    return deleted


def capture_without_waiting(volume):
    """Make a version as a mount does, whose record is only queued."""
    volume.engine.write(lambda txn: history.capture(txn, namespace.find(txn, tuple(TABLE.split(".")))))


def object_at(lake, path):
    def find(snap):
        entry = tree.lookup(snap, namespace.find(snap, tuple(TABLE.split("."))).head, (path,))
        return objects.load(snap, [entry.object])[entry.object]

    return lake.engine.read(find)


# 1. Row, then bytes, then name.


def test_bytes_that_a_dead_writer_put_have_a_row_and_no_name(lake, other):
    other.on("put", Crash(), done=True)
    with pytest.raises(Crash):
        put(other.volume, TABLE, "c", b"cherry")
    assert b"cherry" in in_store(lake)
    assert lake.status().uploads == 1
    assert contents(lake, TABLE) == FILES
    lake.clock.advance(minutes=2)
    lake.gc()
    assert in_store(lake) == [b"apple", b"banana"]


def test_a_name_never_leads_to_bytes_that_were_not_stored(lake, other):
    other.on("put", StoreError("injected."))
    with pytest.raises(StoreError):
        put(other.volume, TABLE, "a", b"apricot")
    assert contents(lake, TABLE) == FILES


@pytest.mark.parametrize("after_the_put", [False, True])
def test_a_writer_that_outslept_its_lease_starts_again(lake, other, after_the_put):
    def sleep_through_a_collection():
        lake.clock.advance(minutes=2)
        lake.gc()

    other.on("put", sleep_through_a_collection, done=after_the_put)
    put(other.volume, TABLE, "c", b"cherry")
    assert contents(lake, TABLE) == FILES | {"c": b"cherry"}
    assert in_store(lake) == [b"apple", b"banana", b"cherry"]


# 3. A version outlives the catalog.


def test_a_command_returns_only_once_everybodys_records_are_stored(lake, other, tmp_path):
    put(other.volume, TABLE, "c", b"cherry")
    capture_without_waiting(other.volume)
    lake.set("db", comment="unrelated")
    shutil.copytree(lake.engine.store.url, tmp_path / "bucket")
    clonefs.recover(tmp_path / "recovered", store=tmp_path / "bucket")
    with clonefs.open(tmp_path / "recovered") as after:
        assert contents(after, f"{TABLE}@v2") == FILES | {"c": b"cherry"}


def test_a_version_cannot_be_named_before_its_record_is_stored(lake, other):
    put(lake, TABLE, "c", b"cherry")
    capture_without_waiting(lake)
    other.on("create", StoreError("injected."))
    with pytest.raises(StoreError):
        contents(other.volume, f"{TABLE}@v2")
    assert contents(other.volume, f"{TABLE}@v2") == FILES | {"c": b"cherry"}
    assert lake.status().journal_backlog == 0


def test_a_commit_whose_reply_is_lost_happens_once(lake, other):
    other.on("commit", ConnectionLost("injected."), done=True)
    assert other.volume.commit(TABLE).version == 2
    assert lake.describe(TABLE).version == 2


def test_a_record_whose_reply_is_lost_is_known_as_ours(lake, other):
    other.on("create", StoreError("injected."), done=True)
    with pytest.raises(StoreError, match="reaches the store with the next command"):
        other.volume.commit(TABLE)
    assert lake.commit(TABLE).version == 3


# 4. Counts are exact.


def test_an_equal_file_that_is_collected_meanwhile_is_uploaded_instead(lake, other, tmp_path):
    doomed = object_at(lake, "a")
    attempts = []

    def name_it(uploads):
        if not attempts:
            remove(lake, TABLE, "a")
            lake.commit(TABLE)
            lake.clock.advance(minutes=2)
            # Stopped once the object is doomed: its row and its bytes are both still there.
            other.on("delete", Crash())
            with pytest.raises(Crash):
                other.volume.gc()
        attempts.append(uploads.stored[0])

        def work(txn):
            item = namespace.find(txn, tuple(TABLE.split(".")))
            entry = objects.entry_for(
                "c", tree.lookup(txn, item.head, ("p=1", "b")).attributes, *uploads.adopt(txn)
            )
            history.replace_head(
                txn, item, tree.edit(txn, item.head, {("c",): entry}, None), item.metadata, ""
            )

        lake.engine.write(work)

    (tmp_path / "file").write_bytes(b"apple")
    lake.engine.uploader.store([tmp_path / "file"], name_it)
    assert attempts[0].id == doomed.id != attempts[1].id
    lake.clock.advance(minutes=2)
    lake.gc()
    assert contents(lake, TABLE) == {"c": b"apple", "p=1/b": b"banana"}


def test_a_tree_that_was_collected_cannot_be_shared(lake):
    item = lake.engine.read(lambda snap: namespace.find(snap, tuple(TABLE.split("."))))
    import_files(lake, TABLE, {"z": b"zucchini"}, replace=True)
    lake.gc()

    def share_the_old_tree(txn):
        history.replace_head(txn, namespace.by_id(txn, item.id), item.head, item.metadata, "")

    with pytest.raises(Collected):
        lake.engine.write(share_the_old_tree)
    assert contents(lake, TABLE) == {"z": b"zucchini"}


def test_no_id_is_used_again_after_recovery(make_volume, tmp_path):
    lake = make_volume(check=False)
    import_files(lake, TABLE, FILES)
    # The journal hears of neither this object nor its id.
    put(lake, TABLE, "c", b"cherry")
    last = lake.engine.read(lambda snap: snap.volume.next_id)
    with recovered(lake, tmp_path) as after:
        assert after.engine.write(lambda txn: txn.new_id()) > last + 1_000_000


# 5. Only the collector frees, and only what nobody can reach.


def test_nothing_but_the_collector_deletes(lake):
    import_files(lake, TABLE, {"z": b"zucchini"}, replace=True)
    lake.drop(TABLE)
    assert in_store(lake) == [b"apple", b"banana", b"zucchini"]
    assert lake.gc().objects_deleted == 3


def test_what_a_lookup_has_found_stays_until_it_is_pinned(lake, other):
    lease = other.volume.engine.lease
    with lease.looking():
        found = object_at(other.volume, "a")
        put(lake, TABLE, "a", b"apricot")
        lake.commit(TABLE)
        assert collect_beside(lake, other) == 0
        lease.pin(found.id)
    assert collect_beside(lake, other) == 0
    assert other.volume.engine.open_object(found).read(0, 99) == b"apple"
    lease.unpin(found.id)
    assert collect_beside(lake, other) == 1


def test_an_object_that_no_version_held_also_waits_for_every_lease(lake, other):
    put(lake, TABLE, "c", b"cherry")
    with other.volume.engine.lease.looking():
        found = object_at(other.volume, "c")
        put(lake, TABLE, "c", b"coconut")
        collect_beside(lake, other)
        assert other.volume.engine.open_object(found).read(0, 99) == b"cherry"


def test_an_object_is_deleted_only_once_its_doom_is_in_the_store(lake, other):
    lake.drop(TABLE)
    other.on("create", StoreError("injected."))
    with pytest.raises(StoreError):
        other.volume.gc()
    assert in_store(lake) == [b"apple", b"banana"]


def test_age_alone_makes_nothing_garbage(lake):
    put(lake, TABLE, "c", b"cherry")
    lake.clock.advance(days=10_000)
    assert lake.gc().objects_deleted == 0
    assert contents(lake, TABLE) == FILES | {"c": b"cherry"}
    assert contents(lake, f"{TABLE}@v1") == FILES


@pytest.mark.parametrize("table", ["objects", "nodes"])
def test_a_count_that_is_wrongly_zero_frees_nothing(lake, table):
    lake.engine.write(lambda txn: txn.db.run(f"UPDATE {table} SET refs = 0"))
    lake.gc()
    assert lake.fsck(repair=True, deep=True).problems == []
    assert contents(lake, TABLE) == FILES


# 6. The collector's work follows the garbage.


def sqlite_steps(volume, work):
    """Instructions that SQLite runs, which a scan raises though it returns no row."""
    steps, database = [], volume.engine.catalog.database
    connect = database.connect

    def counting():
        connection = connect()
        getattr(connection, "_connection", connection)._db.set_progress_handler(lambda: steps.append(1), 100)
        return connection

    volume.engine.catalog.close()
    database.connect = counting
    work()
    return len(steps)


def test_the_collector_neither_lists_nor_scans(make_volume):
    costs = []
    for live in (100, 10_000):
        volume = make_volume(f"lake{live}", retention="0s", check=False)
        synthetic.fill(volume, "db.s.live", live)
        volume.gc()
        synthetic.fill(volume, "db.s.garbage", 100, stored=True)
        volume.drop("db.s.garbage")
        volume.close()
        with Faults(volume.directory) as faults:
            costs.append(sqlite_steps(faults.volume, faults.volume.gc))
            assert "list" not in {event.action for event in faults.events}
        assert stored_objects(volume) == {}
    assert costs[1] <= costs[0] * 1.1


def test_the_collector_works_in_bounded_batches(lake, monkeypatch):
    monkeypatch.setattr(btree, "FANOUT", 4)
    monkeypatch.setattr(collector, "_NODES_PER_BATCH", 5)
    monkeypatch.setattr(collector, "_OBJECTS_PER_BATCH", 10)
    synthetic.fill(lake, "db.s.garbage", 100, stored=True)
    lake.drop("db.s.garbage")
    lake.close()
    left = []
    count = "SELECT (SELECT COUNT(*) FROM nodes), (SELECT COUNT(*) FROM objects WHERE state = 'live')"
    with Faults(lake.directory) as faults:
        faults.hook = lambda event: left.extend(lake.engine.read(lambda snap: snap.db.rows(count)))
        assert faults.volume.gc().objects_deleted == 100
    steps = [(before[0] - after[0], before[1] - after[1]) for before, after in pairwise(left)]
    assert (max(step[0] for step in steps), max(step[1] for step in steps)) == (5, 10)


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
def test_two_collectors_share_the_work(make_volume, monkeypatch, catalog):
    monkeypatch.setattr(collector, "_OBJECTS_PER_BATCH", 10)
    lake = make_volume(retention="0s", catalog=catalog)
    synthetic.fill(lake, "db.s.garbage", 200, stored=True)
    import_files(lake, TABLE, FILES)
    lake.drop("db.s.garbage")
    lake.close()
    with (
        clonefs.open(lake.directory) as one,
        clonefs.open(lake.directory) as two,
        ThreadPoolExecutor() as pool,
    ):
        assert sum(pool.map(lambda volume: volume.gc().objects_deleted, (one, two))) == 200
        assert contents(one, TABLE) == FILES
    assert in_store(lake) == [b"apple", b"banana"]


def test_a_dead_writers_upload_is_kept_for_one_retention_period(lake, other):
    lake.set(None, retention="7d")
    other.on("put", Crash(), done=True)
    with pytest.raises(Crash):
        put(other.volume, TABLE, "c", b"cherry")
    lake.clock.advance(minutes=2)
    assert lake.gc().objects_orphaned == 1
    lake.clock.advance(days=6)
    assert lake.gc().objects_deleted == 0
    assert [Path(orphan.url).read_bytes() for orphan in lake.fsck().orphans] == [b"cherry"]
    lake.clock.advance(days=2)
    assert lake.gc().objects_deleted == 1


@pytest.mark.parametrize("was_read", [False, True])
def test_recovery_keeps_what_no_version_held_for_one_retention_period(make_volume, tmp_path, was_read):
    lake = make_volume(check=False)
    import_files(lake, TABLE, FILES)
    put(lake, TABLE, "c", b"cherry")
    if was_read:
        # A reader seals the head, which puts its objects in the journal, though in no version.
        contents(lake, TABLE)
        lake.engine.journal.flush()
    with recovered(lake, tmp_path) as after:
        after.clock.advance(days=6)
        assert after.gc().objects_orphaned == 1
        assert b"cherry" in in_store(after)
        after.clock.advance(days=2)
        after.gc()
        assert in_store(after) == [b"apple", b"banana"]


# 7. A reader never gets wrong bytes.


def test_an_open_table_keeps_its_files_through_a_drop_and_a_collection(lake, other):
    with reading.open_table(other.volume.engine, lake.resolve(TABLE)) as table:
        lake.drop(TABLE)
        collect_beside(lake, other)
        files = [file for file in table.walk() if file.stored]
        assert [bytes(table.open(file.path, file.stored).read(0, 99)) for file in files] == [
            b"apple",
            b"banana",
        ]


def test_an_open_head_does_not_change_under_its_reader(lake, other):
    put(lake, TABLE, "c", b"cherry")
    with reading.open_table(other.volume.engine, lake.resolve(TABLE)) as table:
        remove(lake, TABLE, "c")
        assert ("c",) in [file.path for file in table.walk()]


def test_data_that_went_after_a_lease_ran_out_is_an_error(lake, other):
    with other.volume.engine.lease.looking():
        opened = other.volume.engine.open_object(object_at(other.volume, "a"))
        lake.drop(TABLE)
        lake.clock.advance(minutes=2)
        assert lake.gc().objects_deleted == 2
        with pytest.raises(Damaged):
            opened.read(0, 99)


def test_a_flipped_byte_is_never_read_and_never_shared(make_volume):
    lake = make_volume(check=False)
    import_files(lake, TABLE, FILES)
    Path(lake.engine.url_of(object_at(lake, "a"))).write_bytes(b"applE")
    with pytest.raises(Damaged):
        contents(lake, TABLE)
    import_files(lake, "db.s.again", FILES)
    assert contents(lake, "db.s.again") == FILES


# 8. Tables are independent.


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
@pytest.mark.parametrize(("changed", "kept"), [("db.s.base", "db.s.clone"), ("db.s.clone", "db.s.base")])
def test_nothing_done_to_one_side_changes_the_other(make_volume, catalog, changed, kept):
    lake = make_volume(catalog=catalog)
    import_files(lake, "db.s.base", {"a": b"apple"})
    put(lake, "db.s.base", "p=1/b", b"banana")
    lake.clone("db.s.base", "db.s.clone")
    version = f"{kept}@v{lake.describe(kept).version}"
    lake.set(changed, retention="0s")
    for change in (
        lambda: put(lake, changed, "p=1/b", b"blueberry"),
        lambda: remove(lake, changed, "a"),
        lambda: import_files(lake, changed, {"z": b"zucchini"}, replace=True),
        lambda: lake.drop(changed),
    ):
        change()
        lake.gc()
        assert contents(lake, kept) == contents(lake, version) == FILES
    assert in_store(lake) == [b"apple", b"banana"]
    lake.set(kept, retention="0s")
    lake.drop(kept)
    lake.gc()
    assert in_store(lake) == []


def test_one_tables_retention_leaves_anothers_history_alone(lake):
    lake.clone(TABLE, "db.s.clone")
    lake.set("db.s.clone", retention="7d")
    for table in (TABLE, "db.s.clone"):
        import_files(lake, table, {"z": b"zucchini"}, replace=True)
    lake.set(TABLE, retention="1s")
    lake.clock.advance(days=6)
    lake.gc()
    assert contents(lake, "db.s.clone@v1") == FILES
    with pytest.raises(NotFound):
        contents(lake, f"{TABLE}@v1")
