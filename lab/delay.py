"""Runs a server with every request held back, since this kernel may lack netem.

    python delay.py SECONDS SERVER

Requests are delayed side by side, as on a long wire: more of them at once get more done.
"""

import os
import queue
import subprocess
import sys
import threading
import time


def main(seconds: float, server: str) -> None:
    process = subprocess.Popen([server], stdin=subprocess.PIPE)
    assert process.stdin
    waiting: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        while data := os.read(0, 1 << 18):
            waiting.put((time.monotonic() + seconds, data))
        waiting.put((0, b""))

    threading.Thread(target=receive, daemon=True).start()
    with process:
        for due, data in iter(waiting.get, (0, b"")):
            time.sleep(max(0, due - time.monotonic()))
            process.stdin.write(data)
            process.stdin.flush()


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2])
