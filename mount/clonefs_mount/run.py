"""`clonefs run`: a command on a private mount, whose changes land together or not at all."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from clonefs.catalog import leases
from clonefs.catalog.values import LeaseId
from clonefs.errors import (
    ClonefsError,
    Conflict,
    ConstraintViolated,
    LeaseEnded,
    NotFound,
    Refused,
    StoreError,
)
from clonefs.tables import config, isolation, mounts, settings, status
from clonefs.tables.engine import RUN_VARIABLE, Engine
from clonefs.tables.reports import Landed
from clonefs_mount import launch, overlay

_PLACEHOLDER = "{root}"
#: How long the command's last children get to close their files.
_STRAGGLER_SECONDS = 5.0


class Outcome(Struct, frozen=True):
    #: The command's own.
    status: int
    landed: Landed | None = None
    kept: list[str] = []


def run(engine: Engine, command: Sequence[str], *, message: str, merge: bool, keep: bool) -> Outcome:
    settings.check_text(message, "message")
    if _PLACEHOLDER not in command[0] and not shutil.which(command[0]):
        raise NotFound(f"there is no command {command[0]!r} to run.")
    launch.require_fuse()
    public = _public_mounts(engine)
    with launch.private_mount(engine.directory) as (root, started):
        view = LeaseId(started.view)
        if code := _execute(engine, command, root, public):
            if keep:
                mounts.ask(started.control, "drain", timeout=None)
            return Outcome(code, None, _keep(engine, view) if keep else [])
        try:
            _require_all_stored(engine, view, started.control)
            return Outcome(0, isolation.land(engine, view, merging=merge, message=message))
        except (Conflict, ConstraintViolated, Refused) as error:
            kept = _keep(engine, view) if keep or not isinstance(error, ConstraintViolated) else []
            where = f" Its tables are kept as {', '.join(kept)}." if kept else ""
            raise type(error)(f"nothing of the run landed: {str(error).rstrip('.')}.{where}") from error


def _public_mounts(engine: Engine) -> list[mounts.MountedVolume]:
    private = {lease.holder.mount_point for lease in engine.read(leases.everyone) if lease.holder.private}
    found = []
    for mount in mounts.mounted():
        with suppress(ClonefsError):
            if str(mount.point) not in private and config.load(mount.volume).id == engine.config.id:
                found.append(mount)
    return found


def _execute(engine: Engine, command: Sequence[str], root: Path, public: list[mounts.MountedVolume]) -> int:
    words = [word.replace(_PLACEHOLDER, str(root)) for word in command]
    inside = f"{os.environ.get(RUN_VARIABLE, '')} {engine.config.id}".strip()
    environment = os.environ | {"CLONEFS_ROOT": str(root), RUN_VARIABLE: inside}
    try:
        return overlay.run(words, environment, {mount.point: root.joinpath(*mount.top) for mount in public})
    except overlay.NoOverlay:
        if words == list(command):
            raise Refused(
                f"the kernel does not let this user lay a private mount over {public[0].point}, so the"
                " command would write there unprotected. Give it its paths as"
                f" {_PLACEHOLDER}/database/schema/table."
            ) from None
    return overlay.run(words, environment, {})


def _require_all_stored(engine: Engine, view: LeaseId, control: str) -> None:
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while (
        (reply := mounts.ask(control, "drain", timeout=None))
        and reply.writing
        and time.monotonic() < deadline
    ):
        time.sleep(0.05)
    if reply is None:
        raise LeaseEnded("the run's mount ended before its command did, so nothing landed.")
    if reply.failures:
        raise StoreError(f"nothing of the run landed: {reply.failures[0]}")
    if reply.writing:
        path = engine.read(lambda snap: status.open_paths(snap, reply), view)[0]
        raise Refused(f"a process that the command left running still has {path} open for writing")


def _keep(engine: Engine, view: LeaseId) -> list[str]:
    return engine.command(lambda txn: isolation.keep(txn, view))
