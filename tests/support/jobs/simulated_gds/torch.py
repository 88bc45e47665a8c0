"""As much of PyTorch as the probe's GPU test uses. Only a pageable copy takes time."""

import time
from types import SimpleNamespace

uint8 = None
cuda = SimpleNamespace(is_available=lambda: True, synchronize=lambda: None, get_device_name=lambda: "simulated")


def empty(size, dtype, device):
    def copy(host, non_blocking):
        if not host.pinned:
            time.sleep(0.02)

    return SimpleNamespace(size=size, copy_=copy)


def ones(size, dtype, pin_memory):
    return SimpleNamespace(pinned=pin_memory)
