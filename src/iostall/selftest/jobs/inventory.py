"""The GPUs and the versions, as PyTorch sees them."""

import os
import warnings
from typing import Any

import torch

from iostall.selftest.cluster import node_id
from iostall.selftest.context import Job


def look(job: Job) -> dict[str, Any]:
    versions = {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count:
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        reason = None
    elif not torch.backends.cuda.is_built():
        reason = "no GPU: this PyTorch is built without CUDA"
    else:
        reason = f"no GPU: {caught[0].message if caught else 'PyTorch sees none'}"
    return {"versions": versions, "gpus": [_describe(index) for index in range(count)], "no_gpu_reason": reason}


def _describe(index: int) -> dict[str, str]:
    """The id tells whether two ranks would share a GPU. Older PyTorch releases give no UUID."""
    properties = torch.cuda.get_device_properties(index)
    place = f"{node_id()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {index}"
    return {"model": properties.name, "id": str(getattr(properties, "uuid", place))}
