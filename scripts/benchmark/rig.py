"""The servers and systems of one run, each set up when a case first needs it."""

import itertools
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from local_servers import HOST, Delayed, Minio, Postgres, S3Server, use_local_credentials

from benchmark.datasets import dataset
from benchmark.systems import Clonefs, JuiceFS, LocalDisk, Rclone, System

CLONEFS, LOCAL, JUICEFS, RCLONE, DIRECT = "clonefs", "local disk", "JuiceFS", "rclone mount", "direct"
ON_POSTGRES = "clonefs on PostgreSQL"


class _DelayedPostgres(Delayed):
    def is_ready(self) -> bool:
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True
        return False


class Rig(ExitStack):
    def __init__(self, data: Path, *, quick: bool) -> None:
        super().__init__()
        self._data, self.quick = data, quick
        self._systems: dict[str, System] = {}
        self._loaded: set[tuple[str, str]] = set()
        self._numbers = itertools.count()

    def start(self) -> None:
        use_local_credentials()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="clonefs-bench-")))
        self.minio = self.enter_context(Minio())
        self.link = self.enter_context(Delayed(self.minio))
        os.environ["AWS_ENDPOINT_URL"] = self.link.endpoint

    def scaled(self, count: int) -> int:
        return count // 100 if self.quick else count

    def table(self, name: str) -> Path:
        return dataset(self._data, name, quick=self.quick)

    def new_path(self) -> Path:
        return self.home / str(next(self._numbers))

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """The buckets and paths that are made inside go at the end, or a run would fill the disk."""
        places = self.home, self.minio.directory / "data"
        before = {path for place in places for path in place.iterdir()}
        os.sync()
        yield
        for path in {path for place in places for path in place.iterdir()} - before:
            shutil.rmtree(path)

    def system(self, name: str, *tables: str) -> System:
        """The one system of this name that the reads share, holding at least these tables."""
        if name not in self._systems:
            self._systems[name] = self.new_system(name)
        for table in tables:
            if (name, table) not in self._loaded:
                self._systems[name].load(self.table(table))
                self._loaded.add((name, table))
                os.sync()
        return self._systems[name]

    def clonefs(self, *tables: str) -> Clonefs:
        return cast(Clonefs, self.system(CLONEFS, *tables))

    def rclone(self, *tables: str) -> Rclone:
        return cast(Rclone, self.system(RCLONE, *tables))

    def new_system(self, name: str) -> System:
        if name == LOCAL:
            return LocalDisk()
        if name == RCLONE:
            return Rclone(self.home, self.minio.new_bucket(), self.link.endpoint)
        if name == JUICEFS:
            return JuiceFS(self.new_path(), self.minio.new_bucket().replace("s3:/", self.link.endpoint))
        return self.new_clonefs(*([f"--catalog={self._distant_database()}"] if name == ON_POSTGRES else []))

    def new_clonefs(self, *options: str) -> Clonefs:
        store = f"--store={self.minio.new_bucket()}/lake", f"--endpoint={self.link.endpoint}"
        return Clonefs(self.new_path(), *store, *options)

    def _distant_database(self) -> str:
        postgres = self.enter_context(Postgres())
        link = self.enter_context(_DelayedPostgres(cast(S3Server, postgres), latency_ms=1, mb_per_s=1000))
        return postgres.new_database().replace(f":{postgres.port}/", f":{link.port}/")


def is_installed(contender: str) -> bool:
    return contender != JUICEFS or shutil.which("juicefs") is not None
