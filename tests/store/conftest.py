import pytest

from clonefs.store.locate import open_store

# Each server starts in one worker only.
SERVERS = [
    pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("moto_server", "minio", "seaweedfs")
]


@pytest.fixture(params=SERVERS)
def s3_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["directory", *SERVERS])
def store_at(request, tmp_path):
    """Opens stores side by side in one new bucket or directory."""
    if request.param == "directory":
        return lambda prefix: open_store(f"{tmp_path}/{prefix}")
    server = request.getfixturevalue(request.param)
    bucket = server.new_bucket()
    return lambda prefix: open_store(f"{bucket}/{prefix}", server.endpoint)


@pytest.fixture
def store(store_at):
    return store_at("lake")
