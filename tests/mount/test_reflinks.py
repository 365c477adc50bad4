"""Copies that move no data."""

import os

import pytest
from lakes import command, contents, files_under, import_files, shell, stored_objects

FILES = {"a/big": os.urandom(3_000_000), "a/small": b"small", "empty": b""}


@pytest.mark.parametrize("copy", ["cp -r t u", "cp -al t u", "cp -a t@v1 u", "$CLONEFS cp -r --reflink t u"])
def test_a_copy_reads_and_uploads_nothing_and_changes_apart(faulty_minio, make_volume, mount_volume, copy):
    lake = make_volume(store="faulty_minio")
    import_files(lake, "db.s.t", FILES)
    schema = mount_volume(lake).path / "db/s"
    faulty_minio.requests.clear()
    shell(copy, cwd=schema)
    assert [request.target for request in faulty_minio.requests if "/data/" in request.target] == []
    assert files_under(schema / "u") == FILES
    with open(schema / "u/a/small", "ab") as file:
        file.write(b"er")
    assert (schema / "t/a/small").read_bytes() == b"small"
    assert contents(lake, "db.s.u") == FILES | {"a/small": b"smaller"}


def test_equal_files_share_one_object(lake, table):
    for name in "ab":
        (table / name).write_bytes(b"the same")
    assert len(stored_objects(lake)) == 1


def test_a_link_to_an_open_file_has_all_that_was_written(table):
    with open(table / "f", "wb", buffering=0) as file:
        file.write(bytes(5000))
        os.link(table / "f", table / "g")
        file.write(b"later")
    assert files_under(table) == {"f": bytes(5000) + b"later", "g": bytes(5000)}


def test_a_copy_of_part_of_a_file_has_just_those_bytes(lake, table):
    (table / "f").write_bytes(b"0123456789")
    for name, pieces in {"head": [(4, 0, 0)], "tail": [(99, 4, 0)], "both": [(4, 0, 0), (99, 4, 4)]}.items():
        with open(table / "f", "rb") as source, open(table / name, "wb") as target:
            for piece in pieces:
                os.copy_file_range(source.fileno(), target.fileno(), *piece)
    lake.commit("db.s.t")
    assert contents(lake, "db.s.t") == {
        "f": b"0123456789",
        "head": b"0123",
        "tail": b"456789",
        "both": b"0123456789",
    }


def test_clonefs_cp_follows_the_operand_rules_of_gnu_cp(lake, mnt, tmp_path):
    files = {"d/e/f": b"f", "d/g": b"g", "h": b"h", "into/old": b"old", "into/d/g": b"other"}
    cases = [
        "h new",
        "h into",
        "h d/g into",
        "-r d new",
        "-r d into",
        "-r d/. into",
        "-rT d into",
        "-a d/e into/",
    ]
    for number, arguments in enumerate(cases):
        import_files(lake, f"db.s.t{number}", files)
        lake.export(f"db.s.t{number}", local := tmp_path / f"local{number}")
        shell(f"cp {arguments}", cwd=local)
        command(None, "cp", *arguments.split(), cwd=mnt / f"db/s/t{number}")
        assert files_under(mnt / f"db/s/t{number}") == files_under(local), arguments
    for arguments in ["d new", "h d/g new", "-r d d/e", "absent new", "h absent/", f"h {tmp_path}"]:
        command(None, "cp", *arguments.split(), cwd=mnt / "db/s/t2", status=1)


def test_clonefs_cp_makes_a_clone_of_a_table(lake, mnt, orders):
    (mnt / "dev/me").mkdir(parents=True)
    command(None, "cp", "-r", "--reflink=always", mnt / "prod/silver/orders@v1", mnt / "dev/me")
    assert lake.describe(mnt / "dev/me/orders").base.name == orders.name
