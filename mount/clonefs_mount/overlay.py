"""Starting a command for which one mount lies over others, and standing in for it until it ends."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_PR_SET_PDEATHSIG = 1
_RELAYED = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH),
}
_libc = ctypes.CDLL(None, use_errno=True)


class NoOverlay(Exception):
    """The kernel does not let this user lay one mount over another."""


def run(command: Sequence[str], environment: Mapping[str, str], overlays: Mapping[Path, Path]) -> int:
    """`overlays` gives, for each public path, the private one. Returns the status as a shell gives it.

    This process must have no other thread, which could take a signal that is meant for the command.
    """

    def in_child() -> None:
        if overlays:
            _lay_over(overlays)
        # Killing us kills it, as if it ran alone.
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {*_RELAYED, signal.SIGCHLD})
    try:
        try:
            child = subprocess.Popen(command, env=environment, preexec_fn=in_child, close_fds=False)
        except subprocess.SubprocessError as error:
            raise NoOverlay from error
        while (status := child.poll()) is None:
            received = signal.sigwaitinfo({*_RELAYED, signal.SIGCHLD})
            # What the terminal sends has no sender, and has reached the command by itself.
            if received.si_signo != signal.SIGCHLD and received.si_code <= 0:
                child.send_signal(received.si_signo)
        while signal.sigtimedwait(_RELAYED, 0):
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
    return status if status >= 0 else 128 - status


def _lay_over(overlays: Mapping[Path, Path]) -> None:
    uid, gid, directory = os.geteuid(), os.getegid(), Path.cwd()
    _check(_libc.unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if uid else 0)))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    # Otherwise the binds would show outside as well.
    _check(_libc.mount(None, b"/", None, _MS_REC | _MS_SLAVE, None))
    for public, private in overlays.items():
        _check(_libc.mount(bytes(private), bytes(public), None, _MS_BIND, None))
        if directory.is_relative_to(public):
            # Otherwise relative paths would still reach the public mount.
            os.chdir(directory)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
