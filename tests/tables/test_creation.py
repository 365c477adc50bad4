"""What `init` asks of a store."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from faulty_proxy import Fault, FaultyProxy
from lakes import command

import clonefs
from clonefs.errors import AlreadyExists, InvalidInput, Refused


@pytest.mark.xdist_group("moto_server")
def test_a_store_without_conditional_writes_is_refused_and_left_empty(moto_server, tmp_path):
    bucket = moto_server.new_bucket()
    with FaultyProxy(moto_server) as proxy, pytest.raises(Refused, match="ignores conditional writes"):
        proxy.inject(Fault.IGNORE_CONDITION, math.inf)
        clonefs.init(tmp_path / "lake", store=f"{bucket}/lake", endpoint=proxy.endpoint)
    assert moto_server.client().list_objects_v2(Bucket=bucket.removeprefix("s3://"))["KeyCount"] == 0
    assert not (tmp_path / "lake").exists()


def test_init_and_status_say_when_versioning_keeps_what_gc_deletes(minio, tmp_path):
    bucket = minio.new_bucket()
    with clonefs.init(tmp_path / "before", store=f"{bucket}/before", endpoint=minio.endpoint) as lake:
        assert lake.status().warnings == []
        for status in ("Enabled", "Suspended"):
            minio.client().put_bucket_versioning(
                Bucket=bucket.removeprefix("s3://"), VersioningConfiguration={"Status": status}
            )
            assert "bucket versioning" in lake.status().warnings[0]
    options = ("--volume", tmp_path / "after", "--store", f"{bucket}/after", "--endpoint", minio.endpoint)
    assert "bucket versioning" in command(None, "init", *options).stderr


@pytest.mark.parametrize(
    ("place", "said"),
    [("", "store of another volume"), ("data", "inside the store"), ("..", "already holds")],
)
def test_a_store_that_is_not_empty_and_apart_is_refused(lake, tmp_path, place, said):
    with pytest.raises(Refused, match=said):
        clonefs.init(tmp_path / "second", store=lake.directory / "store" / place)


@pytest.mark.parametrize(
    ("directory", "store", "said"),
    [
        ("lake", "s3://fast--use1-az4--x-s3/lake", "directory bucket"),
        ("lake", "s3://bucket/caf\udce9", "not UTF-8"),
        ("caf\udce9", None, "not UTF-8"),
    ],
)
def test_a_place_that_cannot_work_is_refused_before_anything_is_made(tmp_path, directory, store, said):
    with pytest.raises(InvalidInput, match=said):
        clonefs.init(tmp_path / directory, store=store)
    assert not (tmp_path / directory).exists()


def test_of_two_inits_at_once_the_loser_leaves_the_winners_volume_alone(tmp_path, monkeypatch):
    mkdir, both_have_looked = Path.mkdir, Barrier(2)

    def together(path, **options):
        if path.name == "lake":
            both_have_looked.wait()
        mkdir(path, **options)

    monkeypatch.setattr(Path, "mkdir", together)
    with ThreadPoolExecutor() as pool:
        inits = [pool.submit(lambda: clonefs.init(tmp_path / "lake").close()) for _ in range(2)]
    with clonefs.open(tmp_path / "lake") as lake:
        assert lake.fsck().problems == []
    assert {type(init.exception()) for init in inits} == {type(None), AlreadyExists}
