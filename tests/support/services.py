"""The servers that tests and benchmarks start and end."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time

from iostall.pacing.agent_client import AgentClient


def kill_agent():
    """Kills the agent that IOSTALL_AGENT names, which is the caller's own."""
    assert os.environ["IOSTALL_AGENT"]
    with contextlib.suppress(OSError), contextlib.closing(AgentClient()) as client:
        os.kill(client.node_status()["pid"], signal.SIGKILL)


class RedisServer:
    """A Redis on a socket file, which the lab's nodes can reach too. It keeps nothing across a restart."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="iostall-redis-")
        self._path = f"{self._folder.name}/socket"
        self.url = f"unix://{self._path}"
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        command = ["redis-server", "--port", "0", "--unixsocket", self._path, "--save", "", "--tcp-backlog", "4096"]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self._folder.name)
        while self._process.poll() is None:
            with socket.socket(socket.AF_UNIX) as probe:
                if not probe.connect_ex(self._path):
                    return
            time.sleep(0.01)
        raise RuntimeError("redis-server did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()
