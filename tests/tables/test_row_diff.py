"""`diff --rows`, against counting the rows of both sides."""

import random
from collections import Counter

import pytest
from lakes import import_files, parquet

from clonefs.errors import Refused
from clonefs.tables.reading import OpenTable


def differences(lake, first, second):
    return [tuple(row.values()) for row in lake.diff_rows(first, second).read_all().to_pylist()]


@pytest.mark.parametrize("seed", range(4))
def test_differences_count_duplicates(lake, seed):
    rng = random.Random(seed)
    pool = [[rng.choice([1, 2, 3, None]) for _ in range(3)] + [4] for _ in range(4)]
    counts = []
    for name in ("a.b.one", "a.b.two"):
        files = {(k, n): rng.choice(pool) for k in "xy" for n in rng.sample(range(4), 3)}
        import_files(lake, name, {f"k={k}/{n}": parquet(v=values) for (k, n), values in files.items()})
        counts.append(Counter((value, k) for (k, _), values in files.items() for value in values))
    expected = [("-", *row) for row in (counts[0] - counts[1]).elements()]
    expected += [("+", *row) for row in (counts[1] - counts[0]).elements()]
    assert expected and Counter(differences(lake, "a.b.one", "a.b.two")) == Counter(expected)


def test_only_files_that_differ_are_read(lake, orders, monkeypatch):
    lake.sql(f"UPDATE {orders.name} SET amount = 0 WHERE id = 150")
    read, open_file = set(), OpenTable.open
    monkeypatch.setattr(OpenTable, "open", lambda *args: read.add(args[1][0]) or open_file(*args))
    assert differences(lake, f"{orders.name}@v1", orders.name) == [
        ("+", 150, 0, 0.0, "2026-03-02"),
        ("-", 150, 0, 225.0, "2026-03-02"),
    ]
    assert differences(lake, orders.name, orders.name) == [] and read == {"day=2026-03-02"}


def test_sides_may_have_different_columns(lake):
    import_files(lake, "a.b.one", {"f": parquet(change=[1, 2])})
    import_files(lake, "a.b.two", {"f": parquet(change=[1, 2], more=[None, [5]])})
    assert lake.diff_rows("a.b.one", "a.b.two").read_all().to_pylist() == [
        {"_change": "+", "change": 2, "more": [5]},
        {"_change": "-", "change": 2, "more": None},
    ]


def test_another_table_format_has_no_row_diff(lake, orders):
    import_files(lake, "a.b.t", {"f.parquet": parquet(x=[1]), "_delta_log/0.json": b"{}"})
    with pytest.raises(Refused, match="Delta"):
        lake.diff_rows(orders.name, "a.b.t")
