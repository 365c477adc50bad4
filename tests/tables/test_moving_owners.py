"""A rename gives nobody files that were not theirs."""

from functools import partial

import pytest
from lakes import contents, import_files
from msgspec.structs import replace

from clonefs.catalog.transaction import Actor
from clonefs.tables import operations, paths

ALICE, BOB = 1001, 1002


def as_user(lake, uid, work, *operands, **options):
    parts = [tuple(operand.split("/")) for operand in operands]
    return lake.engine.catalog.write(lambda txn: work(txn, *parts, **options), Actor(uid=uid))


def give_to_alice(txn, parts):
    operations.change_attributes(txn, paths.existing(txn, parts)[0], partial(replace, uid=ALICE))


def owner(lake, path):
    return as_user(lake, 0, paths.existing, path)[1].entry.attributes.uid


@pytest.fixture(autouse=True)
def alices_table_and_bobs_clone(lake):
    import_files(lake, "db.s.t", {"d/e/secret": b"x"})
    for path in ("db/s/t", "db/s/t/d/e", "db/s/t/d/e/secret"):
        as_user(lake, 0, give_to_alice, path)
    lake.clone("db.s.t", "db.s.bobs", owner=BOB)


@pytest.mark.parametrize(("source", "target", "uid"), [("t", "bobs", ALICE), ("bobs", "t", BOB)])
def test_a_directory_that_moves_to_another_table_keeps_the_owners_inside(lake, source, target, uid):
    as_user(lake, BOB, paths.move, f"db/s/{source}/d", f"db/s/{target}/moved")
    assert owner(lake, f"db/s/{target}/moved/e") == owner(lake, f"db/s/{target}/moved/e/secret") == uid
    assert contents(lake, f"db.s.{target}") == {"d/e/secret": b"x", "moved/e/secret": b"x"}


def test_moving_a_table_to_the_name_of_ones_own_removed_table_does_not_take_it_over(lake):
    as_user(lake, BOB, paths.remove, "db/s/bobs", is_directory=True, recursive=True)
    as_user(lake, BOB, paths.move, "db/s/t", "db/s/bobs")
    assert owner(lake, "db/s/bobs") == owner(lake, "db/s/bobs/d/e/secret") == ALICE
