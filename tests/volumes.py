"""Volumes as fixtures. Every one that a test makes is checked with `fsck` afterwards."""

import pytest
from lakes import write_orders

import clonefs


@pytest.fixture(autouse=True)
def no_default_volume(tmp_path, monkeypatch):
    monkeypatch.delenv("CLONEFS_VOLUME", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))


@pytest.fixture
def make_volume(request, tmp_path):
    """`store` is "directory" or an S3 server's fixture; `catalog` is "sqlite" or "postgres"."""
    made = []

    def make(name="lake", *, store="directory", catalog="sqlite", check=True, **options):
        if store != "directory":
            server = request.getfixturevalue(store)
            options |= {"store": f"{server.new_bucket()}/lake", "endpoint": server.endpoint}
        if catalog == "postgres":
            options["catalog"] = request.getfixturevalue("postgres").new_database()
        made.append((volume := clonefs.init(tmp_path / name, **options), check))
        return volume

    yield make
    for volume, check in made:
        with volume:
            assert not check or volume.fsck().problems == []


@pytest.fixture
def lake(make_volume):
    return make_volume()


@pytest.fixture(params=["sqlite", "postgres"])
def any_lake(request, make_volume):
    """A volume on each database."""
    return make_volume(catalog=request.param)


@pytest.fixture
def s3_lake(make_volume):
    return make_volume(store="minio")


@pytest.fixture
def orders_directory(tmp_path):
    return write_orders(tmp_path / "orders")


@pytest.fixture
def orders(lake, orders_directory):
    lake.import_(orders_directory, "prod.silver.orders")
    return lake.table("prod.silver.orders")
