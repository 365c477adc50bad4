import random
import threading

import pytest
from catalog_work import catalog_rows
from lakes import command, command_json, import_files, put, remove, stored_objects

from clonefs.catalog import objects
from clonefs.catalog.values import Content
from clonefs.errors import InvalidInput, NotFound
from clonefs.tables import cost

BASE, OLDER, YOUNGER = "prod.s.base", "dev.s.older", "dev.s.a_younger"


def blob(size):
    """Each size stands for one file's bytes."""
    return random.Random(size).randbytes(size)


def bill(lake):
    """(charged, history) by table, once the parts are seen to add up to the bucket."""
    usage = lake.du()
    held = sum(table.charged_bytes + table.history_bytes for table in usage.tables)
    assert held + usage.uncollected_bytes == usage.stored_bytes == sum(stored_objects(lake).values())
    in_bucket = sum(listed.size for listed in lake.engine.store.list())
    assert usage.stored_bytes + usage.journal_bytes == usage.total_bytes == in_bucket
    return {table.name: (table.charged_bytes, table.history_bytes) for table in usage.tables}


@pytest.fixture
def family(lake):
    import_files(lake, BASE, {"p=1/a": blob(1000), "p=2/b": blob(200), "p=2/c": blob(30)})
    lake.clone(BASE, OLDER)
    lake.clone(BASE, YOUNGER)
    return lake


def test_a_new_clone_is_charged_nothing(family):
    assert bill(family) == {BASE: (1230, 0), OLDER: (0, 0), YOUNGER: (0, 0)}
    assert [(t.logical_bytes, t.exclusive_bytes) for t in family.du().tables] == [(1230, 0)] * 3


def test_what_a_clone_adds_or_changes_is_charged_to_it(family):
    put(family, YOUNGER, "p=3/d", blob(4))
    put(family, YOUNGER, "p=2/b", blob(50_000))
    assert bill(family) == {BASE: (1230, 0), OLDER: (0, 0), YOUNGER: (50_004, 0)}
    [younger] = family.du(YOUNGER).tables
    assert (younger.logical_bytes, younger.exclusive_bytes) == (51_034, 50_004)


def test_what_a_clone_deletes_is_not_charged_to_it(family):
    remove(family, OLDER, "p=1/a")
    assert bill(family) == {BASE: (1230, 0), OLDER: (0, 0), YOUNGER: (0, 0)}


def test_what_the_base_changes_or_deletes_goes_to_the_oldest_clone_and_then_to_the_next(family):
    put(family, BASE, "p=1/a", blob(50_000))
    remove(family, BASE, "p=2/b")
    assert bill(family) == {BASE: (50_030, 0), OLDER: (1200, 0), YOUNGER: (0, 0)}
    remove(family, OLDER, "p=2/b")
    assert bill(family) == {BASE: (50_030, 0), OLDER: (1000, 0), YOUNGER: (200, 0)}
    family.drop(OLDER)
    assert bill(family) == {BASE: (50_030, 0), OLDER: (0, 0), YOUNGER: (1200, 0)}
    family.drop(YOUNGER)
    assert bill(family) == {BASE: (50_030, 1200), OLDER: (0, 0), YOUNGER: (0, 0)}


def test_what_the_base_adds_later_is_charged_to_the_base(family):
    put(family, BASE, "p=3/d", blob(4))
    assert bill(family) == {BASE: (1234, 0), OLDER: (0, 0), YOUNGER: (0, 0)}
    assert family.du(BASE).tables[0].exclusive_bytes == 4


def test_history_becomes_uncollected_and_then_leaves_the_bill(lake):
    import_files(lake, BASE, {"a": blob(1000)})
    import_files(lake, BASE, {"a": blob(200)}, replace=True)
    import_files(lake, "prod.s.gone", {"a": blob(30)})
    lake.drop("prod.s.gone")
    assert bill(lake) == {BASE: (200, 1000), "prod.s.gone": (0, 30)}
    assert lake.du("prod.s.gone").tables[0].dropped is not None
    lake.clock.advance(days=8)
    assert (bill(lake), lake.du().uncollected_bytes) == ({BASE: (200, 0)}, 1030)
    lake.gc()
    lake.engine.journal.checkpoint()
    assert (bill(lake), lake.du().uncollected_bytes) == ({BASE: (200, 0)}, 0)


def test_the_parts_add_up_on_s3_with_foreign_objects_and_unfinished_uploads(make_volume, minio):
    lake, bucket = make_volume(store="minio", catalog="postgres"), minio.new_bucket()
    minio.client().put_object(Bucket=bucket[5:], Key="t/a", Body=blob(7000))
    lake.import_(f"{bucket}/t", "prod.s.foreign", in_place=True)
    lake.clone("prod.s.foreign", OLDER)
    import_files(lake, BASE, {"a": blob(1000), "same": blob(1000)})
    lease = lake.engine.lease.current()
    for total in (200, 400):
        arrived, _ = lake.engine.write(
            lambda txn: objects.begin_uploads(txn, lease, [Content(200), Content(30)])
        )
        lake.engine.store.put(arrived.key, blob(200))
        assert bill(lake) == {BASE: (1000, 0), OLDER: (0, 0), "prod.s.foreign": (0, 0)}
        assert (lake.du().foreign_bytes, lake.du().uncollected_bytes) == (7000, total)


def expected_bill(lake, oldest_first):
    """The rule itself, on the files of every version."""

    def sizes(name):
        return {file.url: file.bytes for file in lake.files(name)}

    heads = {name: sizes(name) for name in oldest_first}
    pasts = {
        name: {url: size for v in lake.log(name) for url, size in sizes(f"{name}@v{v.version}").items()}
        for name in oldest_first
    }
    result, paid = {name: [0, 0, 0] for name in oldest_first}, set()
    for column, held in enumerate((heads, pasts)):
        for name in oldest_first:
            for url in held[name].keys() - paid:
                paid.add(url)
                result[name][column] += held[name][url]
                if not any(url in heads[other] | pasts[other] for other in oldest_first if other != name):
                    result[name][2] += held[name][url]
    return result


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_are_billed_by_the_rule_and_gc_is_predicted_to_the_byte(
    make_volume, monkeypatch, seed
):
    monkeypatch.setattr("clonefs.catalog.btree.FANOUT", 3)
    monkeypatch.setattr(cost, "_OBJECTS_PER_PAGE", 7)
    lake, rng = make_volume(catalog="postgres" if seed == 0 else "sqlite"), random.Random(seed)
    import_files(lake, BASE, {f"p={n % 2}/{n}": blob(n + 1) for n in range(12)})
    tables = [BASE]
    for step in range(45):
        table, action = rng.choice(tables), rng.choice(["put", "put", "remove", "clone", "commit", "wait"])
        if action == "put":
            put(lake, table, f"p={rng.randrange(3)}/{rng.randrange(14)}", blob(rng.randrange(1, 40)))
        elif action == "remove":
            remove(lake, table, rng.choice(lake.files(table)).path)
        elif action == "clone":
            tables.append(lake.clone(table, f"dev.s.t{99 - step}").name)
        elif action == "commit":
            lake.commit(table)
        else:
            lake.clock.advance(days=2.5)
    usage = {t.name: [t.charged_bytes, t.history_bytes, t.exclusive_bytes] for t in lake.du().tables}
    assert usage == expected_bill(lake, tables)
    bill(lake)
    lake.drop(tables.pop(0))
    lake.set(tables[0], expires="1h")
    lake.clock.advance(days=7.1)
    assert_gc_is_predicted(lake)


def assert_gc_is_predicted(lake):
    before, predicted = stored_objects(lake), lake.gc(dry_run=True)
    assert stored_objects(lake) == before
    assert lake.gc() == predicted
    gone = before.keys() - stored_objects(lake).keys()
    assert (predicted.objects_deleted, predicted.bytes_freed) == (len(gone), sum(map(before.get, gone)))
    return predicted


@pytest.mark.parametrize("expiring", ["dev.s.t", "dev.s", "dev"])
def test_gc_is_predicted_for_what_expires_with_no_retention(make_volume, expiring):
    lake = make_volume(retention="0s")
    import_files(lake, BASE, {"a": blob(1000)})
    lake.clone(BASE, "dev.s.t")
    put(lake, "dev.s.t", "b", blob(200))
    lake.tag("dev.s.t", "kept")
    put(lake, "dev.s.t", "b", blob(30))
    lake.set(expiring, expires="1h")
    lake.clock.advance(hours=2)
    assert assert_gc_is_predicted(lake).bytes_freed == 230


def test_gc_is_predicted_for_an_emptied_table_that_becomes_whole(make_volume):
    lake = make_volume(retention="0s")
    import_files(lake, BASE, {"a": blob(1000)})
    remove(lake, BASE, "a")
    lake.clone(BASE, OLDER)
    assert assert_gc_is_predicted(lake).bytes_freed == 0
    lake.clock.advance(hours=2)
    assert assert_gc_is_predicted(lake).bytes_freed == 1000


def test_gc_is_predicted_while_a_reader_holds_a_dropped_table(lake, orders):
    dataset = orders.to_pyarrow_dataset()
    lake.drop(orders.name)
    lake.clock.advance(days=8)
    assert assert_gc_is_predicted(lake).bytes_freed == 0
    del dataset
    assert assert_gc_is_predicted(lake).objects_deleted == 3


def test_du_reads_shared_nodes_once_however_many_clones_there_are(lake):
    import_files(lake, BASE, {f"p={n // 4}/{n}": blob(n + 1) for n in range(200)})
    alone = catalog_rows(lake.du)
    for number in range(20):
        lake.clone(BASE, f"dev.s.c{number}")
    assert catalog_rows(lake.du) <= alone + 3 * 20


def test_du_blocks_no_writer_and_reports_one_instant(family, monkeypatch):
    scan = cost._sizes

    def with_a_write_in_the_middle(*args):
        writer = threading.Thread(target=put, args=(family, BASE, "new", blob(4)))
        writer.start()
        writer.join(20)
        assert not writer.is_alive()
        return scan(*args)

    monkeypatch.setattr(cost, "_sizes", with_a_write_in_the_middle)
    assert family.du().stored_bytes == 1230
    assert family.describe(BASE).bytes == 1234


def test_the_command_prices_a_part_of_the_volume(family):
    put(family, OLDER, "d", blob(4))
    usage = command_json(family, "du", "dev", "--price-per-gb", 2**30)
    assert [(t["name"], t["charged_bytes"], t["cost"]) for t in usage["tables"]] == [
        (YOUNGER, 0, 0),
        (OLDER, 4, 4),
    ]
    assert (usage["other_tables_bytes"], usage["stored_bytes"]) == (1230, 1234)
    [line] = [line for line in command(family, "du").stdout.splitlines() if BASE in line]
    assert line.split() == [BASE, "table", "1.23", "KB", "1.23", "KB", "0", "bytes", "0", "bytes"]


def test_bad_input_is_refused(family):
    with pytest.raises(NotFound, match="Did you mean prod"):
        family.du("prd")
    for price in (-1, float("nan")):
        with pytest.raises(InvalidInput, match="not a price"):
            family.du(price_per_gb=price)
