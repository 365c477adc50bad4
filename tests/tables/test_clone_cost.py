"""A clone costs the same whatever it is a clone of, and reaches as far back as retention."""

import pytest
import synthetic
from catalog_work import catalog_rows
from faults import Faults, still_leases  # noqa: F401
from lakes import contents, import_files

from clonefs.catalog import migrations
from clonefs.catalog.transaction import SealedNodes
from clonefs.errors import NotFound
from clonefs.tables.times import DAY, format_instant

pytestmark = pytest.mark.usefixtures("still_leases")


def rows_in(lake):
    count = " + ".join(f"(SELECT COUNT(*) FROM {table})" for table in migrations.TABLES)
    return lake.engine.read(lambda snap: snap.db.rows(f"SELECT {count}"))[0][0]


def cold(lake, work):
    lake.engine.catalog._sealed = SealedNodes()
    return catalog_rows(work)


def test_a_clone_adds_three_rows_and_one_small_record_whatever_its_size(make_volume):
    lake = make_volume(check=False)
    costs = []
    for files in (10, 20_000):
        synthetic.fill(lake, f"db.s.t{files}", files)
        before = rows_in(lake)
        with Faults(lake.directory) as faults:
            read = catalog_rows(lambda: faults.volume.clone(f"db.s.t{files}", f"db.s.clone{files}"))  # noqa: B023
            [request] = [event for event in faults.events if event.done and event.action != "commit"]
        assert request.key.startswith("journal/") and lake.engine.store.stat(request.key).size < 1000
        assert rows_in(lake) - before == 3
        assert lake.describe(f"db.s.clone{files}").files == files
        costs.append(read)
    # The root of the larger has more entries, but never more than one node holds.
    assert costs[1] <= costs[0] + 64


def test_the_last_of_a_thousand_clones_of_clones_reads_with_no_more_work_than_the_first(lake):
    synthetic.fill(lake, "db.s.t0", 100, stored=True)
    for number in range(1000):
        lake.clone(f"db.s.t{number}", f"db.s.t{number + 1}")
    assert contents(lake, "db.s.t1000") == contents(lake, "db.s.t0")
    assert (
        cold(lake, lambda: contents(lake, "db.s.t1000"))
        == cold(lake, lambda: contents(lake, "db.s.t0"))
        > 200
    )


def test_a_table_last_written_a_month_ago_is_cloned_as_of_six_days_ago_but_not_eight(any_lake):
    lake = any_lake
    import_files(lake, "db.s.t", {"a": b"apple"})
    lake.clock.advance(days=30)
    lake.gc()
    assert contents(lake, lake.clone("db.s.t", "db.s.six", as_of="6d ago").name) == {"a": b"apple"}
    minutes = {format_instant(lake.engine.now() - 7 * DAY + later * 10**9)[:16] for later in (0, 30)}
    with pytest.raises(NotFound, match=f"the oldest instant there is ({'|'.join(minutes)})"):
        lake.clone("db.s.t", "db.s.eight", as_of="8d ago")
