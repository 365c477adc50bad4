"""Runs a command and prints what it took, after its output.

It is a process of its own because a child's peak memory starts at that of its parent.
"""

import os
import sys
import time


def main(*command: str) -> int:
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    print(
        f"\n{time.perf_counter() - began} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss << 10}", end=""
    )
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
