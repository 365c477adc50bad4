"""The kernel enforces what the view's entries say, so these tests work out what it would decide."""

import itertools
import os

import pytest
from delta_views import TABLE, commit, view_of
from lakes import parquet
from msgspec.structs import replace

from clonefs.tables import locations, namespace, operations, permissions
from clonefs.tables.permissions import MASK, OTHER, OWNER, OWNING_GROUP, READ, SEARCH, Who

ANN, BOB, EVE, TEAM = 5001, 5002, 5003, 6000
GROUPS = {ANN: {TEAM}, BOB: {TEAM}, EVE: set()}


def may(user, attributes, right):
    acl = permissions.acl_of(attributes)
    if user == attributes.uid:
        return bool(acl[OWNER] & right)
    groups = [acl[key] for key in ((Who.GROUP, gid) for gid in GROUPS[user]) if key in acl]
    groups += [acl[OWNING_GROUP]] * (attributes.gid in GROUPS[user])
    matching = [acl[Who.USER, user]] if (Who.USER, user) in acl else groups
    return (
        any(rights & acl.get(MASK, 7) & right for rights in matching)
        if matching
        else bool(acl[OTHER] & right)
    )


def readers(view, path):
    way = [view.lookup(path[:depth]).attributes for depth in range(len(path) + 1)]
    return {
        user for user in GROUPS if all(may(user, a, SEARCH) for a in way[:-1]) and may(user, way[-1], READ)
    }


def protect(lake, path, mode, owner=ANN, acl=()):
    def change(attributes):
        attributes = permissions.with_mode(replace(attributes, uid=owner, gid=TEAM), mode)
        for user, rights in acl:
            attributes = permissions.with_rights(attributes, (Who.USER, user), rights)
        return attributes

    def work(txn):
        table = namespace.find(txn, tuple(TABLE.split(".")))
        operations.change_attributes(
            txn, locations.Location(table.id, tuple(filter(None, path.split("/")))), change
        )

    lake.engine.write(work)
    lake.commit(TABLE)


def data_path(view, directory):
    [holder] = [
        e.name for e in view.listing(()) if e.name != "_delta_log" and view.lookup((e.name, directory))
    ]
    return holder, directory, "a"


@pytest.mark.parametrize(
    ("changes", "allowed"),
    [
        ([], {ANN, BOB, EVE}),
        ([("k=1", 0o750)], {ANN, BOB}),
        ([("k=1/a", 0o600)], {ANN}),
        ([("k=1/a", 0o600, BOB)], {BOB}),
        ([("k=1/a", 0o640, BOB)], {ANN, BOB}),
        ([("k=1", 0o700, ANN, [(EVE, 5)])], {ANN, EVE}),
        ([("k=1/a", 0o644, ANN, [(BOB, 0)])], {ANN, EVE}),
        ([("k=1/a", 0o600), ("k=1/a", 0o644)], {ANN, BOB, EVE}),
    ],
)
@pytest.mark.parametrize("removed", [False, True])
def test_a_file_and_the_log_that_describes_it_are_only_for_those_who_may_read_it(
    lake, changes, allowed, removed
):
    commit(lake, dict.fromkeys(("k=1/a", "k=2/a"), parquet(salary=[100])))
    view = view_of(lake)
    for change in itertools.chain([("", 0o755)], changes):
        protect(lake, *change)
        view.listing(())
    if removed:
        commit(lake, {"k=1/a": None})
        protect(lake, "k=1", 0o755)
    assert readers(view, data_path(view, "k=1")) == allowed
    assert readers(view, data_path(view, "k=2")) == set(GROUPS)
    assert readers(view, ("_delta_log", f"{1:020}.json")) == allowed


def test_a_revocation_on_the_table_covers_the_view(lake):
    commit(lake, {"k=1/a": parquet(id=[1])})
    view = view_of(lake)
    protect(lake, "", 0o700)
    assert readers(view, data_path(view, "k=1")) == readers(view, ("_delta_log", f"{1:020}.json")) == {ANN}


def test_whoever_clones_owns_the_clones_view(lake):
    commit(lake, {"k=1/a": parquet(id=[1])})
    protect(lake, "k=1/a", 0o600, os.geteuid())
    lake.clone(TABLE, "db.s.copy", owner=BOB)
    view = view_of(lake, "db.s.copy")
    assert readers(view, data_path(view, "k=1")) == readers(view, ("_delta_log", f"{1:020}.json")) == {BOB}
