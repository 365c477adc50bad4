"""Throw-away S3 and PostgreSQL servers on 127.0.0.1, for the tests, the demo and the benchmarks."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
ACCESS_KEY = "clonefs-local"
SECRET_KEY = "clonefs-local-secret"
REGION = "us-east-1"
START_SECONDS = 90
SCRIPTS = Path(__file__).resolve().parent


def use_local_credentials() -> None:
    """Give this process and its children the servers' credentials, and none of the user's settings."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_DEFAULT_REGION=REGION,
        AWS_REGION=REGION,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy=",".join(filter(None, [HOST, os.environ.get("no_proxy")])),
    )


def free_port() -> int:
    """A port below the ephemeral range, so that no outgoing connection takes it during a restart."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with socket.socket() as trial, suppress(OSError):
            trial.bind((HOST, port))
            return port


class Server(ABC):
    """One process. Its port and data outlive `stop`; leaving the `with` block deletes the data."""

    stop_signal = signal.SIGKILL
    user: str | None = None

    def __init__(self) -> None:
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix=f"clonefs-{type(self).__name__.lower()}-"))
        self.log = self.directory / "server.log"
        self.process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def command(self) -> list[str]: ...

    @abstractmethod
    def is_ready(self) -> bool: ...

    def environment(self) -> dict[str, str]:
        return {}

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                env=os.environ | self.environment(),
                cwd=self.directory,
                user=self.user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + START_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.05)

    def stop(self) -> None:
        """End the server abruptly, as a crash would."""
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)


class S3Server(Server):
    @property
    def endpoint(self) -> str:
        return f"http://{HOST}:{self.port}"

    def client(self) -> Any:
        """A boto3 client of this server."""
        return self._client

    def new_bucket(self) -> str:
        name = f"bucket-{uuid.uuid4().hex[:16]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION).client(
            "s3", endpoint_url=self.endpoint, config=Config(request_checksum_calculation="when_required")
        )


class Moto(S3Server):
    """Keeps its data in memory and checks no signature."""

    def command(self) -> list[str]:
        return [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(self.port)]

    def environment(self) -> dict[str, str]:
        # Spares it guessing the service of each request, and loading the others.
        return {"MOTO_SERVICE": "s3"}

    def is_ready(self) -> bool:
        return _http_status(self.port, "/") == 200


class Minio(S3Server):
    def command(self) -> list[str]:
        return [_tool("minio"), "server", "--quiet", f"--address={HOST}:{self.port}", "--certs-dir=.", "data"]

    def environment(self) -> dict[str, str]:
        return {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }

    def is_ready(self) -> bool:
        return _http_status(self.port, "/minio/health/cluster") == 200


class SeaweedFS(S3Server):
    def __init__(self) -> None:
        super().__init__()
        parts = ["master.port", "volume.port", "filer.port"]
        self._ports = {name: free_port() for part in parts for name in (part, f"{part}.grpc")}
        self._ports |= {"s3.port": self.port, "s3.port.grpc": free_port(), "s3.port.iceberg": 0}
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "local", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self) -> list[str]:
        return [
            *(_tool("weed"), "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=1000", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]

    def environment(self) -> dict[str, str]:
        # Each bucket would otherwise start with seven volumes.
        return {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}

    def is_ready(self) -> bool:
        # For 15 s after it starts, the master adds no volume beyond the first, and writes would wait.
        master = self._ports["master.port"]
        return _http_status(self.port, "/healthz") == 200 and all(
            _http_status(master, "/vol/grow?count=1") == 200 for _ in range(2)
        )

    def stop(self) -> None:
        super().stop()
        # It has no option to put these elsewhere.
        for port in self._ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                left.unlink(missing_ok=True)


class Delayed(Server):
    """Another way in to `server`, with the latency and the pace of S3 in a cloud region."""

    def __init__(self, server: S3Server, latency_ms: float = 30, mb_per_s: float = 90) -> None:
        super().__init__()
        self.endpoint = f"http://{HOST}:{self.port}"
        self._arguments = [str(server.port), f"--latency-ms={latency_ms}", f"--mb-per-s={mb_per_s}"]

    def command(self) -> list[str]:
        return [sys.executable, str(SCRIPTS / "s3_delay.py"), str(self.port), *self._arguments]

    def is_ready(self) -> bool:
        return _http_status(self.port, "/") is not None

    def totals(self) -> dict[str, int]:
        """`requests`, `bytes_up` and `bytes_down` so far."""
        assert self.process
        seen = self.log.stat().st_size
        self.process.send_signal(signal.SIGUSR1)
        while not (line := self.log.read_bytes()[seen:]).endswith(b"\n"):
            time.sleep(0.01)
        return dict(json.loads(line))


class Postgres(Server):
    stop_signal = signal.SIGQUIT

    def __init__(self) -> None:
        super().__init__()
        # PostgreSQL refuses to run as root.
        if os.geteuid() == 0:
            self.user = "postgres"
            shutil.chown(self.directory, self.user)

    def new_database(self) -> str:
        import psycopg

        name = f"catalog_{uuid.uuid4().hex[:16]}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def start(self) -> None:
        if not (self.directory / "data").exists():
            options = ["--username=clonefs", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            subprocess.run(
                [postgres_tool("initdb"), *options, "data"],
                cwd=self.directory,
                user=self.user,
                stdout=subprocess.DEVNULL,
                check=True,
            )
        super().start()

    def command(self) -> list[str]:
        return [postgres_tool("postgres"), "-D", "data", "-h", HOST, "-p", str(self.port), "-k", ""]

    def is_ready(self) -> bool:
        check = [postgres_tool("pg_isready"), "--quiet", "--dbname", self._url("postgres")]
        return subprocess.run(check).returncode == 0

    def _url(self, database: str) -> str:
        return f"postgresql://clonefs@{HOST}:{self.port}/{database}"


def _http_status(port: int, path: str) -> int | None:
    with closing(HTTPConnection(HOST, port, timeout=10)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", path)
        return connection.getresponse().status
    return None


def _tool(name: str) -> str:
    if found := shutil.which(name, path=SCRIPTS.parent / ".tools/servers/bin") or shutil.which(name):
        return found
    raise RuntimeError(f"{name} is not installed. Run `scripts/setup servers`.")


def postgres_tool(name: str) -> str:
    # Debian keeps the server's programs off the PATH.
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda at: float(at.parts[-3]))
    if found := shutil.which(name, path=installed[-1].parent if installed else None):
        return found
    raise RuntimeError("PostgreSQL is not installed. Run `scripts/setup test`.")
