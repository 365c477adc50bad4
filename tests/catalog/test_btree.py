"""The shared tree beside plain dictionaries."""

import stat
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clonefs.catalog import btree, counts, nodes, tree
from clonefs.catalog.entry import Attributes, Entry
from clonefs.errors import NotADirectory

FILE, DIRECTORY = Attributes(stat.S_IFREG), Attributes(stat.S_IFDIR)
# Letter case, accents and characters beyond 16 bits sort differently in most collations.
names = st.text("aB_é%?'\U0001f600\uffee", min_size=1, max_size=2)
changes = st.dictionaries(names, st.none() | st.integers(1, 3), max_size=25)
steps = st.tuples(
    st.sampled_from(["edit", "edit", "edit", "clone", "empty", "drop"]), st.integers(0, 9), changes
)


class Discard(Exception):
    pass


def rolled_back(catalog, work):
    def then_discard(txn):
        work(txn)
        raise Discard

    with pytest.raises(Discard):
        catalog.write(then_discard)


def apply(txn, root, sizes):
    new = btree.apply(
        txn, root, {name: size and Entry(name, FILE, size=size) for name, size in sizes.items()}
    )
    counts.repoint(txn, root, new)
    counts.settle(txn)
    # So that what follows reads rows.
    txn.nodes.clear()
    return new


def collect(txn):
    counts.settle(txn)
    while garbage := nodes.garbage(txn, txn.seq, 100):
        nodes.free(txn, garbage)


def sizes_of(pair):
    return tuple(entry and (entry.name, entry.size) for entry in pair)


def assert_agrees(txn, root, model):
    assert [(entry.name, entry.size) for entry in btree.scan(txn, root)] == sorted(model.items())
    assert [entry.name for entry in btree.scan(txn, root, "a")] == sorted(
        name for name in model if name >= "a"
    )
    assert {name: btree.find(txn, root, name).size for name in model} == model
    assert btree.find(txn, root, "!") is btree.find(txn, root, "zzz") is None
    totals = btree.totals(txn, root)
    assert (totals.files, totals.bytes) == (len(model), sum(model.values()))


def test_trees_that_share_nodes_agree_with_dictionaries(catalog, monkeypatch):
    monkeypatch.setattr(btree, "FANOUT", 3)

    def play(txn, script):
        trees = [(None, {})]
        for action, pick, sizes in script:
            root, model = trees.pop(pick % len(trees))
            if action == "clone":
                nodes.seal(txn, root)
                counts.repoint(txn, None, root)
                trees.append((root, model))
            if action == "drop":
                counts.repoint(txn, root, None)
                root, model = None, {}
            if action == "empty":
                sizes = dict.fromkeys(sorted(model)[pick % 3 :])
            trees.append((apply(txn, root, sizes), {k: v for k, v in (model | sizes).items() if v}))
            collect(txn)
        for root, model in trees:
            assert_agrees(txn, root, model)
            first, theirs = trees[0]
            assert list(map(sizes_of, btree.differences(txn, first, root))) == [
                tuple(side.get(name) and (name, side[name]) for side in (theirs, model))
                for name in sorted(theirs | model)
                if theirs.get(name) != model.get(name)
            ]
        pointers = Counter(child for (child,) in txn.db.rows("SELECT child FROM entries") if child)
        pointers.update(root for root, _ in trees if root)
        assert dict(txn.db.rows("SELECT id, refs FROM nodes")) == pointers
        for root, _ in trees:
            counts.repoint(txn, root, None)
        collect(txn)
        assert txn.db.rows("SELECT id FROM nodes UNION ALL SELECT node FROM entries") == []

    @settings(
        max_examples=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(steps, min_size=4, max_size=12))
    def check(script):
        rolled_back(catalog, lambda txn: play(txn, script))

    check()


def test_a_change_to_a_shared_tree_copies_one_path_and_a_diff_reads_only_that(catalog, monkeypatch):
    def work(txn):
        old = apply(txn, None, {f"{number:05}": 1 for number in range(5000)})
        nodes.seal(txn, old)
        counts.repoint(txn, None, old)
        before = txn.volume.next_id
        new = apply(txn, old, {"02500": 2})
        assert txn.volume.next_id - before == 3
        apply(txn, new, {"02501": 2})
        assert txn.volume.next_id - before == 3
        assert len(list(btree.differences(txn, old, new))) == 2
        assert len(txn.nodes) == 6

    rolled_back(catalog, work)


def test_paths_make_their_directories_and_totals_ride_up(catalog):
    def work(txn):
        files = {("k=1", "j=2", "a"): Entry("", FILE, size=5), ("k=1", "b"): Entry("", FILE, size=7)}
        root = tree.edit(txn, None, files, DIRECTORY)
        walked = [
            ("/".join(path), entry.totals and entry.totals.bytes) for path, entry in tree.walk(txn, root)
        ]
        assert walked == [("k=1", 12), ("k=1/b", None), ("k=1/j=2", 5), ("k=1/j=2/a", None)]
        paths = [path for path, _ in tree.walk(txn, root)]
        for done, after in enumerate(paths, 1):
            assert [path for path, _ in tree.walk(txn, root, after)] == paths[done:]
        with pytest.raises(NotADirectory):
            tree.edit(txn, root, {("k=1", "b", "c"): Entry("", FILE)}, DIRECTORY)
        root = tree.edit(txn, root, {("k=1", "j=2", "a"): None, ("no", "such"): None}, DIRECTORY)
        assert btree.totals(txn, root).bytes == 7
        assert tree.lookup(txn, root, ("k=1", "j=2")).child is tree.lookup(txn, root, ("no",)) is None

    rolled_back(catalog, work)
