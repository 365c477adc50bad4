"""Random commands beside a plain model of names over time: a tag or an instant gives what it gave then."""

import itertools
import random
from contextlib import suppress

import pytest
from instants import now
from lakes import contents, import_files, parquet, put, stored_objects

import clonefs
from clonefs.errors import AlreadyExists, Conflict, InvalidInput, NotFound, ReadOnly, Refused
from clonefs.filesystem import ClonefsFileSystem
from clonefs.tables import namespace

DATABASES = ["p", "q"]
SCHEMAS = [f"{database}.{name}" for database in DATABASES for name in "sz"]
TABLES = [f"{schema}.{name}" for schema in SCHEMAS for name in "ab"]
REFUSALS = (AlreadyExists, Conflict, InvalidInput, NotFound, ReadOnly, Refused, FileNotFoundError)
#: In hours. No schema or database is given less than a week, and no table less than a day.
DAY, WEEK = 24, 7 * 24


def below(state, top):
    """By the rest of their names."""
    return {name.removeprefix(top): one for name, one in state.items() if f"{name}.".startswith(f"{top}.")}


def placed(state, top):
    return {top + rest: one for rest, one in state.items()}


def without(state, *tops):
    return {name: one for name, one in state.items() if not any(below({name: one}, top) for top in tops)}


def sizes(state):
    return {name: sum(map(len, files.values())) for name, files in state.items()}


class Model:
    """Each command returns the live tables that it must leave, or `None` if the model does not say."""

    def __init__(self, make_volume, seed):
        self.lake, self.other = make_volume("lake"), make_volume("other")
        self.random, self.numbers = random.Random(seed), itertools.count(1)
        self.live, self.hours, self.rows, self.removed = {}, 0, {}, set()
        #: What each tag stands for, by the id of what was given it, and when each id was last seen live.
        self.tags, self.seen = {}, {}
        self.instants, self.transactions = [], []

    def do(self, command, *args, **options):
        print(command, args, options)
        return getattr(self.lake, command)(*args, **options)

    def level(self):
        return self.random.choice([TABLES, TABLES, SCHEMAS, SCHEMAS, DATABASES])

    def pick(self, level=None):
        level = level or self.level()
        return self.random.choice([name for name in level if below(self.live, name)] or level)

    def ids(self):
        found = self.lake.engine.read(lambda snap: list(namespace.subtree(snap, namespace.find(snap, ()))))
        return {".".join(parts): item.id for parts, item in found}

    def tagged(self):
        names = {item: name for name, item in self.ids().items()}
        return [(names[item], tag, state) for (item, tag), state in self.tags.items() if item in names]

    def pick_tag(self):
        return self.random.choice(self.tagged() or [("p", "none", {})])

    def data(self):
        """Of a size that tells it from others."""
        number = next(self.numbers)
        self.rows[number] = parquet(k=[number], filling=[random.Random(number).randbytes(7 * number)])
        return self.rows[number]

    def read(self, top=None):
        return {table.name: contents(self.lake, table.name) for table in self.lake.ls(top)}

    def listed(self, name, as_of=None):
        with suppress(NotFound):
            return below({one.name: one.bytes for one in self.lake.ls(name, as_of)}, name.partition("@")[0])
        return {}

    def load(self):
        name, files = self.random.choice(TABLES), {"f": self.data()}
        print("import", name)
        import_files(self.lake, name, files, replace=True)
        return self.live | {name: files}

    def write(self):
        name, path, data = self.pick(TABLES), self.random.choice("fg"), self.data()
        print("put", name, path)
        put(self.lake, name, path, data)
        return self.live | {name: self.live[name] | {path: data}}

    def rename(self):
        old, new = self.pick(level := self.level()), self.random.choice(level)
        self.transactions.append(self.do("rename", old, new))
        return without(self.live, old) | placed(below(self.live, old), new)

    def swap(self):
        one, two = self.pick(level := self.level()), self.pick(level)
        self.transactions.append(self.do("swap", one, two))
        swapped = placed(below(self.live, one), two) | placed(below(self.live, two), one)
        return without(self.live, one, two) | swapped

    def drop(self):
        self.transactions.append(self.do("drop", name := self.pick(), recursive=True))
        return without(self.live, name)

    def remove(self):
        print("rm", name := self.pick())
        ClonefsFileSystem(self.lake).rm(name.replace(".", "/"), recursive=True)
        self.removed.add(self.hours)
        return without(self.live, name)

    def remake(self):
        name, data = self.random.choice(TABLES), self.data()
        print("pipe", name)
        files = ClonefsFileSystem(self.lake)
        files.pipe_file(f"{name.replace('.', '/')}/f", data)
        files.make_versions()
        return self.live | {name: self.live.get(name, {}) | {"f": data}}

    def undrop(self):
        level = self.level()
        self.do("undrop", self.random.choice(level), self.random.choice([None, self.random.choice(level)]))

    def undo(self):
        self.do("restore", before=self.random.choice(self.transactions[-3:] or [1 << 40]))

    def clone(self):
        source, target = self.pick(level := self.level()), self.random.choice(level)
        self.do("clone", source, target, replace=True)
        return without(self.live, target) | placed(below(self.live, source), target)

    def clone_tag(self):
        name, tag, state = self.pick_tag()
        target = self.random.choice([DATABASES, SCHEMAS, TABLES][name.count(".")])
        self.do("clone", f"{name}@{tag}", target, replace=True)
        return without(self.live, target) | placed(state, target)

    def archive(self):
        """There and back."""
        source, target = self.pick(DATABASES), self.random.choice(DATABASES)
        self.do("clone", source, "archive", replace=True, read_only=True, to_volume=self.other)
        self.other.clone("archive", target, replace=True, to_volume=self.lake)
        return without(self.live, target) | placed(below(self.live, source), target)

    def publish(self):
        self.transactions.append(self.do("publish", self.pick(), merge=True).transaction)

    def tag(self):
        name, tag = self.pick(), self.random.choice("wxy")
        past = self.random.choice([None, None, *self.instants[-1:], *self.instants[-6:-5]])
        if past and (
            past[0] != self.hours or self.hours in self.removed or self.ids().get(name) not in past[2]
        ):
            past = None
        self.do("tag", name, tag, past and past[1])
        item = self.ids()[name]
        self.tags[item, tag] = past[2][item] if past else below(self.live, name)
        # Those below it have been tagged again.
        for inner, _, _ in self.tagged():
            if inner.startswith(f"{name}.") and (self.ids()[inner], tag) in self.tags:
                then = self.tags[self.ids()[inner], tag]
                assert sizes(then).items() <= self.listed(f"{inner}@{tag}").items()
                del self.tags[self.ids()[inner], tag]
        return self.live

    def untag(self):
        name, tag, _ = self.pick_tag()
        name = self.random.choice([name, name, self.pick()])
        self.do("tag", name, tag, delete=True)
        self.tags.pop((self.ids()[name], tag), None)
        # A tag of something lower may have been part of it, but goes whole if it goes.
        for other, same, _ in self.tagged():
            if (
                same == tag
                and other.count(".") > name.count(".")
                and tag not in self.lake.describe(other).tags
            ):
                del self.tags[self.ids()[other], tag]
        live = set(self.ids().values())
        self.tags = {key: state for key, state in self.tags.items() if key[0] in live or key[1] != tag}
        return self.live

    def restore(self):
        name, tag, state = self.pick_tag()
        self.transactions.append(self.do("restore", f"{name}@{tag}").transaction)
        assert placed(state, name).items() <= self.read().items()

    def retain(self):
        name = self.pick()
        self.do(
            "set", name, retention=self.random.choice(["1d" if name in TABLES else "7d", "30d", "default"])
        )
        return self.live

    def wait(self):
        print("wait", hours := self.random.choice([2, 2 * DAY, 8 * DAY, 40 * DAY]))
        self.lake.clock.advance(hours=hours)
        self.hours += hours
        self.tags = {key: one for key, one in self.tags.items() if self.hours - self.seen[key[0]] < WEEK}
        return self.live

    def gc(self):
        assert self.lake.gc(dry_run=True).bytes_freed == self.do("gc").bytes_freed
        usage = self.lake.du()
        charged = sum(table.charged_bytes + table.history_bytes for table in usage.tables)
        assert charged + usage.uncollected_bytes == sum(stored_objects(self.lake).values())
        return self.live

    def purge(self):
        name = self.pick()
        if self.random.random() < 0.5:
            report, gone = self.do("purge", name, history=True), None
        else:
            number = self.random.choice(list(self.rows) or [0])
            report, gone = self.do("purge", name, where=f"k = {number}"), self.rows.get(number)
        assert all(one.message.startswith("unfinished uploads") for one in report.survivors)
        self.instants.clear()
        ended = {tag for table in report.tables for tag in table.tags}
        for top, tag, state in self.tagged():
            if tag in ended or any(table.dropped for table in report.tables):
                left = self.listed(f"{top}@{tag}")
                state = self.tags[self.ids()[top], tag] = {rest: state[rest] for rest in left}
            if below({top: None}, name):
                assert all(gone not in files.values() for files in state.values())
        live = set(self.ids().values())
        self.tags = {key: state for key, state in self.tags.items() if key[0] in live and state}

    def recover(self):
        print("recover")
        for name in self.live:
            self.lake.commit(name)
        directory, store = (
            self.lake.directory.with_name(f"again{next(self.numbers)}"),
            self.lake.engine.store.url,
        )
        clonefs.recover(directory, store=store, take_over=True)
        old, self.lake = self.lake, clonefs.Volume(directory, clock=self.lake.clock)
        old.close()
        return self.live

    def step(self):
        often = [self.load, self.rename, self.swap, self.tag]
        sometimes = [self.write, self.drop, self.remove, self.remake, self.undrop, self.undo, self.clone]
        sometimes += [self.clone_tag, self.publish, self.untag, self.restore, self.retain, self.wait, self.gc]
        command = self.random.choice(often * 10 + sometimes * 4 + [self.purge, self.archive, self.recover])
        try:
            expected = command()
        except REFUSALS as error:
            print("  refused:", error)
            expected = self.live
        self.live = self.read() if expected is None else expected
        assert sorted((one.name, one.bytes) for one in self.lake.ls()) == sorted(sizes(self.live).items())
        assert self.lake.fsck().problems == []
        self.check_the_past()

    def check_the_past(self):
        ids = self.ids()
        self.seen |= dict.fromkeys(ids.values(), self.hours)
        for name, tag, state in self.tagged():
            assert self.listed(f"{name}@{tag}") == sizes(state), f"{name}@{tag}"
        if self.random.random() < 0.4:
            return
        held = {item: below(self.live, name) for name, item in ids.items() if name}
        self.instants.append((self.hours, instant := now(self.lake), held))
        # This makes versions of the heads, without which a later write would replace what they were.
        if self.live:
            self.lake.ls(as_of=instant)
        hours, instant, held = self.random.choice(self.instants[-30:])
        for name in (name for name in DATABASES + SCHEMAS if ids.get(name) in held):
            found, then = self.listed(name, instant), sizes(held[ids[name]])
            if self.hours - hours < DAY:
                assert then.items() <= found.items(), f"{name} as of {instant}"
            if self.removed:
                # A table that is removed and made again counts as overwritten, and so as there meanwhile.
                found = {rest: size for rest, size in found.items() if rest in then}
            assert found.items() <= then.items(), f"{name} as of {instant}"

    def finish(self):
        self.lake.gc()
        assert self.read() == self.live and self.lake.fsck().problems == []
        for number, (name, tag, state) in enumerate(self.tagged()):
            if state:
                copy = ".".join([f"copy{number}", *name.split(".")[1:]])
                self.lake.clone(f"{name}@{tag}", copy)
                assert below(self.read(copy), copy) == state
                self.lake.drop(f"copy{number}", recursive=True)
        for name in self.live:
            self.lake.commit(name)
        for _ in range(2):
            self.lake.clock.advance(days=31)
            for name, tag in itertools.product(DATABASES * 2, "wxy"):
                with suppress(NotFound, Refused):
                    self.lake.tag(name, tag, delete=True)
            self.lake.gc(orphans=True)
        wanted = {file.url for name in self.live for file in self.lake.files(name)}
        assert len(stored_objects(self.lake)) == len(wanted) and self.lake.fsck().problems == []


@pytest.mark.parametrize("seed", range(3))
def test_tags_and_instants_give_what_they_gave(make_volume, seed):
    model = Model(lambda name: make_volume(name, check=False), seed)
    try:
        for _ in range(100):
            model.step()
        model.finish()
    finally:
        model.lake.close()
