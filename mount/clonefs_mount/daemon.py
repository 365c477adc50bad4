"""The daemon: it puts the parts together, serves until it is told to end, and ends in order."""

import logging
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, nullcontext, suppress
from functools import partial
from logging.handlers import RotatingFileHandler
from pathlib import Path

import trio
from msgspec import json
from msgspec.structs import replace

from clonefs.catalog.items import ROOT
from clonefs.catalog.transaction import SHARED
from clonefs.errors import Superseded
from clonefs.files import workspace
from clonefs.tables import isolation, locations, mounts, status
from clonefs.tables.engine import Engine
from clonefs.tables.locations import Location
from clonefs_mount import failures, launch, upkeep
from clonefs_mount.backend import Backend
from clonefs_mount.browsing import Browser
from clonefs_mount.control import Control
from clonefs_mount.files import Files
from clonefs_mount.follower import Follower
from clonefs_mount.handlers import Handlers
from clonefs_mount.inodes import Inodes
from clonefs_mount.kernel import KernelCaches
from clonefs_mount.naming import Namer
from clonefs_mount.reads import Reads
from clonefs_mount.session import Session
from clonefs_mount.settings import Settings, Started
from clonefs_mount.storing import Storer

log = logging.getLogger("clonefs")
_LOG_BYTES = 5 << 20
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(settings: Settings, on_start: Callable[[Started], None], *, foreground: bool = False) -> None:
    with closing(Engine(Path(settings.volume))) as engine:
        if not settings.read_only:
            engine.require_outside_run()
        _start_log(engine, foreground)
        engine.use_cache(
            Path(settings.cache_directory) if settings.cache_directory else None, settings.cache_size
        )
        # Before anything is acknowledged. It also shows that the store can be reached.
        with suppress(Superseded) if settings.read_only else nullcontext():
            engine.journal.require_current()
        engine.settle()
        workspace.sweep(engine.staging)
        with workspace.Workspace(engine.staging) as staging, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(mounts.address(control := secrets.token_hex(12)))
            listener.listen()
            lease = engine.lease
            lease.holder = replace(
                lease.holder,
                mount_point=settings.point,
                control=control,
                read_only=settings.read_only,
                private=settings.private,
            )
            # Commands find the socket by the lease, so this comes before the first query of the inodes.
            held = lease.current()
            view = held if settings.private else SHARED
            if settings.private:
                engine.write(lambda txn: isolation.begin(txn, view))
            backend = Backend(engine, view)
            # While we serve these end the mount. Afterwards they must not cut its last steps short.
            for ending in _ENDING_SIGNALS:
                signal.signal(ending, signal.SIG_IGN)
            trio.run(
                _serve, backend, settings, staging, listener, lambda: on_start(Started(None, view, control))
            )
        if not settings.read_only and not settings.private:
            upkeep.finish(engine, backend.changed)
        log.info("unmounted %s", settings.point)


async def _serve(
    backend: Backend, settings: Settings, staging: Path, listener: socket.socket, on_start: Callable[[], None]
) -> None:
    root, seq = await backend.read(lambda snap: (locations.describe(snap, Location(ROOT)), snap.volume.seq))
    assert root is not None
    inodes, kernel, reads = Inodes(backend, root), KernelCaches(), Reads(backend)
    follower, storer = Follower(backend, inodes, kernel, seq), Storer(backend, inodes, reads, kernel)
    files = Files(backend, inodes, follower, reads, storer, staging)
    namer = Namer(backend, inodes, files, follower, kernel)
    handlers = Handlers(backend, inodes, Browser(backend, inodes, follower), namer, files, reads)
    control = Control(backend, inodes, files, storer, follower, kernel)
    with (
        trio.open_signal_receiver(*_ENDING_SIGNALS) as signals,
        closing(
            Session(handlers, handlers.copy_file_range, Path(settings.point), _options(settings))
        ) as session,
    ):

        async def until_signalled() -> None:
            await anext(signals)
            await files.prepare_to_end()

        chores: list[Callable[[], Awaitable[object]]] = [
            kernel.keep_dropping_names,
            follower.keep_following,
            partial(control.serve, listener),
            until_signalled,
        ]
        if settings.private:
            chores.append(partial(trio.lowlevel.wait_readable, sys.stdin))
        elif not settings.read_only:
            chores.append(partial(upkeep.keep_up, backend.engine))
        log.info("mounted on %s", settings.point)
        on_start()
        async with trio.open_nursery() as files.jobs:
            await _until_one_ends(session, chores)
            if settings.private:
                storer.is_discarding = True
            else:
                await files.abandon()


async def _until_one_ends(session: Session, chores: list[Callable[[], Awaitable[object]]]) -> None:
    async def then_end(task: Callable[[], Awaitable[object]]) -> None:
        await task()
        running.cancel_scope.cancel()

    async with trio.open_nursery() as requests:
        async with trio.open_nursery() as running:
            requests.start_soon(then_end, session.serve)
            for chore in chores:
                running.start_soon(then_end, chore)
        # Only now: an invalidation that was under way may have been waiting for a request.
        session.stop()


def _options(settings: Settings) -> set[str]:
    options = {"default_permissions", "auto_unmount", "noatime", f"subtype={mounts.SUBTYPE}"}
    options.add(f"fsname={mounts.source_name(Path(settings.volume))}")
    return options | {
        name for name, wanted in (("ro", settings.read_only), ("allow_other", settings.allow_other)) if wanted
    }


def _start_log(engine: Engine, foreground: bool) -> None:
    path = engine.directory / status.LOG_FILE
    path.touch(mode=0o600)
    handlers: list[logging.Handler] = [
        RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=1, errors="replace")
    ]
    logging.Formatter.converter = time.gmtime
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%SZ",
        handlers=handlers + [logging.StreamHandler()] * foreground,
    )
    log.setLevel(logging.INFO)


def main() -> None:
    """Started by `launch`, which reads one line of standard output."""
    settings = json.decode(sys.argv[1], type=Settings)
    # fusermount3 outlives us, and would hold the pipe open.
    parent = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)

    def tell(started: Started) -> None:
        with suppress(OSError, ValueError), parent:
            parent.write(json.encode(started))

    try:
        serve(settings, tell)
    except Exception as error:
        failures.report("the mount failed", error)
        tell(Started(str(error)))
    finally:
        if settings.private:
            launch.remove_private_point(Path(settings.point))


if __name__ == "__main__":
    main()
