"""Three mounts of one volume at work, while their daemons, PostgreSQL and MinIO are killed and paused."""

import argparse
import errno
import hashlib
import itertools
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path

from local_servers import Minio, Postgres, S3Server, use_local_credentials

import clonefs
from clonefs.catalog import leases
from clonefs.errors import ClonefsError, NotFound

HOSTS = 3
LEASE_SECONDS = 4
RACES = "db/shared/races"
_HEADER = struct.Struct("<Q")

# Under a host name of its own, so that nobody can see its process or reach it but through the catalog.
_DAEMON = f"""
import os, sys
system, _, *rest = os.uname()
name = sys.argv.pop(1)
os.uname = lambda: os.uname_result((system, name, *rest))
from clonefs.catalog import leases
leases.DURATION_NS = {LEASE_SECONDS} * 10**9
from clonefs_mount import upkeep
upkeep._COLLECT_SECONDS = 5
from clonefs.cli.main import main
main()
"""


def bytes_of(seed: int) -> bytes:
    """A file's bytes start with the number that they follow from."""
    return _HEADER.pack(seed) + hashlib.shake_128(_HEADER.pack(seed)).digest((50, 20_000, 600_000)[seed % 3])


def seed_of(data: bytes, where: str) -> int:
    seed: int = _HEADER.unpack_from(data.ljust(_HEADER.size))[0]
    assert data == bytes_of(seed), f"{where} gave {len(data)} bytes that nobody wrote"
    return seed


class Host:
    def __init__(self, top: Path, number: int) -> None:
        self.name = f"host{number}"
        self.volume, self.point = top / self.name, top / f"mnt{number}"
        #: Exists while the daemon is paused, so that the other hosts' users do not wait for it.
        self.paused = top / f"paused{number}"

    def serve(self) -> None:
        arguments = ["--volume", self.volume, "mount", self.point, "--foreground", "--cache-size", "16MiB"]
        said = self.volume / "daemon.out"
        with said.open("wb") as output:
            command = [sys.executable, "-P", "-c", _DAEMON, self.name, *map(str, arguments)]
            self.daemon = subprocess.Popen(command, stdout=output, stderr=output)
        deadline = time.monotonic() + 60
        while not os.path.exists(self.point / "db"):
            assert self.daemon.poll() is None and time.monotonic() < deadline, said.read_text()
            time.sleep(0.05)

    def kill(self) -> None:
        self.daemon.kill()
        self.daemon.wait(60)
        subprocess.run(["fusermount3", "-uzq", self.point])

    def end(self) -> None:
        self.daemon.terminate()
        assert self.daemon.wait(60) == 0, f"{self.name} did not end well"


@dataclass
class Outcome:
    #: For each table and file, what it may hold. There are several only after a write that failed.
    tables: dict[str, dict[str, set[int | None]]] = field(default_factory=dict)
    #: For each name that it raced for: `won`, `lost` or `failed`.
    races: dict[str, str] = field(default_factory=dict)
    tally: Counter[str] = field(default_factory=Counter)


class Worker:
    """One host's user. It alone changes its tables, so it knows what they hold."""

    def __init__(self, hosts: list[Host], number: int, seed: int) -> None:
        self.hosts, self.host, self.number = hosts, hosts[number], number
        self.random = random.Random(f"{seed} {number}")
        self.names = (f"db/{self.host.name}/t{count}" for count in itertools.count(1))
        self.outcome = Outcome({f"db/{self.host.name}/t0": {}})
        self.held: list[tuple[Host, int | None, int, bytes]] = []
        #: Tables whose clone or drop failed, and so may or may not exist.
        self.doubtful: list[str] = []

    def work(self, until: float) -> Outcome:
        weights = {self.write: 8, self.read_own: 6, self.read_any: 5, self.link: 2, self.remove: 1}
        weights |= {self.hold: 2, self.clone: 1, self.drop: 1, self.collect: 0.3, self.race: 1.5}
        with clonefs.open(self.host.volume) as self.volume:
            while time.time() < until:
                [action] = self.random.choices(list(weights), list(weights.values()))
                try:
                    action()
                    self.outcome.tally[action.__name__] += 1
                except (OSError, ClonefsError):
                    self.outcome.tally["failed"] += 1
                    time.sleep(0.05)
        for *_, descriptor, _ in self.held:
            with suppress(OSError):
                os.close(descriptor)
        return self.outcome

    @contextmanager
    def mounted(self, host: Host | None = None) -> Iterator[Path]:
        """A way in that fails when the daemon dies, and never leads to the bare mount point."""
        top = os.open((host or self.host).point / "db", os.O_PATH)
        try:
            yield Path(f"/proc/self/fd/{top}/..")
        finally:
            os.close(top)

    def any_host(self) -> Host:
        return self.random.choice([host for host in self.hosts if not host.paused.exists()])

    def lease_of(self, host: Host) -> int | None:
        everyone = self.volume.engine.read(leases.everyone)
        return max((lease.id for lease in everyone if lease.holder.hostname == host.name), default=None)

    def pick(self) -> tuple[str, set[int | None]]:
        table, name = self.random.choice(list(self.outcome.tables)), f"f{self.random.randrange(12)}"
        return f"{table}/{name}", self.outcome.tables[table].setdefault(name, {None})

    @contextmanager
    def changing(self, possible: set[int | None], new: set[int | None]) -> Iterator[None]:
        possible |= new
        yield
        possible &= new

    def write(self) -> None:
        path, possible = self.pick()
        # Often bytes that other files have, or have just had: sharing races with collecting.
        seed = self.random.randrange(self.random.choice((40, 1 << 60)))
        with self.mounted() as top, self.changing(possible, {seed}):
            (top / path).write_bytes(bytes_of(seed))

    def link(self) -> None:
        (source, content), (target, possible) = self.pick(), self.pick()
        if possible == {None} and None not in content:
            with self.mounted() as top, self.changing(possible, set(content)):
                os.link(top / source, top / target)

    def remove(self) -> None:
        path, possible = self.pick()
        with self.mounted() as top, self.changing(possible, {None}):
            (top / path).unlink(missing_ok=True)

    def read_own(self) -> None:
        path, possible = self.pick()
        with self.mounted() as top:
            found = read_seed(top / path)
        assert found in possible, f"{path} holds {found} on {self.host.name}, not one of {possible}"

    def read_any(self) -> None:
        host = self.any_host()
        # Not that host's own tables: there, as on any file system, a file shows while it is being written.
        owner = self.random.choice([other for other in self.hosts if other is not host])
        with self.mounted(host) as top:
            tables = list((top / "db" / owner.name).iterdir())
            for path in self.random.choice(tables).iterdir():
                read_seed(path)

    def hold(self) -> None:
        """Read the rest of a file long after its start, when it has likely been replaced and collected."""
        if len(self.held) > 8 and not self.held[0][0].paused.exists():
            host, lease, descriptor, start = self.held.pop(0)
            try:
                with open(descriptor, "rb") as file:
                    seed_of(start + file.read(), "a file that was held open")
            except OSError as error:
                outlived = lease is None or lease != self.lease_of(host)
                assert outlived or error.errno != errno.EIO, f"{host.name} lost an open file under its lease"
                raise
        host, (path, _) = self.any_host(), self.pick()
        lease = self.lease_of(host)
        with self.mounted(host) as top, suppress(FileNotFoundError), open(top / path, "rb", 0) as file:
            start = file.read(_HEADER.size)
            self.held.append((host, lease, os.dup(file.fileno()), start))

    def clone(self) -> None:
        if len(tables := self.outcome.tables) < 4:
            base, new = self.random.choice(list(tables)), next(self.names)
            self.doubtful.append(new)
            self.volume.clone(base.replace("/", "."), new.replace("/", "."))
            tables[self.doubtful.pop()] = {name: set(possible) for name, possible in tables[base].items()}

    def drop(self) -> None:
        if not self.doubtful and len(tables := self.outcome.tables) > 1:
            self.doubtful.append(self.random.choice(list(tables)))
            del tables[self.doubtful[0]]
        if self.doubtful:
            with suppress(NotFound):
                self.volume.drop(self.doubtful[-1].replace("/", "."))
            self.doubtful.pop()

    def collect(self) -> None:
        self.outcome.tally["objects collected"] += self.volume.gc().objects_deleted

    def race(self) -> None:
        """Every host that comes by in the same quarter of a second wants one name, at its end."""
        slot = int(time.time() * 4) + 1
        name = str(slot)
        if name in self.outcome.races:
            return
        with self.mounted() as top:
            time.sleep(max(0, slot / 4 - time.time()))
            self.outcome.races[name] = "failed"
            try:
                if slot % 2:
                    os.link(top / RACES / self.host.name, top / RACES / name)
                else:
                    with open(top / RACES / name, "xb") as file:
                        file.write(bytes_of(self.number))
                self.outcome.races[name] = "won"
            except FileExistsError:
                self.outcome.races[name] = "lost"


def read_seed(path: Path) -> int | None:
    try:
        return seed_of(path.read_bytes(), str(path))
    except FileNotFoundError:
        return None


def _work(top: Path, number: int, seed: int, until: float) -> Outcome:
    return Worker([Host(top, n) for n in range(HOSTS)], number, seed).work(until)


def run(top: Path, postgres: Postgres, s3: S3Server, seconds: float, seed: int) -> Counter[str]:
    """Raises `AssertionError` if anything was lost or wrong. Says how often each thing happened."""
    hosts = [Host(top, number) for number in range(HOSTS)]
    catalog, store = postgres.new_database(), f"{s3.new_bucket()}/lake"
    for host in hosts:
        clonefs.init(host.volume, store=store, endpoint=s3.endpoint, catalog=catalog, retention="0s").close()
    with ExitStack() as stack:
        # Workers are processes, as starting a program flushes, and waits for, every file that is open.
        pool = stack.enter_context(ProcessPoolExecutor(HOSTS, get_context("spawn")))
        _lay_out(top, hosts)
        for host in hosts:
            stack.callback(host.kill)
            host.serve()
        until = time.time() + seconds
        working = [pool.submit(_work, top, number, seed, until) for number in range(HOSTS)]
        tally = _disturb(hosts, postgres, s3, random.Random(seed), until, working)
        outcomes = [worker.result(180) for worker in working]
        expected = _expected_files(outcomes, tally)
        time.sleep(1)
        for host in hosts:
            _check_files(host, expected)
        final = {path: read_seed(hosts[0].point / path) for path in expected}
        for host in hosts:
            host.end()
    for host in hosts:
        assert "Traceback" not in (log := (host.volume / "mount.log").read_text()), log[-6000:]
    _check_store(top, hosts[0], final, store, s3)
    return sum((outcome.tally for outcome in outcomes), tally)


def _lay_out(top: Path, hosts: list[Host]) -> None:
    (tokens := top / "tokens").mkdir()
    for number, host in enumerate(hosts):
        (tokens / host.name).write_bytes(bytes_of(number))
    with clonefs.open(hosts[0].volume) as volume:
        for table in (RACES, *(f"db/{host.name}/t0" for host in hosts)):
            volume.import_(tokens, table.replace("/", "."))


def _disturb(
    hosts: list[Host],
    postgres: Postgres,
    s3: S3Server,
    chance: random.Random,
    until: float,
    working: list[Future[Outcome]],
) -> Counter[str]:
    def kill() -> None:
        host = chance.choice(hosts)
        host.kill()
        host.serve()

    def pause() -> None:
        host = chance.choice(hosts)
        host.paused.touch()
        time.sleep(0.5)
        host.daemon.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + chance.uniform(3, 7))
        host.daemon.send_signal(signal.SIGCONT)
        host.paused.unlink()

    harms = {"daemons killed": kill, "daemons paused": pause}
    harms |= {"PostgreSQL restarts": postgres.restart, "S3 restarts": s3.restart}
    tally: Counter[str] = Counter()
    while True:
        for name in chance.sample([*harms, "daemons killed"], len(harms) + 1):
            time.sleep(chance.uniform(1, 3))
            if time.time() > until or any(worker.done() for worker in working):
                return tally
            harms[name]()
            tally[name] += 1


def _expected_files(outcomes: list[Outcome], tally: Counter[str]) -> dict[str, set[int | None]]:
    expected = {
        f"{table}/{name}": possible
        for outcome in outcomes
        for table, files in outcome.tables.items()
        for name, possible in files.items()
    }
    races: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for number, outcome in enumerate(outcomes):
        for name, result in outcome.races.items():
            races[name][number] = result
    for name, results in races.items():
        winners: set[int | None] = {number for number, result in results.items() if result == "won"}
        assert len(winners) == 1 or (not winners and "failed" in results.values()), f"race {name}: {results}"
        tally["contested names"] += len(results) > 1
        if winners:
            expected[f"{RACES}/{name}"] = winners
    return expected


def _check_files(host: Host, expected: dict[str, set[int | None]]) -> None:
    for path, possible in expected.items():
        found = read_seed(host.point / path)
        assert found in possible, f"{path} ends as {found} on {host.name}, not one of {possible}"


def _check_store(top: Path, host: Host, final: dict[str, int | None], store: str, s3: S3Server) -> None:
    with clonefs.open(host.volume) as volume:
        checkup = volume.fsck(deep=True, repair=True)
        # With no retention, a daemon may die between a late upload and taking it back.
        assert not checkup.problems and {problem.kind for problem in checkup.repaired} <= {"stray"}, checkup
        for table in volume.ls():
            volume.commit(table.name)
    clonefs.recover(top / "recovered", store=store, endpoint=s3.endpoint, take_over=True)
    with clonefs.open(top / "recovered") as volume:
        for table in volume.ls():
            volume.export(table.name, top / "exported" / table.name.replace(".", "/"))
        assert {path: read_seed(top / "exported" / path) for path in final} == final
        volume.drop("db", recursive=True)
        volume.gc()
        assert not list(volume.engine.store.list("data")), "objects are left over"
        assert not volume.fsck().problems


def main() -> None:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    use_local_credentials()
    top = Path(tempfile.mkdtemp(prefix="clonefs-soak-"))
    print(f"Seed {options.seed}. If this fails, the daemons' logs stay in {top}.", flush=True)
    with Postgres() as postgres, Minio() as minio:
        tally = run(top, postgres, minio, options.minutes * 60, options.seed)
    shutil.rmtree(top)
    print(*(f"{count:>9,}  {name}" for name, count in sorted(tally.items())), sep="\n")
    print("Nothing was lost, and no read was wrong.")


if __name__ == "__main__":
    main()
