"""The socket on which a mount answers this host's commands."""

import os
import socket
import struct
from contextlib import suppress

import trio
from msgspec import json

from clonefs.errors import ClonefsError
from clonefs.tables import mounts
from clonefs_mount.backend import Backend
from clonefs_mount.files import Files
from clonefs_mount.follower import Follower
from clonefs_mount.inodes import Inodes
from clonefs_mount.kernel import KernelCaches
from clonefs_mount.storing import Storer

_CREDENTIALS = struct.Struct("iII")
_FORGET_SECONDS = 0.1


class Control:
    def __init__(
        self,
        backend: Backend,
        inodes: Inodes,
        files: Files,
        storer: Storer,
        follower: Follower,
        kernel: KernelCaches,
    ) -> None:
        self._backend, self._inodes, self._files = backend, inodes, files
        self._storer, self._follower, self._kernel = storer, follower, kernel

    async def serve(self, listener: socket.socket) -> None:
        await trio.serve_listeners(
            self._answer, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        )

    async def _answer(self, stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError, ClonefsError):
            request = await stream.receive_some(64)
            if request in (b"settle", b"drain"):
                await self._files.settle()
            elif request == b"refresh":
                await self._refresh()
            if request != b"status":
                await trio.to_thread.run_sync(self._backend.engine.lease.catch_up)
            _, uid, _ = _CREDENTIALS.unpack(
                stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            # Anybody on this host can reach the socket, and names are not for everybody.
            trusted = uid in (0, os.geteuid())
            reply = (
                mounts.Reply(self._files.being_written(), self._storer.failures())
                if trusted
                else mounts.Reply()
            )
            await stream.send_all(json.encode(reply))

    async def _refresh(self) -> None:
        before = {alias for alias in self._inodes.aliases if alias.parent}
        await self._follower.catch_up()
        await self._kernel.names_dropped()
        # A version stays pinned until the kernel has forgotten its directory, and `gc` is waiting.
        with trio.move_on_after(_FORGET_SECONDS):
            while any(alias.parent is None and alias in self._inodes.aliases for alias in before):
                await trio.sleep(0.002)
