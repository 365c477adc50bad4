"""What only S3 has: foreign keys, versions, unfinished uploads, other servers."""

import os
import subprocess
import sys
from itertools import pairwise

import pytest

from clonefs.errors import Damaged
from clonefs.files.staging import MAX_FILE_BYTES
from clonefs.store import s3_bucket, s3_parts
from clonefs.store.locate import open_store

on_moto = pytest.mark.xdist_group("moto_server")


def new_store(server):
    url = server.new_bucket()
    return open_store(f"{url}/lake", server.endpoint), url.removeprefix("s3://")


@on_moto
def test_keys_that_are_no_paths_are_listed_and_read_as_spelled(moto_server):
    store, bucket = new_store(moto_server)
    spelled = sorted(["dir", "dir/", "dir_$folder$", "a//b", "a/b", "a/../c", "/lead", "tab\tx"])
    for key in ["", *spelled]:
        moto_server.client().put_object(Bucket=bucket, Key=f"lake/{key}", Body=key.encode())
    assert [listed.key for listed in store.list()] == spelled
    assert [store.get(key) for key in spelled] == [key.encode() for key in spelled]


@on_moto
def test_archived_keys_are_marked(moto_server):
    store, bucket = new_store(moto_server)
    for kind in ("GLACIER", "GLACIER_IR"):
        moto_server.client().put_object(Bucket=bucket, Key=f"lake/{kind}", Body=b"x", StorageClass=kind)
    assert [listed.archived for listed in store.list()] == [True, False]
    assert store.stat("GLACIER").archived


def test_a_version_outlives_an_overwrite(s3_server):
    store, bucket = new_store(s3_server)
    s3_server.client().put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    store.put("key", b"old")
    revision = store.stat("key").revision
    store.put("key", b"new")
    store.copy(store, "key", "copy", 3, revision)
    assert store.get("key", 0, 3, revision) == store.get("copy") == b"old"
    assert store.keeps_deleted()


def test_only_the_named_key_loses_its_unfinished_uploads(s3_server):
    store, bucket = new_store(s3_server)
    client = s3_server.client()
    for key in ("lake/key", "lake/key", "lake/key2"):
        client.create_multipart_upload(Bucket=bucket, Key=key)
    store.abort_uploads("key")
    assert [upload["Key"] for upload in client.list_multipart_uploads(Bucket=bucket)["Uploads"]] == [
        "lake/key2"
    ]


@on_moto
def test_a_copy_streams_between_servers_in_parts_of_many_blocks(moto_server, minio, monkeypatch):
    monkeypatch.setattr(s3_parts, "BLOCK_BYTES", 3 << 20)
    (source, _), (target, bucket) = new_store(moto_server), new_store(minio)
    data = os.urandom(11 << 20)
    source.put("key", data)
    target.copy(source, "key", "key", len(data))
    assert target.get("key") == data
    with pytest.raises(Damaged):
        target.copy(source, "key", "longer", len(data) + 1)
    assert "Uploads" not in minio.client().list_multipart_uploads(Bucket=bucket, Prefix="lake/longer")


def test_a_copy_on_one_server_moves_no_bytes_through_us(faulty_minio):
    (source, _), (target, _) = new_store(faulty_minio), new_store(faulty_minio)
    source.put("key", b"data")
    revision = source.stat("key").revision
    faulty_minio.requests.clear()
    target.copy(source, "key", "key", 4, revision)
    assert [sent.method for sent in faulty_minio.requests] == ["HEAD", "PUT"]
    assert target.get("key") == b"data"


def test_more_keys_than_one_request_takes_are_deleted(faulty_minio):
    store, _ = new_store(faulty_minio)
    keys = [str(number) for number in range(s3_bucket.KEYS_PER_REQUEST + 1)]
    store.put(keys[-1], b"x")
    assert store.delete(keys) == {}
    assert ["content-md5" in sent.headers for sent in faulty_minio.requests[1:]] == [True, True]
    assert list(store.list()) == []


@pytest.mark.parametrize("size", [(10 << 20) + 1, 6 << 30, 100 << 30, MAX_FILE_BYTES - 1, MAX_FILE_BYTES])
def test_parts_cover_the_object_within_the_limits_of_s3(size):
    parts = s3_parts.cut_into_parts(size, s3_parts.BLOCK_BYTES)
    assert len(parts) <= 10_000
    assert (parts[0].start, parts[-1].stop) == (0, size)
    assert all(one.stop == other.start and 5 << 20 <= len(one) <= 5 << 30 for one, other in pairwise(parts))


def test_many_uploads_at_once_hold_bounded_memory(minio, tmp_path):
    with (tmp_path / "file").open("wb") as file:
        file.truncate(25 << 20)
    uploads = f"""
import pathlib
from concurrent.futures import ThreadPoolExecutor
from clonefs.store.locate import open_store
store = open_store({minio.new_bucket()!r}, {minio.endpoint!r})
with ThreadPoolExecutor(16) as pool:
    list(pool.map(lambda key: store.put(key, pathlib.Path("file")), "0123456789abcdef"))
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""
    peak_kib = int(subprocess.check_output([sys.executable, "-c", uploads], cwd=tmp_path))
    assert peak_kib < 220 << 10
