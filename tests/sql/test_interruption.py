"""Ctrl-C that arrives while DuckDB is inside one of our file callbacks."""

import signal

import pytest
from lakes import import_files, parquet

from clonefs.tables.rows import duck

WORK = {
    "delete": lambda lake: lake.sql("DELETE FROM a.b.t WHERE n = 1"),
    "purge": lambda lake: lake.purge("a.b.t", where="n = 1"),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("callback", ["read_at", "close"])
def test_it_ends_the_work_and_nothing_lands(lake, monkeypatch, callback, work):
    import_files(lake, "a.b.t", {"f": parquet(n=[1, 2])})
    handler, real, sent = signal.getsignal(signal.SIGINT), getattr(duck.Stream, callback), []

    def interrupted(*arguments):
        result = real(*arguments)
        if not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(duck.Stream, callback, interrupted)
        WORK[work](lake)
    assert [version.rows for version in lake.log("a.b.t")] == [2]
    assert signal.getsignal(signal.SIGINT) is handler
