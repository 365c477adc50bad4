"""What the catalog must allow for in PostgreSQL, and in how its servers are set up."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from lakes import contents, import_files
from local_servers import Postgres

import clonefs
from clonefs.catalog import objects
from clonefs.catalog import postgres as dialect
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.transaction import Clock
from clonefs.errors import CatalogUnavailable, InvalidInput


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
def lake(url, tmp_path):
    with clonefs.init(tmp_path / "lake", catalog=url) as volume:
        import_files(volume, "db.s.t", {"a": b"apple"})
        yield volume
        assert volume.fsck().problems == []


def administer(url, statements):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statements.format(database=url.rpartition("/")[2]))


def test_a_paused_writer_loses_its_lock_and_then_runs_again(lake, monkeypatch):
    monkeypatch.setattr(dialect, "_IDLE_WRITER_SECONDS", 0.3)
    catalog, others = lake.engine.catalog, []

    def paused(txn):
        if not others:
            with closing(Catalog(catalog.database, Clock())) as other:
                others.append(other.write(lambda txn: txn.seq))
        return txn.seq

    assert catalog.write(paused) == others[0] + 1


def test_a_volume_rides_out_a_restart_and_never_reads_from_a_standby(tmp_path):
    with Postgres() as server, clonefs.init(tmp_path, catalog=server.new_database()) as lake:
        import_files(lake, "db.s.t", {"a": b"apple"})
        server.stop()
        with ThreadPoolExecutor() as pool:
            cloning = pool.submit(lake.clone, "db.s.t", "db.s.clone")
            time.sleep(0.2)
            server.start()
        assert cloning.result().describe().bytes == 5
        assert lake.fsck().problems == []
        lake.close()
        (server.directory / "data/standby.signal").touch()
        server.restart()
        with pytest.raises(CatalogUnavailable, match="standby"):
            clonefs.open(tmp_path)


def test_the_newest_sequence_number_outlasts_a_lost_connection(lake, url):
    catalog = lake.engine.catalog
    seq = catalog.write(lambda txn: txn.seq)
    others = "pg_stat_activity WHERE datname = '{database}' AND pid <> pg_backend_pid()"
    administer(url, f"SELECT pg_terminate_backend(pid) FROM {others}")
    assert catalog.newest_seq() == seq


def test_the_servers_own_time_limits_end_no_long_work(lake, url):
    for limit in ("statement_timeout", "idle_in_transaction_session_timeout"):
        administer(url, f"ALTER DATABASE {{database}} SET {limit} = '300ms'")

    def slow(snap):
        snap.db.rows("SELECT pg_sleep(0.35)")
        time.sleep(0.35)
        return snap.volume.id

    with closing(Catalog(lake.engine.catalog.database, Clock())) as catalog, catalog.snapshot() as snap:
        assert slow(snap) == catalog.write(slow)


def test_no_setting_outlives_its_transaction_as_a_pooler_requires(lake):
    with closing(lake.engine.catalog.database.connect()) as connection:
        for begin in (connection.begin_read, connection.begin_write):
            begin()
            connection.commit()
            assert connection.rows("SELECT name FROM pg_settings WHERE source = 'session'") == []


def test_reads_keep_their_prepared_statements(lake):
    for _ in range(10):
        lake.describe("db.s.t")
    assert lake.engine.read(lambda snap: snap.db.rows("SELECT 1 FROM pg_prepared_statements"))


def test_deleted_rows_do_not_count_as_erased_while_a_snapshot_can_see_them(lake, url, monkeypatch):
    monkeypatch.setattr(dialect, "_OLDER_SNAPSHOTS_SECONDS", 0.2)
    database = lake.engine.catalog.database
    with psycopg.connect(url, autocommit=True) as reader:
        # It locks none of the catalog's tables.
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        lake.rename("db.s.t", "db.s.renamed")
        assert "a reader" in database.erase_deleted()
    monkeypatch.undo()
    assert database.erase_deleted() is None


def test_a_role_needs_only_create_and_another_role_is_told_that_it_cannot_erase(url, tmp_path):
    name = url.rpartition("/")[2]
    owner, guest = (url.replace("clonefs@", f"{role}_{name}@") for role in ("owner", "guest"))
    administer(
        url, "CREATE ROLE owner_{database} LOGIN; GRANT CREATE ON DATABASE {database} TO owner_{database}"
    )
    with clonefs.init(tmp_path / "lake", catalog=owner) as lake:
        import_files(lake, "db.s.t", {"a": b"apple"})
        assert lake.engine.catalog.database.erase_deleted() is None
    administer(
        url,
        "CREATE ROLE guest_{database} LOGIN; GRANT USAGE ON SCHEMA clonefs TO guest_{database};"
        " GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA clonefs TO guest_{database}",
    )
    assert "the role that owns" in dialect.PostgresDatabase(guest).erase_deleted()


def test_large_rows_are_neither_sent_nor_fetched_all_at_once(url, tmp_path, monkeypatch):
    def weighed(method):
        def call(self, sql, params=()):
            rows = method(self, sql, params)
            if "contents" in sql:
                values = [*params, *(value for row in rows or () for value in row)]
                sizes.append(sum(len(value) for value in values if isinstance(value, bytes)))
            return rows

        return call

    files, sizes = {f"f{number}": b"%d" % number for number in range(20)}, []
    for module in (dialect, objects):
        monkeypatch.setattr(module, "BYTES_PER_BATCH", 100)
    lake = clonefs.init(tmp_path / "lake", catalog=url)
    monkeypatch.setattr(dialect.PostgresConnection, "run", weighed(dialect.PostgresConnection.run))
    import_files(lake, "db.s.t", files)
    monkeypatch.setattr(dialect.PostgresConnection, "rows", weighed(dialect.PostgresConnection.rows))
    with lake.migrate("sqlite").migrate(url) as moved:
        assert max(sizes) < 200 < sum(sizes) / 10
        assert contents(moved, "db.s.t") == files


def test_a_fork_waits_for_no_other_threads_long_scan(lake):
    script = f"""import clonefs, os, threading
lake, scanning, forked = clonefs.open({str(lake.directory)!r}), threading.Event(), threading.Event()
def scan():
    with lake.engine.catalog.snapshot() as snap:
        scanning.set()
        print(forked.wait(3), bool(snap.volume.id))
threading.Thread(target=scan).start()
scanning.wait()
if not os.fork():
    raise SystemExit(len(lake.ls()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
forked.set()"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\nTrue True\n"


def test_of_two_versions_of_one_instant_the_later_is_found_whatever_the_plan(lake, url):
    then = lake.log("db.s.t")[0].time
    import_files(lake, "db.s.t", {"b": b"banana"}, replace=True)
    lake.drop("db.s.t")
    lake.restore("db", as_of=then)
    newest, before, *_ = lake.log("db.s.t")
    assert newest.time == before.time
    administer(url, "ALTER DATABASE {database} SET enable_indexscan = off")
    with clonefs.open(lake.directory) as sorting:
        assert [file.path for file in sorting.files("db.s.t", as_of=newest.time)] == ["a"]


def test_a_password_is_neither_written_nor_shown(tmp_path, url):
    url = url.replace("clonefs@", "clonefs:hunter2@")
    with clonefs.init(tmp_path / "lake", catalog=url) as lake:
        import_files(lake, "db.s.t", {"a": b"apple"})
        assert "hunter2" not in repr(lake.status())
        assert "hunter2" not in (lake.directory / "clonefs.toml").read_text()
    with pytest.raises(CatalogUnavailable, match="does not exist") as refused:
        clonefs.init(tmp_path / "other", catalog=url + "x")
    assert "hunter2" not in str(refused.value)


def test_a_database_that_cannot_hold_every_name_is_refused(tmp_path, url):
    administer(url, "CREATE DATABASE {database}_1 ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(InvalidInput, match="LATIN1"):
        clonefs.init(tmp_path / "lake", catalog=f"{url}_1")
