"""Listing a directory while the mount follows a change to it."""

import ctypes
import os
import stat
import threading
import time
from functools import partial

from lakes import import_files

from clonefs.catalog import tree
from clonefs.catalog.entry import Attributes, Entry
from clonefs.tables import history, namespace


def test_a_listing_under_way_leaves_no_file_as_it_was_before_a_change(lake, mount_volume):
    import_files(lake, "db.s.t", {"f": b"x"})

    def stamp(txn, directory, mtime):
        attributes = Attributes(stat.S_IFREG | 0o644, mtime=mtime)
        entries = {(directory, f"{number:05}"): Entry("", attributes) for number in range(4000)}
        table = namespace.find_table(txn, ("db", "s", "t"))
        head = tree.edit(txn, table.head, entries, table.attributes)
        history.replace_head(txn, table, head, table.metadata, "load")

    lake.engine.command(partial(stamp, directory="known", mtime=1))
    lake.engine.command(partial(stamp, directory="d", mtime=1))
    table = mount_volume(lake).path / "db/s/t"
    # Many known inodes make following a change take long enough for the listing to go on meanwhile.
    os.listdir(table / "known")
    directory, page = os.open(table / "d", os.O_RDONLY), ctypes.create_string_buffer(4096)
    # A page at a time, as musl and older kernels ask.
    read_on = partial(ctypes.CDLL(None).getdents64, directory, page, len(page))
    try:
        for mtime in range(2, 5):
            read_on()
            lake.engine.write(partial(stamp, directory="d", mtime=mtime))
            (change := threading.Thread(target=lake.engine.ask_mounts, args=["refresh"])).start()
            while change.is_alive():
                time.sleep(0.003)
                read_on()
            with os.scandir(table / "d") as listing:
                assert sum(entry.stat().st_mtime_ns != mtime for entry in listing) == 0
    finally:
        os.close(directory)
