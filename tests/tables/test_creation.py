"""What `init` asks of a store."""

import math

import pytest
from faulty_proxy import Fault, FaultyProxy
from lakes import command

import clonefs
from clonefs.errors import Refused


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
        minio.client().put_bucket_versioning(
            Bucket=bucket.removeprefix("s3://"), VersioningConfiguration={"Status": "Enabled"}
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
