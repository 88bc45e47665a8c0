"""As much of kvikio as the probe uses. As with the real one, only compatibility mode works without the driver."""

import contextlib
import os
from types import SimpleNamespace


@contextlib.contextmanager
def CuFile(path, flags):
    assert os.environ["KVIKIO_COMPAT_MODE"] == "ON" or os.environ["SIMULATED_DRIVER"]
    with open(path, flags + "b") as file:
        yield SimpleNamespace(pread=lambda buffer, size: SimpleNamespace(get=lambda: len(file.read(size))))
