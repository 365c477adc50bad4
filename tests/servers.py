"""Servers as fixtures. Each xdist worker starts its own, when a test first asks for one."""

import os
import socket

import pytest
from faulty_proxy import FaultyProxy
from local_servers import HOST, Minio, Moto, Postgres, SeaweedFS, use_local_credentials


@pytest.fixture(scope="session", autouse=True)
def refusing_endpoint():
    """An endpoint that refuses connections, and the default, so that no test can reach Amazon."""
    use_local_credentials()
    with socket.socket() as never_listening:
        never_listening.bind((HOST, 0))
        endpoint = os.environ["AWS_ENDPOINT_URL"] = f"http://{HOST}:{never_listening.getsockname()[1]}"
        yield endpoint


@pytest.fixture(scope="session")
def moto_server():
    with Moto() as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    with Minio() as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs():
    with SeaweedFS() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def faulty_minio(minio):
    with FaultyProxy(minio) as proxy:
        yield proxy
