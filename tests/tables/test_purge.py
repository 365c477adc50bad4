import io
import os
import shutil
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from lakes import (
    command,
    command_json,
    contents,
    eventually,
    files_under,
    import_files,
    put,
    remove,
    stored_objects,
    write_files,
)

import clonefs
from clonefs.errors import InvalidInput, NotFound, Refused
from clonefs.tables import isolation
from clonefs.tables.rows import rewriting

ORDERS = "prod.silver.orders"
MARKER = "zz-forget-me-7f3a"
WHERE = "customer = 42"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def plain(**columns):
    """Uncompressed, so that a search of the bytes finds what is there."""
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, compression="none")
    return sink.getvalue()


def orders_of(*customers, start=0):
    notes = [MARKER if customer == 42 else f"note {customer}" for customer in customers]
    return plain(id=range(start, start + len(customers)), customer=customers, note=notes)


def rows(lake, name):
    found = lake.table(name).to_pyarrow_dataset().to_table().to_pylist()
    return sorted(found, key=lambda row: row["id"])


def ids(lake, name):
    return [row["id"] for row in rows(lake, name)]


def holds_marker(data):
    frames = [ZSTD_MAGIC + rest for rest in data.split(ZSTD_MAGIC)[1:]]
    for frame in frames:
        with suppress(zstandard.ZstdError):
            data += zstandard.ZstdDecompressor().decompressobj().decompress(frame)
    return MARKER.encode() in data


def traces(lake, *directories):
    """The kinds of place that hold the marker, in a name or in bytes, the compressed journal included."""
    store = lake.engine.store
    places = {f"store/{listed.key}": bytes(store.get(listed.key)) for listed in store.list()}
    for directory in (lake.directory, *directories):
        # Closing a descriptor of SQLite's files here would drop this process's locks on them.
        copy = directory.with_name(f"{directory.name}-copy")
        assert os.spawnlp(os.P_WAIT, "cp", "cp", "-a", directory, copy) == 0
        places |= files_under(copy)
        shutil.rmtree(copy)
    found = [place for place, data in places.items() if holds_marker(place.encode() + data)]
    return {place.removeprefix("store/").split("/")[0].split(".")[0] for place in found}


def make_family(lake):
    import_files(lake, ORDERS, {"day=1/a.parquet": orders_of(1, 2), "day=2/b.parquet": orders_of(3, start=2)})
    lake.tag(ORDERS, "before-42")
    put(lake, ORDERS, "day=3/c.parquet", orders_of(42, 4, 42, start=10))
    put(lake, ORDERS, "day=4/only.parquet", orders_of(42, start=20))
    lake.tag(ORDERS, "q1-close")
    lake.clone(ORDERS, "dev.me.orders")
    lake.clone(ORDERS, "archive.q1.orders", read_only=True)
    lake.clone("dev.me.orders", "dev.me.gone")
    lake.clone("dev.me.gone", "dev.you.orders")
    lake.clone(ORDERS, "archive.deep.orders", deep=True)
    put(lake, "dev.me.gone", "day=5/own.parquet", orders_of(42, 5, start=30))
    put(lake, "dev.you.orders", "day=6/own.parquet", orders_of(6, 42, start=40))
    lake.drop("dev.me.gone")
    put(lake, ORDERS, "day=3/c.parquet", orders_of(42, 4, 7, start=10))


@pytest.mark.parametrize(("store", "catalog"), [("directory", "sqlite"), ("minio", "postgres")])
def test_the_marker_is_nowhere_and_every_other_row_is_still_there(make_volume, store, catalog):
    lake = make_volume(store=store, catalog=catalog)
    make_family(lake)
    before = {table.name: rows(lake, table.name) for table in lake.ls()}
    assert traces(lake) == ({"data"} if store == "directory" else {"data", "cache"})
    stored = stored_objects(lake)
    plan = lake.purge(ORDERS, where=WHERE, dry_run=True)
    assert (stored_objects(lake), rows(lake, ORDERS), plan.done) == (stored, before[ORDERS], False)

    report = lake.purge(ORDERS, where=WHERE)
    assert (report.survivors, report.done, traces(lake)) == ([], True, set())
    assert [(t.name, t.dropped, t.versions, t.tags, t.rows) for t in report.tables] == [
        ("archive.deep.orders", False, [1], [], 3),
        ("archive.q1.orders", False, [1], [], 3),
        ("dev.me.gone", True, [1, 2], [], 0),
        ("dev.me.orders", False, [1], [], 3),
        ("dev.you.orders", False, [1, 2], [], 4),
        (ORDERS, False, [2, 3], ["q1-close"], 2),
    ]
    freed = sum(size for key, size in stored.items() if key not in stored_objects(lake))
    assert (plan.tables, plan.bytes_ended, report.bytes_ended) == (report.tables, freed, freed)
    for name, old in before.items():
        assert rows(lake, name) == [row for row in old if row["customer"] != 42]
    assert ids(lake, f"{ORDERS}@before-42") == [0, 1, 2]
    assert lake.describe("archive.q1.orders").kind == "snapshot"
    assert lake.ls(dropped=True) == []
    with pytest.raises(NotFound, match="no tag"):
        lake.describe(f"{ORDERS}@q1-close")


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
def test_a_partition_value_leaves_the_catalog_and_the_journal(make_volume, catalog, request, tmp_path):
    lake = make_volume(catalog=catalog)
    files = {f"email=user{n}/part-0.parquet": plain(id=[n]) for n in range(150)}
    import_files(lake, ORDERS, files | {f"email={MARKER}/_SUCCESS": b""})
    for number in range(3):
        put(lake, ORDERS, f"email={MARKER}/part-{number}.parquet", plain(id=[1000 + number]))
        lake.commit(ORDERS)
        lake.engine.journal.checkpoint() if number == 1 else None
    lake.clone(ORDERS, "dev.me.orders")

    def in_postgres():
        database = lake.engine.catalog.database.connect()
        # As autovacuum does at any time. Samples of a column would outlive a purge, compressed.
        database.run("ANALYZE")
        assert not database.rows("SELECT attname FROM pg_stats WHERE pg_stats::text LIKE ?", (f"%{MARKER}%",))
        database.run("CHECKPOINT")
        [(oid,)] = database.rows("SELECT oid FROM pg_database WHERE datname = current_database()")
        database.close()
        directory = request.getfixturevalue("postgres").directory / f"data/base/{oid}"
        return [name for name, data in files_under(directory).items() if MARKER.encode() in data]

    assert traces(lake) >= {"journal", "checkpoints"}
    assert in_postgres() if catalog == "postgres" else "catalog" in traces(lake)
    assert lake.purge(ORDERS, where=f"email = '{MARKER}'").survivors == []
    assert traces(lake) == set()
    assert catalog == "sqlite" or in_postgres() == []
    assert contents(lake, ORDERS) == contents(lake, "dev.me.orders") == files
    shutil.copytree(lake.engine.store.url, tmp_path / "store-copy")
    clonefs.recover(tmp_path / "again", store=tmp_path / "store-copy", take_over=True)
    with clonefs.open(tmp_path / "again") as again:
        assert contents(again, ORDERS) == files


def test_summaries_scratch_files_staging_and_every_cache_lose_the_marker(s3_lake, tmp_path):
    data, summary = orders_of(1, 42), io.BytesIO()
    pq.read_metadata(io.BytesIO(data)).write_metadata_file(summary)
    files = {"a.parquet": data, "_metadata": summary.getvalue(), "_temporary/0/b": orders_of(42, 2, start=5)}
    assert MARKER.encode() in files["_metadata"]
    import_files(s3_lake, ORDERS, {"long-gone.parquet": orders_of(42, start=9)})
    with clonefs.open(s3_lake.directory) as mounted:
        mounted.engine.use_cache(tmp_path / "elsewhere", None)
        rows(mounted, ORDERS)
    import_files(s3_lake, ORDERS, files, replace=True)
    s3_lake.clock.advance(days=8)
    assert s3_lake.gc().objects_deleted == 1
    (s3_lake.engine.staging / "work-of-the-dead").mkdir(parents=True)
    (s3_lake.engine.staging / "work-of-the-dead/0").write_bytes(data)
    assert len(traces(s3_lake, tmp_path / "elsewhere")) == 3
    assert s3_lake.purge(ORDERS, where=WHERE).survivors == []
    assert traces(s3_lake, tmp_path / "elsewhere") == set()
    assert ids(s3_lake, ORDERS) == [0]


def test_tables_that_share_such_a_file_are_purged_and_strangers_are_not(lake):
    shared, harmless = orders_of(42, 1), orders_of(2, start=5)
    import_files(lake, ORDERS, {"a": shared, "b": harmless})
    import_files(lake, "x.s.copied", {"elsewhere/a": shared})
    lake.clone("x.s.copied", "x.s.its_clone")
    import_files(lake, "x.s.its_clone", {"own": orders_of(42, 3, start=7)}, replace=True)
    import_files(lake, "x.s.stranger", {"b": harmless, "c": orders_of(42, start=9)})
    report = lake.purge(ORDERS, where=WHERE)
    assert [table.name for table in report.tables] == [ORDERS, "x.s.copied", "x.s.its_clone"]
    assert [ids(lake, f"x.s.{name}") for name in ("copied", "its_clone", "stranger")] == [[1], [8], [5, 9]]


def test_equal_bytes_in_another_customers_partition_stay(lake):
    same = plain(id=[1])
    import_files(lake, ORDERS, {"customer=42/a": same, "customer=7/a": same})
    import_files(lake, "x.s.stranger", {"customer=7/a": same, "customer=42/a": plain(id=[2])})
    report = lake.purge(ORDERS, where="customer = 42")
    assert ([table.name for table in report.tables], report.survivors) == ([ORDERS], [])
    assert contents(lake, ORDERS) == {"customer=7/a": same}
    assert ids(lake, "x.s.stranger") == [1, 2]


def test_clones_stay_related_after_the_tables_between_them_are_collected(lake):
    import_files(lake, ORDERS, {"a": orders_of(1)})
    for base, clone in ((ORDERS, "d.s.b"), ("d.s.b", "d.s.c"), ("d.s.c", "d.s.d")):
        lake.clone(base, clone)
    put(lake, "d.s.d", "own", orders_of(42, 2, start=5))
    lake.drop("d.s.b")
    lake.drop("d.s.c")
    lake.clock.advance(days=8)
    lake.gc()
    lake.purge(ORDERS, where=WHERE)
    assert (ids(lake, "d.s.d"), traces(lake)) == ([0, 6], set())


def test_a_schema_is_purged_where_its_tables_have_or_had_the_column(lake):
    import_files(lake, ORDERS, {"a": orders_of(42, None)})
    import_files(lake, "prod.silver.parts", {"a": plain(id=[1])})
    import_files(lake, "prod.silver.once", {"a": plain(id=[2], CUSTOMER=[42], note=[MARKER])})
    import_files(lake, "prod.silver.once", {"b": plain(other=[2])}, replace=True)
    import_files(lake, "prod.silver.mails", {"a": plain(id=[3, 4], email=[MARKER, "x"])})
    report = lake.purge("prod.silver", where=f"customer = 42 OR email = '{MARKER}'")
    assert [(t.name[12:], t.versions) for t in report.tables] == [
        ("mails", [1]),
        ("once", [1]),
        ("orders", [1]),
    ]
    assert traces(lake) == set()
    lake.purge("prod.silver", where="customer IS NULL AND note LIKE 'note%'")
    lake.purge("prod.silver", where="email IS NULL")
    assert [lake.describe(t.name).rows for t in lake.ls()] == [1, 1, 0, 1]
    assert [column.name for column in lake.describe(ORDERS).columns] == ["id", "customer", "note"]


def test_writes_and_clones_during_a_purge_lose_the_rows_and_nothing_else(lake):
    import_files(lake, ORDERS, {"a": orders_of(42, 1)})
    shown = []

    def meddle(plan):
        shown.append([table.name for table in plan.tables])
        if len(shown) == 1:
            put(lake, ORDERS, "b", orders_of(2, 42, start=5))
            lake.clone(ORDERS, "dev.me.late")
        return True

    assert lake.purge(ORDERS, where=WHERE, confirm=meddle).survivors == []
    assert shown == [[ORDERS], ["dev.me.late", ORDERS]]
    assert (ids(lake, ORDERS), ids(lake, "dev.me.late"), traces(lake)) == ([1, 5], [1, 5], set())


def test_a_clone_under_audit_can_still_be_published(lake):
    import_files(lake, ORDERS, {"a": orders_of(42, 1)})
    lake.clone(ORDERS, "wap.s.orders")
    put(lake, "wap.s.orders", "b", orders_of(2, start=5))
    lake.purge(ORDERS, where=WHERE)
    lake.publish("wap.s.orders")
    assert ids(lake, ORDERS) == [1, 5]


def kinds(report):
    return sorted(survivor.kind for survivor in report.survivors)


def test_a_protected_relative_survives_and_a_protected_name_is_refused(lake):
    import_files(lake, ORDERS, {"a": orders_of(42, 1)})
    lake.clone(ORDERS, "legal.hold.orders")
    lake.set("legal", protected=True)
    with pytest.raises(Refused, match="protected"):
        lake.purge("legal.hold.orders", where=WHERE)
    done = command(lake, "purge", ORDERS, "--where", WHERE, "--yes", status=1)
    assert "survives: legal.hold.orders is protected" in done.stderr
    assert (ids(lake, ORDERS), ids(lake, "legal.hold.orders")) == ([1], [0, 1])
    lake.set("legal", protected=False)
    assert (kinds(lake.purge(ORDERS, where=WHERE)), traces(lake)) == ([], set())


@pytest.mark.parametrize("holder", ["reader", "run"])
def test_what_is_still_open_is_listed_until_it_is_closed(lake, holder):
    import_files(lake, ORDERS, {"a": orders_of(42, 1)})
    [file] = lake.files(ORDERS)
    with clonefs.open(lake.directory) as other:
        if holder == "reader":
            dataset = other.table(ORDERS).to_pyarrow_dataset()
        else:
            view = other.engine.lease.current()
            other.engine.write(lambda txn: isolation.begin(txn, view))
        for _ in range(2):
            [survivor] = lake.purge(ORDERS, where=WHERE).survivors
            assert (survivor.kind, file.url in survivor.message) == ("open", True)
        assert holder == "run" or dataset.to_table().num_rows == 2
    assert (kinds(lake.purge(ORDERS, where=WHERE)), traces(lake)) == ([], set())


def test_foreign_objects_and_bucket_versions_are_listed_and_the_source_is_untouched(s3_lake, minio):
    s3, bucket, data = minio.client(), minio.new_bucket()[5:], orders_of(42, 1)
    s3.put_object(Bucket=bucket, Key="t/a", Body=data)
    s3_lake.import_(f"s3://{bucket}/t", ORDERS, in_place=True)
    own = s3_lake.engine.store.url.split("/")[2]
    s3.put_bucket_versioning(Bucket=own, VersioningConfiguration={"Status": "Enabled"})
    report = s3_lake.purge(ORDERS, where=WHERE)
    assert kinds(report) == ["bucket", "foreign"]
    assert f"s3://{bucket}/t/a" in report.survivors[1].message
    assert (ids(s3_lake, ORDERS), s3_lake.describe(ORDERS).foreign_bytes) == ([1], 0)
    assert s3.get_object(Bucket=bucket, Key="t/a")["Body"].read() == data


def test_what_cannot_be_searched_or_rewritten_is_listed(lake):
    delta = {"a": orders_of(42, 1, start=7), "_delta_log/00000000000000000000.json": b"{}"}
    import_files(lake, "prod.silver.delta", delta)
    import_files(lake, ORDERS, {"a": orders_of(42, 1), "export.csv": b"42", ".a.crc": b"1", "_SUCCESS": b"1"})
    with pytest.raises(Refused, match="Delta"):
        lake.purge("prod.silver.delta", where=WHERE)
    report = lake.purge("prod.silver", where=WHERE)
    assert kinds(report) == ["format", "unchecked"]
    assert report.survivors[1].message.startswith(f"{ORDERS}/export.csv cannot be searched")
    assert contents(lake, "prod.silver.delta") == delta


def test_the_copies_of_an_interrupted_deep_clone_go_too(lake):
    def interrupt(done, total):
        raise InterruptedError

    import_files(lake, ORDERS, {"a": orders_of(42, 1)})
    with pytest.raises(InterruptedError):
        lake.clone(ORDERS, "archive.s.orders", deep=True, progress=interrupt)
    assert (kinds(lake.purge(ORDERS, where=WHERE)), traces(lake)) == ([], set())


@pytest.mark.parametrize(
    "where", ["", "true", "custmer = 42", "customer = 42 AND nope", "1); DROP TABLE x; --", "note = 42"]
)
def test_a_bad_condition_changes_nothing(lake, where):
    import_files(lake, ORDERS, files := {"a": orders_of(42, 1)})
    with pytest.raises(InvalidInput):
        lake.purge(ORDERS, where=where)
    assert (contents(lake, ORDERS), len(lake.log(ORDERS))) == (files, 1)


def test_history_ends_old_versions_tags_and_dropped_tables_and_no_clone(any_lake):
    lake = any_lake
    import_files(lake, ORDERS, {"predecessor": b"1" * 1000})
    lake.drop(ORDERS)
    import_files(lake, ORDERS, {f"{MARKER}/a": MARKER.encode(), "cloned": b"2" * 200, "stays": b"3"})
    lake.tag(ORDERS, "q1")
    import_files(lake, ORDERS, {"cloned": b"2" * 200, "stays": b"3"}, replace=True)
    lake.clone(ORDERS, "dev.me.orders")
    remove(lake, ORDERS, "cloned")
    import_files(lake, "prod.other.t", {"a": b"4"})
    import_files(lake, "prod.other.t", {"a": b"5"}, replace=True)
    report = lake.purge(ORDERS, history=True)
    assert [(t.dropped, t.versions, t.tags) for t in report.tables] == [
        (False, [1, 2], ["q1"]),
        (True, [1], []),
    ]
    assert (report.bytes_ended, report.shared_with) == (1000 + len(MARKER), ["dev.me.orders"])
    assert (report.survivors, traces(lake), lake.ls(dropped=True)) == ([], set(), [])
    assert sorted(stored_objects(lake).values()) == [1, 1, 1, 200]
    assert [version.version for version in lake.log(ORDERS)] == [3]
    assert contents(lake, "dev.me.orders") == {"cloned": b"2" * 200, "stays": b"3"}
    assert contents(lake, "prod.other.t@v1") == {"a": b"4"}


def test_history_of_a_dropped_database_leaves_not_even_its_name(lake):
    import_files(lake, f"{MARKER}.s.t", {"a": b"1"})
    lake.drop(MARKER, recursive=True)
    assert lake.purge(MARKER, history=True).versions_ended == 1
    assert (traces(lake), stored_objects(lake)) == (set(), {})
    with pytest.raises(NotFound):
        lake.undrop(MARKER)


def test_history_spares_protected_tables_and_the_last_whole_version(lake):
    for name in (ORDERS, "prod.silver.held"):
        import_files(lake, name, {"a": orders_of(1)})
        import_files(lake, name, {"a": orders_of(2)}, replace=True)
    lake.set("prod.silver.held", protected=True)
    remove(lake, ORDERS, "a")
    assert kinds(lake.purge("prod", history=True)) == ["partial", "protected"]
    assert [(v.table, v.version) for v in lake.log("prod")] == [
        (ORDERS, 3),
        ("prod.silver.held", 2),
        ("prod.silver.held", 1),
        (ORDERS, 2),
    ]


def test_the_command_shows_its_plan_and_acts_only_on_a_yes(lake):
    make_family(lake)
    assert not lake.purge(ORDERS, where=WHERE, confirm=lambda plan: False).done
    assert "add --yes" in command(lake, "purge", ORDERS, "--history", input="", status=1).stderr
    asked = command(lake, "purge", ORDERS, "--where", WHERE, input="n\n", status=1)
    assert f"{ORDERS}: 2 of its rows; v2-v3; the tag q1-close" in asked.stdout
    assert "To purge: 9 versions of 6 tables" in asked.stdout and "add --yes" in asked.stderr
    assert command_json(lake, "purge", ORDERS, "--history", "--dry-run")["versions_ended"] == 2
    assert traces(lake) == {"data"}
    command(lake, "purge", ORDERS, status=2)
    assert command_json(lake, "purge", ORDERS, "--where", WHERE, input="y\n")["versions_ended"] == 9
    assert traces(lake) == set()


def test_a_mount_loses_the_rows_at_once_and_its_open_files_are_listed(s3_lake, mount_volume, tmp_path):
    cache = tmp_path / "elsewhere"
    table = mount_volume(s3_lake, "--cache-dir", cache).path / "prod/silver/orders"
    write_files(table, {"a": orders_of(42, 1)})
    (table.parent / "just_made").mkdir()
    s3_lake.clone("prod", "dev")
    with (table / "a").open("rb") as reader, (table / "b").open("wb"):
        assert MARKER.encode() in reader.read()
        assert kinds(s3_lake.purge(ORDERS, where=WHERE)) == ["open", "unchecked"]
        assert pq.read_table(table / "a")["customer"].to_pylist() == [1]
    assert eventually(lambda: not s3_lake.purge("prod", where=WHERE).survivors)
    assert traces(s3_lake, cache) == set()
    assert ids(s3_lake, "dev.silver.orders") == [1]


def test_a_file_that_changed_clones_share_is_rewritten_once_and_stays_shared(lake, monkeypatch):
    stale = {"d=1/.a.crc": b"crc", "_metadata": orders_of(42)}
    import_files(lake, ORDERS, {"d=1/a": orders_of(42, 1), "d=2/all": orders_of(42, start=5)} | stale)
    for number in range(3):
        put(lake, lake.clone(ORDERS, f"dev.s.c{number}").name, "own", orders_of(2, start=10 + number))
    rewritten, delete_where = [], rewriting.delete_where
    monkeypatch.setattr(rewriting, "delete_where", lambda *args: rewritten.append(delete_where(*args)))
    lake.purge(ORDERS, where=WHERE)
    assert (rewritten, traces(lake), len(stored_objects(lake))) == ([2], set(), 4)
    for number in range(3):
        assert ids(lake, f"dev.s.c{number}") == [1, 10 + number]
        assert contents(lake, f"dev.s.c{number}").keys() == {"d=1/a", "own"}


def test_a_column_is_found_in_every_letter_case_that_files_and_paths_gave_it(lake):
    files = {
        "a": plain(id=[1, 2], Customer=[42, 1], note=[MARKER, ""]),
        "b": plain(id=[3, 4], customer=[42, 1], note=[MARKER, ""]),
    }
    import_files(lake, ORDERS, files)
    parted = {f"{key}=42/{key}": plain(note=[MARKER]) for key in ("customer", "CUSTOMER")}
    import_files(lake, "prod.silver.parted", parted)
    assert [table.rows for table in lake.purge("prod.silver", where=WHERE).tables] == [2, 2]
    assert (ids(lake, ORDERS), traces(lake)) == ([2, 4], set())


def test_a_file_that_readers_pass_over_is_listed_too(lake):
    import_files(lake, ORDERS, {"a": orders_of(42, 1), "_rejects.csv": b"42", "_committed_123": b"{}"})
    [survivor] = lake.purge(ORDERS, where=WHERE).survivors
    assert survivor.message.startswith(f"{ORDERS}/_rejects.csv cannot be searched")


def test_the_logs_of_mounts_lose_their_paths(lake):
    import_files(lake, ORDERS, {f"email={MARKER}/a": plain(id=[1])})
    for name in ("mount.log", "mount.log.1"):
        (lake.directory / name).write_text(f"ERROR cannot store email={MARKER}/b\n")
    lake.purge(ORDERS, where=f"email = '{MARKER}'")
    assert traces(lake) == set()
