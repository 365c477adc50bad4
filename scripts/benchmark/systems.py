"""The file systems that are compared, each with its default settings."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from local_servers import ACCESS_KEY, SECRET_KEY
from msgspec import Struct

from benchmark.measuring import Sample, Word, run

_MOUNT_SECONDS = 60


class Mount(Struct, frozen=True):
    #: The directory that holds the tables.
    root: Path
    daemon: int | None = None


class System(Protocol):
    def load(self, table: Path) -> None:
        """Store a copy of a local table, under its name."""

    def mounted(self, cache_mb: int | None = None) -> AbstractContextManager[Mount]:
        """A new mount with an empty cache."""


class LocalDisk:
    """The generated files themselves, in the page cache."""

    def load(self, table: Path) -> None:
        self._root = table.parent
        for path in table.rglob("*.parquet"):
            with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
                shutil.copyfileobj(file, nowhere)

    @contextmanager
    def mounted(self, cache_mb: int | None = None) -> Iterator[Mount]:
        yield Mount(self._root)


class Clonefs:
    SCHEMA = "bench.tables"

    def __init__(self, home: Path, *init_options: str) -> None:
        self.volume = home
        self.command("init", *init_options)

    def command(self, *words: Word) -> Sample:
        return run("clonefs", "--volume", self.volume, *words)

    def load(self, table: Path) -> None:
        self.command("import", table, f"{self.SCHEMA}.{table.name}")

    def empty_cache(self) -> None:
        shutil.rmtree(self.volume / "cache", ignore_errors=True)

    @contextmanager
    def mounted(self, cache_mb: int | None = None) -> Iterator[Mount]:
        self.empty_cache()
        command: list[Word] = ["clonefs", "--volume", self.volume, "mount", "--foreground"]
        command += [f"--cache-size={cache_mb}MiB"] if cache_mb else []
        with _serving(self.volume.parent, lambda point, _: [*command, point]) as mount:
            root = mount.root.joinpath(*self.SCHEMA.split("."))
            root.mkdir(parents=True, exist_ok=True)
            yield Mount(root, mount.daemon)


class Rclone:
    """Plain objects in a bucket, which a reader's own S3 client reads too."""

    def __init__(self, home: Path, bucket: str, endpoint: str) -> None:
        self._home, self.bucket, self.remote = home, bucket, bucket.replace("s3://", ":s3:")
        self._command = ["rclone", f"--config={os.devnull}", "--s3-provider=Minio", "--s3-env-auth"]
        self._command.append(f"--s3-endpoint={endpoint}")

    def copy(self, source: Word, destination: Word) -> Sample:
        return run(*self._command, "copy", "--transfers=16", source, destination)

    def load(self, table: Path) -> None:
        self.copy(table, f"{self.remote}/{table.name}")

    def mounted(self, cache_mb: int | None = None) -> AbstractContextManager[Mount]:
        # Both are in its favour: without them it is several times slower on Parquet.
        command = [*self._command, "mount", "--vfs-cache-mode=full", "--use-server-modtime"]
        command += [f"--vfs-cache-max-size={cache_mb}M"] if cache_mb else []
        return _serving(
            self._home, lambda point, cache: [*command, f"--cache-dir={cache}", self.remote, point]
        )


class JuiceFS:
    """On SQLite, as clonefs is."""

    def __init__(self, home: Path, bucket_url: str | None) -> None:
        """Without a bucket, the store is a local directory."""
        home.mkdir()
        self._home, self._catalog = home, f"sqlite3://{home}/meta.db"
        store = ["--storage=minio", f"--access-key={ACCESS_KEY}", f"--secret-key={SECRET_KEY}"]
        store = [*store, f"--bucket={bucket_url}"] if bucket_url else [f"--bucket={home}/store/"]
        self.command("format", *store, self._catalog, "bench")

    def command(self, *words: Word) -> Sample:
        return run("juicefs", "--no-agent", *words)

    def load(self, table: Path) -> None:
        with self.mounted() as mount, ThreadPoolExecutor(16) as pool:
            copies = []
            shutil.copytree(
                table,
                mount.root / table.name,
                copy_function=lambda old, new: copies.append(pool.submit(shutil.copyfile, old, new)),
            )
            for copy in copies:
                copy.result()

    def mounted(self, cache_mb: int | None = None) -> AbstractContextManager[Mount]:
        # The backup of the metadata that would start with each mount is no part of any case.
        command = ["juicefs", "mount", "--no-agent", "--no-usage-report", "--no-syslog", "--backup-meta=0"]
        command += [f"--cache-size={cache_mb}"] if cache_mb else []
        return _serving(
            self._home, lambda point, cache: [*command, f"--cache-dir={cache}", self._catalog, point]
        )


@contextmanager
def _serving(home: Path, command: Callable[[Path, Path], list[Word]]) -> Iterator[Mount]:
    """`command` takes the mount point and a place for a cache, and stays in the foreground."""
    scratch = Path(tempfile.mkdtemp(prefix="mount-", dir=home))
    point, log = scratch / "point", scratch / "log"
    point.mkdir()
    with log.open("w") as output:
        daemon = subprocess.Popen(command(point, scratch / "cache"), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _MOUNT_SECONDS
        while not point.is_mount():
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{daemon.args!r} did not mount:\n{log.read_text()[-3000:]}")
            time.sleep(0.01)
        yield Mount(point, daemon.pid)
    finally:
        if subprocess.run(["fusermount3", "-uzq", point]).returncode:
            daemon.terminate()
        daemon.wait()
        shutil.rmtree(scratch)
