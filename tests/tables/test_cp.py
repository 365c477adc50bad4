"""`cp` on `clonefs://` paths, which needs no mount."""

import pytest
from lakes import command, contents, import_files, put, stored_objects

from clonefs.errors import InvalidInput, NotFound, ReadOnly


def test_a_partition_of_a_version_and_a_table_are_copied_without_a_mount(lake):
    import_files(lake, "db.s.t", {"day=1/f": b"old", "g": b"g"})
    put(lake, "db.s.t", "day=1/f", b"new")
    stored = stored_objects(lake)
    command(lake, "cp", "-r", "clonefs://db/s/t", "clonefs://db/s/u")
    command(lake, "cp", "-r", "clonefs://db/s/t@v1/day=1", "clonefs://db/s/u/day=2")
    assert contents(lake, "db.s.u") == {"day=1/f": b"new", "day=2/f": b"old", "g": b"g"}
    assert (lake.describe("clonefs://db/s/u").base.name, stored_objects(lake)) == ("db.s.t", stored)


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("db/s/t/../u", InvalidInput),
        ("db.s/t/f", InvalidInput),
        ("db/s/t/absent/f", NotFound),
        ("db/s/t@v1/g", ReadOnly),
        ("db/s/t/" + "n" * 256, InvalidInput),
    ],
)
def test_a_bad_target_changes_nothing(lake, target, error):
    import_files(lake, "db.s.t", {"f": b"f"})
    with pytest.raises(error):
        lake.cp("clonefs://db/s/t/f", f"clonefs://{target}")
    assert len(lake.log()) == 1
