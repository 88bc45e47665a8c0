"""Faults that come from outside a job. Each lasts for a ``with`` block, entered before the job starts.

Each takes the lab (or None), an event that is set at the job's first step, and the run's own settings.
"""

import contextlib
import os
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

READER = """
import itertools, sys, time
began = time.monotonic()
for number in itertools.count():
    if time.monotonic() - began > 120:
        break
    if float(sys.argv[2]) and (time.monotonic() - began) % (2 * float(sys.argv[2])) > float(sys.argv[2]):
        time.sleep(0.05)
        continue
    with open(f"{sys.argv[1]}/large/{number % 32}", "rb") as file:
        file.read()
"""


@contextlib.contextmanager
def _processes(commands):
    processes = [subprocess.Popen(command) for command in commands]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def _meanwhile(stepping, work):
    """Runs ``work(done)`` in a thread from the first step on."""
    done = threading.Event()

    def work_from_first_step():
        if stepping.wait(60):
            work(done)

    thread = threading.Thread(target=work_from_first_step)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def reading_neighbour(lab, stepping, run, half_period=0):
    return _processes([lab.nodes[0].command(sys.executable, "-c", READER, lab.shared, half_period)] * 4)


def fitful_neighbour(lab, stepping, run):
    return reading_neighbour(lab, stepping, run, 2)


def cpu_hogs(lab, stepping, run):
    spin = "import time\nend = time.monotonic() + 120\nwhile time.monotonic() < end: pass"
    return _processes([[sys.executable, "-c", spin]] * 2 * os.cpu_count())


def stalling_storage(lab, stepping, run):
    def work(done):
        while not done.wait(0.35):
            with lab.hung_storage():
                done.wait(2)

    return _meanwhile(stepping, work)


def hung_storage(lab, stepping, run):
    def work(done):
        done.wait(1)
        with lab.hung_storage():
            done.wait(8)

    return _meanwhile(stepping, work)


def lossy_path(lab, stepping, run):
    lab.lose_packets(4)
    return contextlib.nullcontext()


@contextlib.contextmanager
def slow_server(lab, stepping, run):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                while self.request.recv(1):
                    time.sleep(0.045)
                    self.request.sendall(b"!")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        run.job["port"] = server.server_address[1]
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()


@contextlib.contextmanager
def cpu_quota(lab, stepping, run):
    version_1 = Path("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists()
    group = Path("/sys/fs/cgroup/cpu" if version_1 else "/sys/fs/cgroup") / f"iostall-accuracy-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("cpu.cfs_quota_us" if version_1 else "cpu.max")).write_text("50000")
        run.prefix += ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
        yield
    finally:
        group.rmdir()
