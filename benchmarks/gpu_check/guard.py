"""Runs the command in its arguments, and leaves none of that command's processes behind.

It ends them all when the command exits or its own input closes. The runner holds the other end of that input, which
therefore closes however the runner ends, even by SIGKILL. It works on Linux only, as Triton does.
"""

import contextlib
import ctypes
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main() -> int:
    # A process whose parent has ended becomes a child of this one, even if it has started a session of its own.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
        while command.poll() is None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                return 1
        return command.returncode if command.returncode >= 0 else 128 - command.returncode
    finally:
        # One may start another just before it is killed.
        while left := psutil.Process().children(recursive=True):
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(left, timeout=1)


if __name__ == "__main__":
    sys.exit(main())
