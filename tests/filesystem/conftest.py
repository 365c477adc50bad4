import fsspec
import pytest


@pytest.fixture
def fs(lake):
    yield (filesystem := fsspec.filesystem("clonefs", volume=lake))
    filesystem.make_versions()
