"""Settings: where they come from, and what is said when they are wrong."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from faulty_proxy import Fault
from local_servers import ACCESS_KEY, SECRET_KEY

from clonefs.errors import InvalidInput, StoreError
from clonefs.store import s3_requests
from clonefs.store.locate import open_store
from clonefs.store.s3_access import Access

OPERATIONS = [
    lambda store: store.get("key"),
    lambda store: store.create("key", b""),
    lambda store: store.stat("key"),
    lambda store: list(store.list()),
]


@pytest.fixture
def aws_files(tmp_path, monkeypatch):
    """Leaves the settings to `config` and `credentials` in a directory."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DEFAULT_REGION", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    return tmp_path


@pytest.fixture
def fails_at_once(monkeypatch):
    """Checks every operation's error. One that waited for an outage to end would meet the test's timeout."""
    monkeypatch.setattr(s3_requests, "OUTAGE_SECONDS", float("inf"))

    def check(url, endpoint, cause):
        for operation in OPERATIONS:
            with pytest.raises(StoreError, match=cause) as caught:
                operation(open_store(url, endpoint))
            message = str(caught.value)
            assert url in message and "\n" not in message and "secret" not in message

    return check


def keys_section(name="default", access_key=ACCESS_KEY, secret_key=SECRET_KEY):
    return f"[{name}]\naws_access_key_id={access_key}\naws_secret_access_key={secret_key}\n"


def test_a_missing_bucket_is_not_a_missing_key(minio, fails_at_once):
    fails_at_once("s3://absent/lake", minio.endpoint, "the bucket absent does not exist")


def test_wrong_credentials_are_named(minio, fails_at_once, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    fails_at_once(minio.new_bucket(), minio.endpoint, "credentials were rejected")


def test_absent_credentials_are_named(minio, fails_at_once, aws_files):
    fails_at_once(minio.new_bucket(), minio.endpoint, "no AWS credentials")


def test_an_unknown_profile_is_named(minio, fails_at_once, monkeypatch):
    bucket = minio.new_bucket()
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    fails_at_once(bucket, minio.endpoint, "mistyped")


def test_an_endpoint_that_refuses_is_named(refusing_endpoint, fails_at_once):
    fails_at_once("s3://bucket", None, f"no connection to {refusing_endpoint} ")


@pytest.mark.parametrize("endpoint", ["127.0.0.1:9000", "http://me:secret@127.0.0.1"])
def test_a_malformed_endpoint_is_refused_without_being_shown(endpoint):
    with pytest.raises(InvalidInput) as caught:
        open_store("s3://bucket", endpoint)
    assert endpoint not in str(caught.value)


def test_fixed_keys_need_no_boto3_and_the_given_endpoint_wins(minio, refusing_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", refusing_endpoint)
    command = (
        "import sys; from clonefs.store.locate import open_store;"
        f"store = open_store({minio.new_bucket()!r}, {minio.endpoint!r});"
        "store.create('a', b'xy'); store.put('b', bytes(11 << 20)); store.get('a', 1, 2);"
        "sys.exit('boto3' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", command], check=True)


@pytest.mark.parametrize(
    ("variables", "config"),
    [
        ({}, "[default]\nregion=eu-west-1\noutput=json"),
        ({"DEFAULT_REGION": "ap-south-1"}, "[default]\nregion=eu-west-1\nca_bundle=/ca.pem"),
        (
            {"PROFILE": "work"},
            "[default]\nregion=eu-west-1\n[profile work]\nendpoint_url=https://s3.invalid/",
        ),
        ({"ENDPOINT_URL": "http://all.invalid", "ENDPOINT_URL_S3": "http://s3.invalid"}, ""),
        ({"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "SESSION_TOKEN": "c", "REGION": "us-west-2"}, ""),
        ({"DEFAULT_REGION": "cn-north-1"}, ""),
        ({"USE_FIPS_ENDPOINT": "true"}, ""),
        ({}, "[default]\nendpoint_url=https://s3.invalid\ns3=\n  addressing_style=virtual"),
    ],
)
def test_the_short_cut_resolves_what_boto3_does(aws_files, monkeypatch, variables, config):
    """Only resolves settings: nothing is sent."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (aws_files / "config").write_text(config)
    (aws_files / "credentials").write_text(keys_section() + keys_section("work", "other", "key"))
    through_boto3 = Access("bucket", None)
    through_boto3.session()
    assert Access("bucket", None).route() == through_boto3.route()


def test_keys_replaced_on_disk_are_read_once_the_old_ones_expire(faulty_minio, aws_files):
    (aws_files / "credentials").write_text(keys_section(access_key="old"))
    store = open_store(faulty_minio.new_bucket(), faulty_minio.endpoint)
    with pytest.raises(StoreError):
        store.put("key", b"x")
    faulty_minio.inject(Fault.EXPIRED_TOKEN)
    (aws_files / "credentials").write_text(keys_section())
    store.put("key", b"x")
    faulty_minio.requests.clear()
    assert store.get("key") == b"x"
    assert len(faulty_minio.requests) == 1


def test_credentials_about_to_expire_are_renewed(aws_files):
    def issue(token_life, access_key):
        expiry = (datetime.now(UTC) + token_life).isoformat()
        issued = {
            "Version": 1,
            "AccessKeyId": access_key,
            "SecretAccessKey": SECRET_KEY,
            "Expiration": expiry,
        }
        (aws_files / "issued").write_text(json.dumps(issued))

    (aws_files / "config").write_text(f"[default]\ncredential_process=cat {aws_files}/issued")
    access = Access("bucket", None)
    issue(timedelta(minutes=1), "first")
    assert access.route().access_key == "first"
    issue(timedelta(hours=1), "second")
    assert access.route().access_key == "second"


def test_a_bucket_in_another_region_is_followed(faulty_minio):
    store = open_store(faulty_minio.new_bucket(), faulty_minio.endpoint)
    faulty_minio.inject(Fault.OTHER_REGION, times=2)
    store.put("key", b"x")
    faulty_minio.requests.clear()
    assert store.get("key") == b"x"
    (sent,) = faulty_minio.requests
    assert "/eu-west-1/" in sent.headers["authorization"]


def test_forked_workers_never_get_each_others_bytes(minio):
    script = f"""import os
from clonefs.store.locate import open_store
store = open_store({minio.new_bucket()!r}, {minio.endpoint!r})
for key in "abc":
    store.put(key, key.encode() * 1000)
store.stat("a")
for key in "abc":
    if not os.fork():
        os._exit(sum(store.get(key) != key.encode() * 1000 for _ in range(20)))
print([os.wait()[1] for _ in "abc"])"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"[0, 0, 0]\n"
