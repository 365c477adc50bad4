import os
import threading
from contextlib import contextmanager

import pytest
from lakes import command, command_json, contents, files_under, import_files, put, write_files

from clonefs.errors import AlreadyExists, Damaged, Refused

ORDERS = "prod.silver.orders"


def objects_in(server, bucket):
    s3, name = server.client(), bucket.removeprefix("s3://")
    keys = [found["Key"] for found in s3.list_objects_v2(Bucket=name).get("Contents", [])]
    return {key: s3.get_object(Bucket=name, Key=key)["Body"].read() for key in keys}


@pytest.mark.parametrize("store", ["directory", "minio"])
def test_a_version_comes_out_as_it_went_in(make_volume, orders_directory, tmp_path, store):
    lake, out = make_volume(store=store), tmp_path / "new/out"
    write_files(orders_directory, {"_SUCCESS": b"", "large": os.urandom(12 << 20), "é %2F": b"1"})
    (orders_directory / "empty").mkdir()
    (orders_directory / "large").chmod(0o600)
    lake.import_(orders_directory, ORDERS)
    put(lake, ORDERS, "later", b"1")
    assert command_json(lake, "export", f"{ORDERS}@v1", out)["files"] == 6
    assert (files_under(out), (out / "empty").is_dir()) == (files_under(orders_directory), True)
    went, came = (orders_directory / "large").stat(), (out / "large").stat()
    assert (came.st_mode, came.st_mtime_ns) == (went.st_mode, went.st_mtime_ns)


def test_a_table_of_many_batches_comes_out_whole_with_no_snapshot_held_meanwhile(lake, tmp_path, monkeypatch):
    files = {f"d{number % 3}/e{number % 7}/{number}": b"" for number in range(1100)}
    import_files(lake, ORDERS, files)
    snapshot, held, seen = lake.engine.catalog.snapshot, set(), set()

    @contextmanager
    def watched(*args, **options):
        with snapshot(*args, **options) as snap:
            held.add(threading.get_ident())
            yield snap
            held.discard(threading.get_ident())

    monkeypatch.setattr(lake.engine.catalog, "snapshot", watched)
    lake.export(ORDERS, tmp_path / "out", progress=lambda *_: seen.add(threading.get_ident() in held))
    assert (files_under(tmp_path / "out"), seen) == (files, {False})


def test_a_table_goes_to_s3_as_plain_keys(lake, orders, minio):
    put(lake, ORDERS, "_SUCCESS", b"")
    bucket = minio.new_bucket()
    lake.export(ORDERS, f"{bucket}/out/", endpoint=minio.endpoint)
    assert objects_in(minio, bucket) == {f"out/{path}": data for path, data in contents(lake, ORDERS).items()}
    with pytest.raises(AlreadyExists):
        lake.export(ORDERS, f"{bucket}/out", endpoint=minio.endpoint)


def test_nothing_is_overwritten(lake, orders, tmp_path):
    taken = write_files(tmp_path / "taken", {"mine": b"1"})
    for destination in (taken, taken / "mine"):
        assert "already exists" in command(lake, "export", ORDERS, destination, status=1).stderr
    with pytest.raises(Refused, match="own store"):
        lake.export(ORDERS, f"{lake.engine.store.url}/out")
    assert files_under(taken) == {"mine": b"1"}


def test_a_damaged_table_leaves_no_half_export(make_volume, tmp_path, minio):
    lake, bucket = make_volume(check=False), minio.new_bucket()
    import_files(lake, ORDERS, {f"d/{number}": b"%d" % number for number in range(20)})
    with open(lake.files(ORDERS)[10].url, "r+b") as file:
        file.write(b"x")
    for destination in (tmp_path / "out", f"{bucket}/out"):
        with pytest.raises(Damaged):
            lake.export(ORDERS, destination, endpoint=minio.endpoint)
    assert (not (tmp_path / "out").exists(), objects_in(minio, bucket)) == (True, {})
