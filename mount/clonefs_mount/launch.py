"""Starting and ending daemons, from a command."""

import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Thread

from msgspec import json

from clonefs.catalog import leases
from clonefs.catalog.leases import LeaseRow
from clonefs.errors import AlreadyExists, ClonefsError, NotFound, Refused, StoreError
from clonefs.tables import mounts, status
from clonefs.tables.engine import Engine
from clonefs.tables.lease import has_died
from clonefs.tables.mounts import MountedVolume
from clonefs_mount.settings import Settings, Started

_ANSWER_SECONDS = 2.0
_MNT_FORCE = 1


def require_fuse() -> None:
    if not os.path.exists("/dev/fuse"):
        raise Refused(
            "this machine has no /dev/fuse. Load the module (modprobe fuse), or give the container --device"
            " /dev/fuse. Every command but `mount` and `run` works without it."
        )
    if not shutil.which("fusermount3"):
        raise Refused("fusermount3 is not installed. On Debian or Ubuntu: apt-get install fuse3.")


def prepare_point(point: Path, *private_places: Path | None) -> Path:
    """Make `point` an empty directory that is free to mount on, and return its real path."""
    point = _real(point)
    while mount := _mounted_at(point):
        if not _is_stale(mount):
            raise AlreadyExists(
                f"{point} already serves the volume {mount.volume}. Use it, or `clonefs umount` it."
            )
        _clear(mount)
    if mounts.locate(point):
        raise Refused(f"{point} lies inside a clonefs mount. Choose a directory outside it.")
    for place in filter(None, private_places):
        if place.resolve().is_relative_to(point):
            raise Refused(
                f"a mount on {point} would cover {place}, which it needs. Choose another directory."
            )
    if point.exists() and (not point.is_dir() or os.path.ismount(point) or any(point.iterdir())):
        raise Refused(
            f"{point} is not an empty directory, and a mount would hide what it holds. Choose another."
        )
    point.mkdir(parents=True, exist_ok=True)
    return point


def start(settings: Settings) -> tuple[subprocess.Popen[bytes], Started]:
    """Start a daemon in a session of its own, and return once it serves."""
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-m", "clonefs_mount.daemon", json.encode(settings)],
        stdin=subprocess.PIPE if settings.private else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    assert daemon.stdout is not None
    try:
        with daemon.stdout:
            answer = daemon.stdout.read()
    except BaseException:
        daemon.terminate()
        raise
    unexplained = Started(f"the daemon ended as it started. See {Path(settings.volume, status.LOG_FILE)}.")
    if (started := json.decode(answer, type=Started) if answer else unexplained).error:
        daemon.wait()
        raise ClonefsError(started.error)
    return daemon, started


@contextmanager
def private_mount(volume: Path) -> Iterator[tuple[Path, Started]]:
    """The mount of a `run`. It ends with the block, or with this process."""
    # Inside a directory that only this user can enter, as root's mount lets in the users that CMD becomes.
    point = Path(tempfile.mkdtemp(prefix="clonefs-run-")).resolve() / "root"
    try:
        point.mkdir()
        daemon, started = start(Settings(str(volume), str(point), allow_other=not os.geteuid(), private=True))
        # Leaving closes the daemon's input, which is what it waits for.
        with daemon:
            yield point, started
    finally:
        remove_private_point(point)


def remove_private_point(point: Path) -> None:
    """By the daemon or by its `run`, whichever outlives the other."""
    with suppress(OSError, Refused):
        if mount := _mounted_at(point):
            _clear(mount)
        point.rmdir()
        point.parent.rmdir()


def unmount(point: Path) -> None:
    """Return once everything that was closed is in the store, and the daemon has ended."""
    if (mount := _mounted_at(_real(point))) is None:
        raise NotFound(f"{point} is not a clonefs mount. `clonefs status` lists them.")
    if _is_stale(mount):
        _clear(mount)
        return
    lease = _lease_of(mount)
    if lease is None or lease.holder.control is None:
        _fusermount(mount.point)
        return
    reply = mounts.ask(lease.holder.control, "drain", timeout=None)
    _fusermount(mount.point)
    # The namespace of a `run` may still hold a copy of the mount, and with it the daemon.
    with suppress(ProcessLookupError):
        os.kill(lease.holder.pid, signal.SIGTERM)
    # Not by a pidfd, which conda's builds of Python lack.
    while not has_died(lease):
        time.sleep(0.005)
    if not lease.holder.read_only:
        with closing(Engine(mount.volume)) as engine:
            engine.announce()
    if reply and reply.failures:
        more = f" The same goes for {len(reply.failures) - 1} more: see `clonefs status`." * (
            len(reply.failures) > 1
        )
        raise StoreError(f"unmounted, but {reply.failures[0]}{more}")


def _real(point: Path) -> Path:
    # A dead mount must not be touched, so only a name that is no mount is followed.
    absolute = Path(os.path.abspath(point))
    beside = Path(os.path.realpath(absolute.parent), absolute.name)
    return beside if _mounted_at(beside) else Path(os.path.realpath(point))


def _mounted_at(point: Path) -> MountedVolume | None:
    return next((mount for mount in reversed(mounts.mounted()) if mount.point == point), None)


def _lease_of(mount: MountedVolume) -> LeaseRow | None:
    with suppress(ClonefsError), closing(Engine(mount.volume)) as engine:
        for lease in reversed(engine.read(leases.everyone)):
            if (
                mounts.is_local(lease)
                and lease.holder.mount_point == str(mount.point)
                and not has_died(lease)
            ):
                return lease
    return None


def _is_stale(mount: MountedVolume) -> bool:
    """Whether its daemon is dead. One that was killed inside the kernel leaves a mount that never answers."""
    answer: Future[bool] = Future()

    def probe() -> None:
        try:
            os.statvfs(mount.point)
            answer.set_result(False)
        except OSError as error:
            answer.set_result(error.errno in (errno.ENOTCONN, errno.ECONNABORTED))

    Thread(target=probe, daemon=True).start()
    try:
        return answer.result(_ANSWER_SECONDS) or mount not in mounts.mounted()
    except TimeoutError:
        return _lease_of(mount) is None


def _clear(mount: MountedVolume) -> None:
    """Abort first, or programs that wait on a daemon killed inside the kernel would wait for good."""
    with suppress(OSError):
        Path(f"/sys/fs/fuse/connections/{mount.connection}/abort").write_text("1")
    # For root this aborts too, where that file is not mounted, as in most containers.
    ctypes.CDLL(None).umount2(bytes(mount.point), _MNT_FORCE)
    try:
        _fusermount(mount.point, "-z")
    except Refused:
        # fusermount3's own watch on the dead daemon may have been quicker.
        if mount in mounts.mounted():
            raise


def _fusermount(point: Path, *flags: str) -> None:
    done = subprocess.run(
        ["fusermount3", "-u", *flags, "--", point],
        capture_output=True,
        text=True,
        env=os.environ | {"LC_ALL": "C"},
    )
    if "busy" in done.stderr.rpartition(":")[2]:
        raise Refused(
            f"{point} is busy: a program has a file open or its directory there. `fuser -vm` shows which."
        )
    if done.returncode:
        raise Refused(f"cannot unmount {point}: {done.stderr.strip()}.")
