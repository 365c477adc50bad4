"""How many catalog writes a second one volume takes, on each database. No store is involved."""

import argparse
import os
import stat
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import synthetic
from local_servers import Postgres

import clonefs
from clonefs.catalog import objects
from clonefs.catalog.entry import Attributes
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import Content, StoredObject
from clonefs.files.upload import Uploads
from clonefs.tables import namespace, operations
from clonefs.tables.locations import Location

TABLE = ("db", "s", "t")
#: Processes, and threads in each.
WRITERS = [(1, 1), (1, 16), (3, 16)]


def close_files(directory: Path, threads: int, start: float, seconds: float) -> int:
    """Make the two writes of a mount's `close`, over and over, and say how many writes that was."""

    def name(stored: StoredObject, txn: Transaction) -> None:
        Uploads(lease, [stored], [stored], {}).adopt(txn)
        entry = objects.entry_for(stored.key[-12:], Attributes(stat.S_IFREG | 0o644), stored)
        operations.put(txn, Location(table, (entry.name,)), entry, mtime=txn.now)

    def keep_closing(_: int) -> int:
        writes = 0
        while time.time() < start + seconds:
            contents = [Content(1, os.urandom(32), b"1234")]
            [stored] = engine.write(partial(objects.begin_uploads, lease=lease, contents=contents))
            engine.write(partial(name, stored))
            writes += 2
        return writes

    with clonefs.open(directory) as volume, ThreadPoolExecutor(threads) as pool:
        engine = volume.engine
        lease, table = engine.lease.current(), engine.read(lambda snap: namespace.find(snap, TABLE).id)
        time.sleep(max(0, start - time.time()))
        return sum(pool.map(keep_closing, range(threads)))


def measure(label: str, catalog: str | None, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(3, get_context("spawn")) as pool:
        with clonefs.init(scratch, catalog=catalog) as volume:
            synthetic.fill(volume, ".".join(TABLE), 10_000)
        for processes, threads in WRITERS:
            work = partial(close_files, Path(scratch), threads, time.time() + 3, seconds)
            writes = sum(job.result() for job in [pool.submit(work) for _ in range(processes)])
            print(f"{label:<11}{processes} x {threads:>2} writers{writes / seconds:>8,.0f} writes a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", metavar="URL", help="an empty database, not a throw-away local server")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    if options.catalog:
        measure("PostgreSQL", options.catalog, options.seconds)
        return
    measure("SQLite", None, options.seconds)
    with Postgres() as server:
        measure("PostgreSQL", server.new_database(), options.seconds)


if __name__ == "__main__":
    main()
