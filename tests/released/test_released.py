"""Volumes that releases have written, which every later release must open. `keep.py` adds one."""

import json
import subprocess
from pathlib import Path

import pytest
from lakes import contents, import_files
from lived_in import ORDERS, portrait

import clonefs

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def as_far_as(now, then):
    """`now` without the fields that reports have gained since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_far_as(now[key], then[key]) for key in now.keys() & then.keys()}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return now


def without_owners(text):
    """An owner is shown by the name that this host has for the user's id."""
    return json.loads(text, object_hook=lambda found: {key: found[key] for key in found.keys() - {"owner"}})


def test_there_is_a_released_volume():
    assert ARCHIVES


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
@pytest.mark.parametrize("way", ["open", "recover", "migrate"])
def test_a_released_volume_reads_as_it_did_and_takes_changes(request, tmp_path, archive, way):
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", tmp_path], check=True)
    if way == "recover":
        (tmp_path / "lake/catalog.sqlite").unlink()
        clonefs.recover(tmp_path / "lake", take_over=True)
    lake = clonefs.open(tmp_path / "lake")
    if way == "migrate":
        lake = lake.migrate(request.getfixturevalue("postgres").new_database())
    with lake:
        then = without_owners((tmp_path / "portrait.json").read_text())
        assert as_far_as(portrait(lake), then) == then
        assert sorted(lake.table(ORDERS).to_pyarrow_dataset().to_table()["id"].to_pylist()) == [
            2,
            3,
            12,
            13,
            100,
        ]
        assert import_files(lake, "dev.me.again", contents(lake, ORDERS)).bytes_moved == 0
        assert lake.undrop("prod.silver.dropped").describe().files == 70
        lake.gc()
        assert lake.fsck(deep=True).problems == []
