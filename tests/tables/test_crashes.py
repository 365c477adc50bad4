"""One workload, stopped at each store request and catalog commit in turn, before and after its effect."""

import itertools
import os
import shutil
from contextlib import suppress
from copy import copy
from pathlib import Path

import pytest
from faults import Crash, Faults, still_leases  # noqa: F401
from lakes import contents, files_under, import_files, put

import clonefs
from clonefs.catalog.connection import ConnectionLost
from clonefs.errors import StoreError

pytestmark = pytest.mark.usefixtures("still_leases")
BASE, CLONE = "db.s.base", "db.s.clone"
FIRST = {"a": b"one", "p=1/b": b"two"}
SECOND = FIRST | {"c": b"three"}
THIRD = SECOND | {"a": b"four"}
FOURTH = {"a": b"four", "d": b"five"}

#: Each step, and what then can be read. A bare name is a head; `dropped` is what `undrop` gives.
STEPS = [
    (lambda lake: import_files(lake, BASE, FIRST), {BASE: FIRST, f"{BASE}@v1": FIRST}),
    (lambda lake: put(lake, BASE, "c", b"three"), {BASE: SECOND}),
    (lambda lake: lake.clone(BASE, CLONE), {f"{BASE}@v2": SECOND, CLONE: SECOND, f"{CLONE}@v1": SECOND}),
    (lambda lake: put(lake, CLONE, "a", b"four"), {CLONE: THIRD}),
    (lambda lake: lake.commit(CLONE), {f"{CLONE}@v2": THIRD}),
    (lambda lake: lake.drop(BASE), {BASE: None, f"{BASE}@v1": None, f"{BASE}@v2": None, "dropped": SECOND}),
    (lambda lake: lake.engine.journal.checkpoint(), {}),
    (lambda lake: lake.clock.advance(days=8), {"dropped": None, f"{CLONE}@v1": None}),
    (lambda lake: import_files(lake, CLONE, FOURTH, replace=True), {CLONE: FOURTH, f"{CLONE}@v3": FOURTH}),
    (lambda lake: lake.gc(), {}),
    (lambda lake: lake.engine.journal.checkpoint(), {}),
]
#: What can be read after so many steps.
STATES = [
    {name: files for name, files in state.items() if files is not None}
    for state in itertools.accumulate((change for _, change in STEPS), dict.__or__, initial={})
]


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    # It is the process that dies here, not the machine.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def readable(lake):
    state = {}
    for table in (listed.name for listed in lake.ls()):
        for name in (table, *(f"{table}@v{version.version}" for version in lake.log(table))):
            state[name] = contents(lake, name)
    for listed in lake.ls(dropped=True):
        if listed.dropped:
            state["dropped"] = contents(lake, lake.undrop(listed.name).name)
    return state


def without_unversioned(state):
    """The same with each head at its newest version."""
    heads = {name.partition("@")[0]: files for name, files in sorted(state.items()) if "@" in name}
    return state | heads


def assert_sound_and_then_tidy(lake):
    assert lake.fsck(deep=True).problems == []
    for _ in range(2):
        lake.clock.advance(days=8)
        lake.gc()
    wanted = {data for listed in lake.ls() for data in contents(lake, listed.name).values()}
    assert sorted(files_under(Path(lake.engine.store.url, "data")).values()) == sorted(wanted)
    assert lake.fsck().problems == []


def run_until(volume, hook):
    """The events that the workload met, and how many of its steps returned."""
    volume.close()
    done = 0
    with Faults(volume.directory, volume.clock) as faults:
        faults.hook = lambda event: hook(len(faults.events) - 1, event)
        with suppress(Crash, StoreError):
            for step, _ in STEPS:
                step(faults.volume)
                done += 1
        return list(faults.events), done


def fail_at(point, error):
    def hook(position, event):
        if position == point:
            raise error

    return hook


def assert_nothing_lost(volume, done, elsewhere):
    shutil.copytree(volume.engine.store.url, elsewhere / "store")
    with clonefs.Volume(volume.directory, clock=copy(volume.clock)) as lake:
        assert readable(lake) in STATES[done : done + 2]
        assert_sound_and_then_tidy(lake)

    report = clonefs.recover(elsewhere, store=elsewhere / "store", take_over=True)
    with clonefs.Volume(elsewhere, clock=volume.clock) as lake:
        state = readable(lake)
        assert state in [without_unversioned(allowed) for allowed in STATES[done : done + 2]]
        # What was closed and is in no version is at least pointed out.
        saved = {Path(orphan.url).read_bytes() for orphan in report.orphans}
        saved |= {data for files in state.values() for data in files.values()}
        assert saved >= {data for files in STATES[done].values() for data in files.values()}
        assert_sound_and_then_tidy(lake)


# Shares, so that several workers can run them. PostgreSQL has one share, unless asked for all.
SHARES = 3
CASES = [("sqlite", share, SHARES) for share in range(SHARES)]
CASES += [("postgres", 0, 1 if os.environ.get("CLONEFS_TEST_EVERY_CRASH") else 13)]


@pytest.mark.parametrize(("catalog", "first", "stride"), CASES)
def test_a_crash_at_any_point_loses_nothing(make_volume, tmp_path, catalog, first, stride):
    events, done = run_until(make_volume(catalog=catalog), lambda position, event: None)
    assert done == len(STEPS)
    assert {event.action for event in events} >= {"commit", "put", "create", "delete"}
    for point in range(first, len(events), stride):
        print("crashing at", point, events[point])
        volume = make_volume(f"lake{point}", catalog=catalog, check=False)
        met, done = run_until(volume, fail_at(point, Crash()))
        assert len(met) == point + 1
        assert_nothing_lost(volume, done, tmp_path / f"recovered{point}")


def test_a_store_that_fails_at_any_point_loses_nothing(make_volume, tmp_path):
    events, _ = run_until(make_volume(), lambda position, event: None)
    # Unlike a crash, this lets the process clean up after a request that may have had its effect.
    one_of_each = {
        (event.action, event.key.partition("/")[0], event.done, index // 40): index
        for index, event in enumerate(events)
        if event.action != "commit"
    }
    for point in one_of_each.values():
        print("failing at", point, events[point])
        volume = make_volume(f"lake{point}", check=False)
        _, done = run_until(volume, fail_at(point, StoreError("injected.")))
        assert done < len(STEPS)
        assert_nothing_lost(volume, done, tmp_path / f"recovered{point}")


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
@pytest.mark.parametrize("after_effect", [False, True])
def test_every_commit_may_lose_its_connection_and_happens_once(make_volume, tmp_path, catalog, after_effect):
    failing = itertools.cycle([True, False])

    def hook(position, event):
        if event.action == "commit" and event.done == after_effect and next(failing):
            raise ConnectionLost("injected.")

    volume = make_volume(catalog=catalog, check=False)
    _, done = run_until(volume, hook)
    assert done == len(STEPS)
    assert_nothing_lost(volume, done, tmp_path / "recovered")
