"""Takes a lab down when its owner closes this process's input, which even `kill -9` does.

python -m lab.keeper FOLDER     reads the process id of each host's holder, and confirms it
"""

import contextlib
import os
import shutil
import signal
import sys
import time

from lab.host import members


def main(folder: str) -> None:
    namespaces = set()
    with contextlib.suppress(OSError):
        for line in sys.stdin:
            # Held open, so that the namespace's number cannot pass to somebody else's.
            descriptor = os.open(f"/proc/{int(line)}/ns/net", os.O_RDONLY)
            namespaces.add(os.readlink(f"/proc/self/fd/{descriptor}"))
            os.write(1, b"\n")
    deadline = time.monotonic() + 20
    while pids := members(namespaces):
        if time.monotonic() >= deadline:
            break
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # killing sshfs also frees whatever hangs on its mount
        time.sleep(0.02)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(sys.argv[1])
