"""What a writable mount does by itself: automatic versions, the journal, expiry and collection."""

from collections.abc import Callable

import trio

from clonefs.catalog import items
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId
from clonefs.errors import Superseded
from clonefs.tables import collector, history, reading
from clonefs.tables.engine import Engine
from clonefs_mount import failures

_SWEEP_SECONDS = 0.5
_CHECK_SECONDS = 10
_COLLECT_SECONDS = 300
_PAUSE_AFTER_FAILURE_SECONDS = 10


async def keep_up(engine: Engine) -> None:
    checked = 0

    def check_catalog() -> None:
        """A catalog that has been taken over must not go on acknowledging closes until its next version."""
        nonlocal checked
        if (seq := engine.catalog.newest_seq()) != checked:
            engine.journal.require_current()
            checked = seq

    async with trio.open_nursery() as tasks:
        tasks.start_soon(_every, _CHECK_SECONDS, "checking the journal", check_catalog)
        tasks.start_soon(_every, _SWEEP_SECONDS, "making versions", lambda: _sweep(engine))
        tasks.start_soon(_every, _COLLECT_SECONDS, "collecting", lambda: collector.collect(engine))


async def _every(seconds: float, doing: str, work: Callable[[], object]) -> None:
    while True:
        await trio.sleep(seconds)
        try:
            # Both can be killed anywhere, so the end of the mount need not wait for them.
            await trio.to_thread.run_sync(work, abandon_on_cancel=True)
        except Exception as error:
            failures.report(doing, error)
            if isinstance(error, Superseded):
                await trio.sleep_forever()
            await trio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)


def _sweep(engine: Engine) -> None:
    def capture(txn: Transaction) -> None:
        for table in history.ripe_tables(txn, txn.actor):
            history.capture(txn, table)

    actor = engine.actor()
    if engine.read(lambda snap: history.ripe_tables(snap, actor)):
        engine.write(capture)
    engine.expire_due()
    engine.journal.flush()


def finish(engine: Engine, changed: set[ItemId]) -> None:
    """As the mount ends: what it changed becomes versions, and those reach the store."""
    if heads := [table.id for table in engine.read(items.unsettled) if table.id in changed]:
        reading.capture_heads(engine, heads)
    engine.journal.flush()
