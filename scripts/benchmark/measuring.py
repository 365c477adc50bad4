"""One run of one contender: its time, its traffic with the store, and what its processes used."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from local_servers import Delayed
from msgspec import Struct

from benchmark import stopwatch

Word = str | Path
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


class Sample(Struct):
    seconds: float
    #: Every contender of a case must give the same.
    answer: str = ""
    #: Of the timed process and the daemon together.
    cpu_seconds: float = 0.0
    #: Of the daemon if there is one, else of the timed process.
    peak_bytes: int = 0
    requests: int = 0
    fetched_bytes: int = 0
    #: What the kernel asked a mount for.
    asked_bytes: int = 0


def run(*command: Word, **environment: str) -> Sample:
    """Time a whole process. Its output is the answer."""
    timed = [sys.executable, "-S", stopwatch.__file__, *command]
    done = subprocess.run(timed, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    output, _, figures = done.stdout.rpartition("\n")
    seconds, cpu_seconds, peak_bytes = figures.split()
    return Sample(float(seconds), output, float(cpu_seconds), int(peak_bytes))


def query(name: str, root: Word, **environment: str) -> Sample:
    process = run(sys.executable, "-m", "benchmark.queries", name, root, **environment)
    return Sample(**json.loads(process.answer), peak_bytes=process.peak_bytes)


def metered(work: Callable[[], Sample], link: Delayed, daemon: int | None = None) -> Sample:
    traffic, cpu = link.totals(), _cpu_seconds(daemon)
    sample = work()
    # Until the traffic ends, so that what was prefetched in vain counts too.
    earlier, after = None, link.totals()
    while after != earlier:
        time.sleep(0.05)
        earlier, after = after, link.totals()
    sample.requests = after["requests"] - traffic["requests"]
    sample.fetched_bytes = after["bytes_down"] - traffic["bytes_down"]
    sample.cpu_seconds += _cpu_seconds(daemon) - cpu
    if daemon:
        sample.peak_bytes = max(map(_peak_bytes, _family(daemon)))
    return sample


def bytes_in_page_cache(top: Path) -> int:
    """After a cold read of a new mount, this is what the kernel asked it for."""
    total = 0
    for path in top.rglob("*.parquet"):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
            pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
            if _libc.mincore(ctypes.addressof(ctypes.c_char.from_buffer(mapped)), len(mapped), pages):
                raise OSError(ctypes.get_errno(), "mincore failed", str(path))
            total += pages.raw.count(1) * mmap.PAGESIZE
    return total


def _family(pid: int | None) -> Iterator[int]:
    if pid:
        yield pid
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                for child in children.read_text().split():
                    yield from _family(int(child))


def _cpu_seconds(daemon: int | None) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in _family(daemon)]
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def _peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
