"""This host's mounts, seen from a command: where they are, and how to ask them something."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from msgspec import Struct, json

from clonefs.catalog.entry import Parts
from clonefs.catalog.leases import LeaseRow
from clonefs.catalog.values import ItemId
from clonefs.tables.lease import this_machine

SUBTYPE = "clonefs"
#: A stuck mount delays a command by no more than this.
PATIENCE_SECONDS = 10.0

#: `settle`: store the files whose last release is under way. `refresh`: show what the catalog has now.
#: `drain`: store everything that has been closed, however long it takes.
Request = Literal["settle", "refresh", "status", "drain"]


class Reply(Struct, frozen=True):
    #: Files that are open for writing, by table and path.
    writing: list[tuple[ItemId, Parts]] = []
    #: Why files could not be stored, and where their bytes are kept.
    failures: list[str] = []


class MountedVolume(Struct, frozen=True):
    point: Path
    volume: Path
    #: The kernel's number for the FUSE connection.
    connection: int
    #: For a bind mount of a directory: where in the volume that lies.
    top: Parts = ()


def source_name(volume: Path) -> str:
    """What a mount calls its device. Quoted, as FUSE options are ASCII and split at commas."""
    return quote(str(volume), errors="surrogateescape")


def mounted() -> list[MountedVolume]:
    """Every clonefs mount that this process can see, dead or alive, the topmost last."""
    found = []
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            where, _, what = line.partition(b" - ")
            kind, source = what.split(b" ")[:2]
            if kind == f"fuse.{SUBTYPE}".encode():
                _, _, device, top, point, *_ = where.split(b" ")
                volume = Path(unquote(source.decode(), errors="surrogateescape"))
                connection = int(device.split(b":")[1])
                found.append(MountedVolume(_unescaped(point), volume, connection, _unescaped(top).parts[1:]))
    return found


def _unescaped(field: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), field)))


def locate(path: str | os.PathLike[str], *, follow: bool = True) -> tuple[MountedVolume, Parts] | None:
    """The mount that a path lies in, and the path's parts inside it."""
    absolute = Path(path).absolute()
    if follow or absolute.name == "..":
        absolute = Path(os.path.realpath(absolute))
    else:
        absolute = Path(os.path.realpath(absolute.parent), absolute.name)
    around = [mount for mount in mounted() if absolute.is_relative_to(mount.point)]
    if not around:
        return None
    mount = max(reversed(around), key=lambda mount: len(mount.point.parts))
    return mount, mount.top + absolute.relative_to(mount.point).parts


def is_local(lease: LeaseRow) -> bool:
    return lease.holder.control is not None and lease.holder.machine == this_machine()


def address(control: str) -> str:
    """An abstract socket: it has no path to be too long, and none to be left behind."""
    return f"\0clonefs-{control}"


def ask(control: str, request: Request, timeout: float | None = PATIENCE_SECONDS) -> Reply | None:
    """`None` if the mount does not answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(address(control))
            connection.sendall(request.encode())
            with connection.makefile("rb") as stream:
                answer = stream.read()
    except OSError:
        return None
    return json.decode(answer, type=Reply) if answer else None
