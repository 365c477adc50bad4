"""The IAM policy in docs/operations.md, as MinIO enforces it."""

import random
import re
import shutil
from pathlib import Path

import boto3
import pytest
from lakes import contents, import_files

import clonefs
from clonefs.errors import StoreError

DOCS = Path(__file__).parents[2] / "docs/operations.md"


def test_the_documented_policy_is_enough_and_reaches_no_other_prefix(minio, tmp_path, monkeypatch):
    bucket = minio.new_bucket()
    [policy] = re.findall(r"```json\n(.*?)```", DOCS.read_text(), re.DOTALL)
    keys = (
        boto3.Session()
        .client("sts", endpoint_url=minio.endpoint)
        .assume_role(
            RoleArn="arn:minio:iam:::role/unused",
            RoleSessionName="least",
            Policy=policy.replace("acme-data", bucket.removeprefix("s3://")),
        )["Credentials"]
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
    where = {"store": f"{bucket}/lake", "endpoint": minio.endpoint}
    files = {"small": b"apple", "large": random.Random(1).randbytes(20 << 20)}

    with pytest.raises(StoreError, match=r"(?i)denied"):
        clonefs.init(tmp_path / "other", store=f"{bucket}/lake2", endpoint=minio.endpoint)
    with clonefs.init(tmp_path / "lake", retention="0s", **where) as lake:
        import_files(lake, "db.s.t", files)
        lake.clone("db.s.t", "db.s.deep", deep=True)
        lake.drop("db.s.t")
        assert lake.gc().objects_deleted == 2
        lake.engine.store.abort_uploads("data/none")
        lake.engine.journal.checkpoint()
        assert lake.status().warnings == []
    shutil.rmtree(tmp_path / "lake")
    clonefs.recover(tmp_path / "lake", **where)
    with clonefs.open(tmp_path / "lake") as lake:
        assert contents(lake, "db.s.deep") == files
        assert lake.fsck(deep=True).problems == []
