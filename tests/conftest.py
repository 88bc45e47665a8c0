import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import lab as lab_package
from iostall.pacing.agent_client import state_folder
from tests.services import RedisServer, kill_agent

pytest.register_assert_rewrite("tests.running")


settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("SLURM_") or name in (
            "RANK",
            "WORLD_SIZE",
            "IOSTALL_POLICY",
            "IOSTALL_COORDINATOR",
            "PYTHONDONTWRITEBYTECODE",
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background job ignores it, as would its children


@pytest.fixture
def own_agent(monkeypatch):
    """The test's checkpoints get an agent of their own, which ends with it."""
    monkeypatch.setenv("IOSTALL_AGENT", f"test{os.urandom(4).hex()}")
    yield
    kill_agent()
    for folder in state_folder().parent.glob(f"*-{os.environ['IOSTALL_AGENT']}"):
        shutil.rmtree(folder)


@pytest.fixture
def redis_server():
    if not shutil.which("redis-server"):
        (pytest.fail if os.environ.get("IOSTALL_REQUIRE_LAB") else pytest.skip)("redis-server is not installed")
    with RedisServer() as server:
        yield server


@pytest.fixture
def disk_path():
    """An empty folder on a disk, which /tmp often is not."""
    with tempfile.TemporaryDirectory(prefix="iostall-test-", dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def samples():
    """The folder of real outputs of other tools."""
    folder = os.environ.get("IOSTALL_SAMPLES", "")
    if not os.path.isdir(folder):
        pytest.skip("IOSTALL_SAMPLES names no folder of sample outputs")
    return Path(folder)


@pytest.fixture
def make_lab():
    """Makes labs with the settings given, and takes them down after the test."""
    if reason := lab_package.unavailable():
        (pytest.fail if os.environ.get("IOSTALL_REQUIRE_LAB") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(lab_package.Lab(*args, **settings))


@pytest.fixture
def lab(make_lab):
    """Two nodes and a storage server."""
    return make_lab()
