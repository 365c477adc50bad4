"""A volume beside a plain model of it: every table and every retained version must agree."""

import itertools
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from lakes import contents, import_files, put, remove, stored_objects

from clonefs.catalog import btree
from clonefs.errors import AlreadyExists, NotFound
from clonefs.tables import locations, namespace, operations
from clonefs.tables.locations import Location

RETENTION_DAYS = 7
names = st.sampled_from([f"db.s.t{number}" for number in range(4)])
paths = st.sampled_from([f"{directory}f{n}" for directory in ("", "a/", "a/b/") for n in range(8)])
data = st.sampled_from([b"", b"x", b"yy", b"z" * 20_000]) | st.binary(max_size=8)
picks = st.integers(0, 99)


@dataclass
class Table:
    head: dict
    #: Each version's files, and the day on which it stopped being the newest.
    versions: list = field(default_factory=list)
    ended: dict = field(default_factory=dict)
    dirty: bool = False
    dropped: int | None = None


class Lake(RuleBasedStateMachine):
    def __init__(self, lake):
        super().__init__()
        self.lake, self.day = lake, 0
        self.live, self.dropped = {}, {}
        # An anchor, because the versions of a table that loses its last file are partial for an hour.
        files = {"anchor": b"anchor"} | {f"f{n}": bytes([n]) for n in range(8)}
        import_files(lake, "db.s.t0", files)
        self.live["db.s.t0"] = Table(dict(files), [files])

    def table(self, pick):
        return sorted(self.live.items())[pick % len(self.live)]

    def file(self, pick, file_pick):
        name, table = self.table(pick)
        files = sorted(table.head.keys() - {"anchor"})
        return name, table, files[file_pick % len(files)] if files else None

    def add_version(self, table):
        table.ended[len(table.versions)] = self.day
        table.versions.append(dict(table.head))
        table.dirty = False

    def capture(self, table):
        if table.dirty:
            self.add_version(table)

    def retained(self, table):
        numbered = enumerate(table.versions, 1)
        return {n: files for n, files in numbered if table.ended.get(n, self.day) + RETENTION_DAYS > self.day}

    def store(self, name, table, path, content):
        put(self.lake, name, path, content)
        table.head[path], table.dirty = content, True

    def location(self, txn, name, path):
        return Location(namespace.find(txn, tuple(name.split("."))).id, tuple(path.split("/")))

    has_tables = precondition(lambda self: self.live)

    @has_tables
    @rule(pick=picks, path=paths, content=data)
    def write(self, pick, path, content):
        self.store(*self.table(pick), path, content)

    @has_tables
    @rule(pick=picks, file_pick=picks, content=data, size=st.none() | st.integers(0, 9))
    def append_or_truncate(self, pick, file_pick, content, size):
        name, table, path = self.file(pick, file_pick)
        if path:
            old = contents(self.lake, name)[path]
            assert old == table.head[path]
            self.store(name, table, path, old + content if size is None else old[:size])

    @has_tables
    @rule(pick=picks, file_pick=picks)
    def unlink(self, pick, file_pick):
        name, table, path = self.file(pick, file_pick)
        if path:
            remove(self.lake, name, path)
            del table.head[path]
            table.dirty = True

    @has_tables
    @rule(pick=picks, file_pick=picks, number=st.integers(0, 7))
    def rename(self, pick, file_pick, number):
        name, table, path = self.file(pick, file_pick)
        if path and path != f"f{number}":

            def work(txn):
                at = self.location(txn, name, path)
                source, target = (
                    (Location(at.item, at.path[:-1]), at.path[-1]),
                    (Location(at.item), f"f{number}"),
                )
                operations.rename(txn, source, target, own=True, mtime=txn.now)

            self.lake.engine.write(work)
            table.head[f"f{number}"], table.dirty = table.head.pop(path), True

    @has_tables
    @rule(pick=picks, file_pick=picks, other=picks, target_path=paths)
    def reflink(self, pick, file_pick, other, target_path):
        name, table, path = self.file(pick, file_pick)
        other_name, other_table = self.table(other)
        if path:

            def work(txn):
                entry = locations.describe(txn, self.location(txn, name, path)).entry
                operations.put(txn, self.location(txn, other_name, target_path), entry, mtime=txn.now)

            self.lake.engine.write(work)
            other_table.head[target_path], other_table.dirty = table.head[path], True

    @has_tables
    @rule(pick=picks, new=names, version=st.none() | picks)
    def clone(self, pick, new, version):
        name, table = self.table(pick)
        if new in self.live:
            with pytest.raises(AlreadyExists):
                self.lake.clone(name, new)
            return
        if version is None:
            self.lake.clone(name, new)
            self.capture(table)
            files = table.head
        else:
            number = version % len(table.versions) + 1
            if (files := self.retained(table).get(number)) is None:
                with pytest.raises(NotFound, match="no longer kept"):
                    self.lake.clone(f"{name}@v{number}", new)
                return
            self.lake.clone(f"{name}@v{number}", new)
        self.live[new] = Table(dict(files), [dict(files)])

    @has_tables
    @rule(pick=picks)
    def commit(self, pick):
        name, table = self.table(pick)
        self.lake.commit(name)
        self.add_version(table)

    @precondition(lambda self: len(self.live) > 1)
    @rule(pick=picks)
    def drop(self, pick):
        name, table = self.table(pick)
        self.lake.drop(name)
        self.capture(table)
        table.dropped = self.day
        self.dropped.setdefault(name, []).append(self.live.pop(name))

    @rule(name=names)
    def undrop(self, name):
        last = self.dropped[name][-1] if self.dropped.get(name) else None
        if name in self.live or last is None or last.dropped + RETENTION_DAYS <= self.day:
            with pytest.raises((AlreadyExists, NotFound)):
                self.lake.undrop(name)
        else:
            self.lake.undrop(name)
            self.live[name] = self.dropped[name].pop()
            self.add_version(last)

    @rule(days=st.sampled_from([1, 3, 8]))
    def pass_time(self, days):
        self.lake.clock.advance(days=days)
        self.day += days

    @rule()
    def gc(self):
        predicted = self.lake.gc(dry_run=True)
        assert self.lake.gc() == predicted
        within = [
            t for tables in self.dropped.values() for t in tables if t.dropped + RETENTION_DAYS > self.day
        ]
        held = [
            files for t in (*self.live.values(), *within) for files in (t.head, *self.retained(t).values())
        ]
        wanted = {content for files in held for content in files.values() if content}
        assert sorted(stored_objects(self.lake).values()) == sorted(map(len, wanted))
        self.agree()

    def agree(self):
        assert {listed.name for listed in self.lake.ls()} == set(self.live)
        for name, table in self.live.items():
            assert contents(self.lake, name) == table.head
            assert self.lake.describe(name).bytes == sum(map(len, table.head.values()))
            kept = {v.version: contents(self.lake, f"{name}@v{v.version}") for v in self.lake.log(name)}
            assert kept == self.retained(table)

    def teardown(self):
        with self.lake:
            self.agree()
            assert self.lake.fsck().problems == []


@pytest.mark.parametrize(("catalog", "examples"), [("sqlite", 30), ("postgres", 8)])
def test_every_table_and_version_agrees_with_a_model(make_volume, monkeypatch, catalog, examples):
    # So that a few files make a tree of several levels.
    monkeypatch.setattr(btree, "FANOUT", 3)
    count = itertools.count()
    run_state_machine_as_test(
        lambda: Lake(make_volume(f"lake{next(count)}", catalog=catalog, check=False)),
        settings=settings(
            max_examples=examples,
            stateful_step_count=60,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
