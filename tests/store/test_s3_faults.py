import math
import os

import pytest
from faulty_proxy import Fault, FaultyProxy
from local_servers import Minio

from clonefs.errors import KeyTaken, Refused, StoreError
from clonefs.store import s3_access, s3_bucket, s3_requests
from clonefs.store.locate import open_store
from clonefs.store.probe import require_conditional_writes

LARGE = os.urandom(11 << 20)
PASSING = [Fault.SLOW_DOWN, Fault.CUT, Fault.LOST_REPLY, Fault.EXPIRED_TOKEN]


@pytest.fixture
def store(faulty_minio):
    store = open_store(f"{faulty_minio.new_bucket()}/lake", faulty_minio.endpoint)
    store.put("key", b"0123456789")
    return store


def unfinished(proxy, store, key):
    listing = proxy.client().list_multipart_uploads(Bucket=store.url.split("/")[2], Prefix=f"lake/{key}")
    # MinIO goes on listing an upload that was aborted while one of its parts was arriving.
    aborted = "".join(sent.target for sent in proxy.requests if sent.method == "DELETE")
    return [upload for upload in listing.get("Uploads", []) if upload["UploadId"] not in aborted]


@pytest.mark.parametrize("fault", PASSING, ids=lambda fault: fault.name)
def test_every_operation_rides_out(faulty_minio, store, fault):
    operations = [
        (lambda: store.get("key", 2, 5), b"234"),
        (lambda: store.put("new", b"x"), None),
        (lambda: store.copy(store, "new", "copy", 1), None),
        (lambda: store.stat("copy").size, 1),
        (lambda: store.delete(["new"]), {}),
        (lambda: [listed.key for listed in store.list()], ["copy", "key"]),
    ]
    for operation, expected in operations:
        faulty_minio.inject(fault, times=2)
        assert operation() == expected
    assert len(faulty_minio.faults_met) == 2 * len(operations)


@pytest.mark.parametrize("fault", [Fault.SHORT_BODY, Fault.HANG], ids=lambda fault: fault.name)
def test_a_read_rides_out(faulty_minio, store, fault, monkeypatch):
    monkeypatch.setattr(s3_access, "STALL_SECONDS", 0.3)
    faulty_minio.inject(fault, times=2)
    assert open_store(store.url, faulty_minio.endpoint).get("key") == b"0123456789"
    assert faulty_minio.faults_met == [fault] * 2


def test_a_server_may_be_silent_for_longer_while_it_copies(faulty_minio, store, monkeypatch):
    monkeypatch.setattr(s3_access, "STALL_SECONDS", 0.5)
    faulty_minio.inject(Fault.LATE, 2, "PUT")
    open_store(store.url, faulty_minio.endpoint).copy(store, "key", "copy", 10)
    assert faulty_minio.faults_met == [Fault.LATE]
    assert store.get("copy") == b"0123456789"


def test_a_conflict_on_create_is_not_a_taken_key(faulty_minio, store):
    faulty_minio.inject(Fault.CONFLICT, times=3)
    store.create("new", b"x")
    assert store.get("new") == b"x"


def test_a_create_whose_reply_was_lost_finds_its_key_taken(faulty_minio, store):
    faulty_minio.inject(Fault.LOST_REPLY)
    with pytest.raises(KeyTaken):
        store.create("new", b"x")
    assert store.get("new") == b"x"


def test_an_error_inside_a_200_is_not_a_finished_copy(faulty_minio, store):
    faulty_minio.inject(Fault.ERROR_INSIDE_200, method="PUT")
    store.copy(store, "key", "copy", 10)
    assert store.get("copy") == b"0123456789"


@pytest.mark.parametrize(
    ("fault", "times", "method", "matching"),
    [
        (Fault.SLOW_DOWN, 1, "PUT", "partNumber=2"),
        (Fault.EXPIRED_TOKEN, 2, "PUT", "partNumber=2"),
        (Fault.ERROR_INSIDE_200, 1, "POST", "uploadId"),
        (Fault.LOST_REPLY, 5, "POST", "uploadId"),
    ],
)
def test_a_multipart_upload_rides_out(faulty_minio, store, fault, times, method, matching):
    faulty_minio.inject(fault, times, method, matching)
    store.put("large", LARGE)
    assert fault in faulty_minio.faults_met
    assert store.get("large") == LARGE
    assert not unfinished(faulty_minio, store, "large")


def test_a_failed_upload_leaves_no_key_and_no_parts(faulty_minio, store):
    faulty_minio.inject(Fault.DENIED, math.inf, "POST", "uploadId")
    with pytest.raises(StoreError, match="AccessDenied"):
        store.put("large", LARGE)
    assert [listed.key for listed in store.list()] == ["key"]
    assert not unfinished(faulty_minio, store, "large")


def test_a_key_that_failed_to_delete_is_tried_again(faulty_minio, store):
    faulty_minio.inject(Fault.KEY_NOT_DELETED, times=2)
    assert store.delete(["key", "other"]) == {}
    assert list(store.list()) == []


@pytest.mark.parametrize(
    ("fault", "cause"), [(Fault.KEY_DENIED, "AccessDenied"), (Fault.KEY_NOT_DELETED, "Internal")]
)
def test_a_key_that_remains_is_reported(faulty_minio, store, fault, cause, monkeypatch):
    monkeypatch.setattr(s3_bucket, "DELETE_PAUSES", (0, 0))
    store.put("other", b"x")
    faulty_minio.inject(fault, math.inf, "POST")
    remaining = store.delete(["key", "other"])
    assert list(remaining) == [listed.key for listed in store.list()] == ["key"]
    assert cause in remaining["key"]


def test_an_outage_ends_in_an_error_and_the_store_works_after_it(faulty_minio, store, monkeypatch):
    monkeypatch.setattr(s3_requests, "OUTAGE_SECONDS", 0.2)
    faulty_minio.outage = True
    for operation in (lambda: store.get("key"), lambda: store.put("large", LARGE)):
        with pytest.raises(StoreError, match=f"{faulty_minio.endpoint} has not answered"):
            operation()
    faulty_minio.heal()
    assert store.get("key") == b"0123456789"


def test_a_server_that_once_answered_is_waited_for(monkeypatch):
    with Minio() as server:
        store = open_store(server.new_bucket(), server.endpoint)
        store.put("key", b"x")
        server.stop()
        pauses = []

        def back_after_many_pauses(*_):
            pauses.append(0)
            if len(pauses) == 2 * s3_requests.BRIEF_ATTEMPTS:
                server.start()
            return 0

        monkeypatch.setattr("tenacity.wait_random_exponential.__call__", back_after_many_pauses)
        assert store.get("key") == b"x"


@pytest.mark.xdist_group("moto_server")
@pytest.mark.parametrize(
    ("fault", "verb"), [(Fault.IGNORE_CONDITION, "ignores"), (Fault.NOT_IMPLEMENTED, "rejects")]
)
def test_a_store_without_conditional_writes_is_refused(moto_server, fault, verb):
    with FaultyProxy(moto_server) as proxy:
        store = open_store(proxy.new_bucket(), proxy.endpoint)
        proxy.inject(fault, math.inf, "PUT")
        with pytest.raises(Refused, match=f"{verb} conditional writes"):
            require_conditional_writes(store)
        assert list(store.list()) == []
