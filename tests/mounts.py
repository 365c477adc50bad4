"""Real mounts as fixtures."""

import itertools
import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from lakes import command, eventually

from clonefs.catalog import leases
from clonefs.tables import mounts


class Mounted:
    def __init__(self, volume, path, *flags, **options):
        self.volume, self.path = volume, path
        command(volume, "mount", path, *flags, **options)
        holders = [lease.holder for lease in volume.engine.read(leases.everyone)]
        self.pid = [holder.pid for holder in holders if holder.mount_point == str(path)][-1]
        self._started = self._state()[1]

    def _state(self):
        """With its start time, as a process id is used again."""
        with suppress(ProcessLookupError, FileNotFoundError):
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
            return fields[0], fields[19]
        return "Z", None

    @property
    def is_alive(self):
        state, started = self._state()
        return state != "Z" and started == self._started

    def send(self, number):
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        eventually(lambda: not self.is_alive)

    def kill_children(self):
        """The watchdog and fusermount3, which would clear the mount of a dead daemon by themselves."""
        for child in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)

    def umount(self, status=0):
        return command(None, "umount", self.path, status=status)

    def end(self):
        """Leave nothing behind, whatever the test did."""
        self.send(signal.SIGCONT)
        self.send(signal.SIGTERM)
        try:
            eventually(lambda: not self.is_alive)
        finally:
            self.kill()


@pytest.fixture
def mount_volume(make_volume, tmp_path):
    """`mount_volume(volume, *flags, path=None)`. A daemon that logs a traceback fails the test."""
    made, count = [], itertools.count()

    def mount(volume, *flags, path=None, **options):
        made.append(Mounted(volume, path or tmp_path / f"mnt{next(count)}", *flags, **options))
        return made[-1]

    yield mount
    with ExitStack() as endings:
        for mounted in reversed(made):
            endings.callback(mounted.end)
    for mounted in made:
        if any(mount.point == mounted.path for mount in mounts.mounted()):
            subprocess.run(["fusermount3", "-uzq", mounted.path])
        with suppress(FileNotFoundError):
            log = (mounted.volume.directory / "mount.log").read_text()
            assert "Traceback" not in log, log


@pytest.fixture
def mnt(lake, mount_volume):
    return mount_volume(lake).path
