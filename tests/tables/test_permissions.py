"""A clone never widens access (rule 9), by the access check of acl(5) written out here."""

import itertools
import random
import stat

import pytest
from lakes import import_files
from msgspec.structs import replace

from clonefs.catalog.entry import Attributes
from clonefs.tables import locations, operations, permissions
from clonefs.tables.permissions import MASK, OTHER, OWNER, OWNING_GROUP, Who

USERS, GROUPS, CLONER = (1, 2, 3), (10, 11, 12), 9
PEOPLE = [
    (user, groups) for user in USERS for size in range(3) for groups in itertools.combinations(GROUPS, size)
]


def may(attributes, user, groups, bit):
    acl = permissions.acl_of(attributes)
    if user == attributes.uid:
        return bool(acl[OWNER] & bit)
    if not attributes.mode & stat.S_IRWXG:
        # Linux then looks at the mode alone.
        return attributes.gid not in groups and bool(attributes.mode & bit)
    matching = [acl[key] for key in [(Who.USER, user)] if key in acl] or [
        rights
        for (who, number), rights in acl.items()
        if (who == Who.GROUP and number in groups) or (who == Who.OWNING_GROUP and attributes.gid in groups)
    ]
    return any(rights & acl.get(MASK, 7) & bit for rights in matching) if matching else bool(acl[OTHER] & bit)


def any_directory(choose):
    acl = {key: choose((0, 5, 7)) for key in (OWNER, OWNING_GROUP, OTHER)}
    for _ in range(choose(range(3))):
        named = choose([(Who.USER, choose(USERS)), (Who.GROUP, choose(GROUPS))])
        acl |= {named: choose((0, 5, 7)), MASK: choose((0, 5, 7))}
    return permissions.with_acl(Attributes(stat.S_IFDIR, choose(USERS), choose(GROUPS)), acl)


@pytest.mark.parametrize("bits", [permissions.SEARCH, 7])
def test_nobody_but_the_cloner_gains_a_right_whatever_the_acls(bits):
    choose, kept = random.Random(0).choice, 0
    for _ in range(1500):
        base, *gates = (any_directory(choose) for _ in range(choose((1, 2, 3))))
        clone = permissions.narrowed(base, CLONER, gates, bits=bits)
        assert clone.uid == CLONER and clone.mode & stat.S_IRWXU == stat.S_IRWXU
        for (user, groups), bit in itertools.product(PEOPLE, (4, 2, 1)):
            if may(clone, user, groups, bit):
                kept += 1
                assert may(base, user, groups, bit), (base, gates, user, groups, bit)
                assert all(may(gate, user, groups, bit if bits == 7 else 1) for gate in gates)
    assert kept > 10_000


def attributes_of(lake, path):
    return lake.engine.read(lambda snap: locations.resolve(snap, tuple(path.split("/"))))[1].entry.attributes


def change(lake, path, **fields):
    def work(txn):
        location, _ = locations.resolve(txn, tuple(path.split("/")))
        operations.change_attributes(txn, location, lambda old: replace(old, **fields))

    lake.engine.write(work)


@pytest.mark.parametrize("how", ["shallow", "deep", "to_volume"])
def test_every_kind_of_clone_is_closed_as_its_base_and_runs_no_program_as_its_owner(lake, make_volume, how):
    import_files(lake, "prod.hr.pay", {"program": b"1"})
    change(lake, "prod/hr/pay/program", mode=stat.S_IFREG | stat.S_ISUID | 0o755)
    change(lake, "prod", mode=stat.S_IFDIR | 0o700)
    target = make_volume("far") if how == "to_volume" else lake
    options = {"deep": how == "deep", "to_volume": target if how == "to_volume" else None}
    lake.clock.advance(hours=1)
    change(lake, "prod/hr/pay/program", mtime=1)
    lake.clone("prod.hr", "dev.hr", owner=CLONER, **options)
    assert not may(attributes_of(target, "dev/hr"), 2, (), permissions.SEARCH)
    program = attributes_of(target, "dev/hr/pay/program")
    assert (program.uid, program.mode & stat.S_ISUID) == (CLONER, 0)
