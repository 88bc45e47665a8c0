"""On several ranks, each gets back its own state, in the real frameworks too. The cases are in jobs/ranks.py."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import threading
import types
from pathlib import Path

import pytest
import torch

import iostall
from iostall.checkpoint.blocks import replicas
from iostall.checkpoint.blocks.buffers import Block
from tests.support.running import ROOT, job, python

pytestmark = pytest.mark.usefixtures("own_agent")
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")


def run(case, *arguments, ranks=2, exit_code=0):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TRITON_CACHE_DIR": str(Path.cwd())}
    result = subprocess.run(
        job("ranks", case, ranks, *arguments), env=environment, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == exit_code, result.stderr[-6000:]
    return result.stdout


def test_generated_states_come_back_on_each_rank_or_are_refused():
    run("generated", 40)


@pytest.mark.parametrize("how", ["save", "dcp.save", "dcp.async_save"])
def test_no_way_of_loading_gives_one_ranks_tensors_to_another(how):
    run("save_own", how)
    run("load_own_elsewhere", ranks=3 if how == "save" else 1)


@pytest.mark.parametrize("case", ["own_dtensors", "ddp_buffers", "wrapped_optimizer", "redundancy_optimizer"])
def test_sharded_and_broadcast_state(case):
    run(case)


def test_the_stages_of_a_pipeline_load_into_one_model():
    run("save_stage")
    run("load_all_stages", ranks=1)


def test_a_node_holds_one_copy_of_its_replicas():
    run("replicas", ranks=4)


@pytest.mark.parametrize("version", [1, 2])
def test_buffers_beyond_the_control_groups_limit_are_refused(version):
    run("memory_limit", version)


def test_the_checksum_for_gpus_sees_signs_order_and_single_bits():
    tensor = torch.rand(5 << 20).bfloat16()
    flipped = tensor.clone()
    flipped.view(torch.int16)[-1] ^= 1
    swapped = tensor.clone()
    swapped[:4] = torch.tensor([1, 2, 3, 4])
    tensor[:4] = torch.tensor([3, 4, 1, 2])
    weights = {}
    sums = [
        tuple(torch.stack(replicas.weighted_sums(one, weights)).tolist())
        for one in (tensor, tensor.clone(), -tensor, flipped, swapped, tensor[1:], tensor[:-1])
    ]
    assert sums[0] == sums[1]
    assert len(set(sums)) == len(sums) - 1


def losses(output):
    return sorted(line for line in output.splitlines() if line.startswith("loss "))


@pytest.mark.parametrize(
    "case",
    [
        ["extra_state"],
        ["accelerate_fsdp2"],
        *(
            pytest.param(["zero", stage, precision], marks=needs_deepspeed)
            for stage, precision in [(0, "bf16"), (1, "bf16-fp32"), (1, "fp32"), (2, "bf16"), (3, "bf16")]
        ),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def test_after_a_kill_the_next_ten_losses_are_those_of_an_uninterrupted_run(case):
    name, *arguments = case
    straight = losses(run(name, 15, *arguments))
    shutil.rmtree("run", ignore_errors=True)
    shutil.rmtree("local")
    before = losses(run(name, 5, *arguments, exit_code=signal.SIGKILL))
    after = losses(run(name, 15, *arguments))
    assert (len(before), len(after)) == (2 * 5, 2 * 10)
    assert sorted(before + after) == straight


@needs_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_without_its_engine_is_refused(stage):
    run("zero_mistakes", stage)


@needs_deepspeed
def test_a_stored_zero_checkpoint_resumes():
    shutil.copytree(ROOT / "tests/fixtures/format-1/checkpoint-zero", "run")
    run("zero_stored")


def test_a_stored_checkpoint_gives_one_process_the_model_and_a_chosen_ranks_generator():
    shutil.copytree(ROOT / "tests/fixtures/format-1/checkpoint-ranks", "run")
    state = {"model": torch.nn.BatchNorm1d(2), "generator": (generator := torch.Generator())}
    with contextlib.closing(iostall.Checkpointer("run", "local")) as checkpointer:
        with pytest.raises(iostall.CheckpointError, match="generator cannot be restored: each of the 2 ranks"):
            checkpointer.load(state)
        checkpointer.load({"model": state["model"]})
        assert state["model"].running_mean.tolist() == [1, 1]
        checkpointer.load(state, from_rank=1)
    assert state["model"].running_mean.tolist() == [2, 2]
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(71).get_state())


@pytest.mark.parametrize("status", [0, 2])
def test_a_block_is_registered_once_and_apart_from_the_jobs_thread(monkeypatch, status):
    """CUDA keeps a failure for the thread that had it."""
    calls = []

    def register(address, size_bytes, flags):
        calls.append((size_bytes, threading.current_thread() is threading.main_thread()))
        return status

    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: types.SimpleNamespace(cudaHostRegister=register))
    block = Block(8192)
    assert [block.pin("cuda:1"), block.pin("cuda:1")] == [status == 0] * 2
    assert calls == [(8192, False)]


def test_a_forked_child_that_frees_a_block_keeps_its_own_memory():
    """The child does not get the block's pages, and so may be given their addresses."""
    code = """
import gc, mmap, os
from iostall.checkpoint.blocks.buffers import Block
block = Block(64 << 20)
if os.fork() == 0:
    own = [mmap.mmap(-1, 64 << 20) for _ in range(8)]
    del block
    gc.collect()
    for memory in own:
        memory[0] = 1
    os._exit(0)
raise SystemExit(os.wait()[1])
"""
    assert subprocess.run(python(code), timeout=120).returncode == 0
