"""What `watch --job` runs on each node: python -m iostall.watch.node JOB SECONDS"""

import dataclasses
import os
import signal
import sys
import threading

from iostall.watch import relay
from iostall.watch.frames import Framer
from iostall.watch.targets import SlurmTarget
from iostall.watch.watcher import PROC, Watcher


def main(job: str, duration_seconds: float) -> None:
    stop = threading.Event()
    node = os.environ["SLURMD_NODENAME"]

    def send(**message: object) -> None:
        for line in relay.encode(node, message):
            os.write(1, line)

    def await_end_of_input() -> None:
        os.read(0, 1)
        stop.set()

    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # the job is ending
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warning, meant for the job
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=await_end_of_input, daemon=True).start()
    watcher = Watcher(SlurmTarget(PROC, job))
    framer = Framer(watcher.manifest)
    send(manifest=watcher.manifest)
    for tick in watcher.follow(duration_seconds, stop):
        as_text = {name: b"".join(pieces).decode("latin-1") for name, pieces in tick.files.items()}
        send(files=as_text, frame=dataclasses.asdict(framer.frame(tick)))
    send(ended=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
