"""A journal that is cut short anywhere is refused, never replayed in part."""

from pathlib import Path

import pytest
import zstandard
from lakes import import_files

from clonefs.catalog import records
from clonefs.errors import Damaged
from clonefs.tables.journal import CHECKPOINTS, FRAME, RECORDS, numbered
from clonefs.tables.repair.playback import Playback


def newest(lake, folder):
    found = numbered(lake.engine.store, folder, 0)
    return Path(lake.engine.store.url) / found[max(found)].key


def test_a_checkpoint_cut_between_two_pieces_is_damaged(lake, tmp_path_factory):
    import_files(lake, "db.s.t", {"f": b"one"})
    lake.engine.journal.checkpoint()
    whole = (checkpoint := newest(lake, CHECKPOINTS)).read_bytes()
    first_end = FRAME.size + FRAME.unpack_from(whole)[0]
    for size in range(first_end - 1, first_end + FRAME.size + 2):
        checkpoint.write_bytes(whole[:size])
        with pytest.raises(Damaged):
            Playback(lake.engine.store, lake.engine.config.id, tmp_path_factory.mktemp("copy")).catch_up()
    checkpoint.write_bytes(whole)


def test_a_record_without_its_whole_checksum_is_damaged(lake):
    import_files(lake, "db.s.t", {"f": b"one"})
    whole = newest(lake, RECORDS).read_bytes()
    for size in range(len(whole)):
        with pytest.raises(Damaged):
            records.decode(whole[:size], "the record")


def test_a_record_nested_without_end_is_damaged():
    with pytest.raises(Damaged):
        records.decode(zstandard.compress(b"\x81\xa1x" + b"\x91" * 100_000), "the record")
