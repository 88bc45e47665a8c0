"""Real jobs on real libraries: what is recorded, and that they compute the same with and without it."""

import os
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from iostall.recording.schema import Kind
from tests.support.running import iostall, job, python, report, timelines, trace, warnings


def untraced(command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize(
    "arguments",
    ["map", "map fork", "map spawn", "map forkserver", "iterable", "iterable fork", "stateful", "stateful fork"],
)
def test_steps_waits_and_fetches_are_counted(arguments):
    trace(job("plain", *arguments.split()))
    (timeline,) = timelines()
    assert (timeline.count, timeline.counted_by) == (8, "optimizer")
    assert timeline.own(Kind.WAIT).is_batch.sum() == timeline.fetches.is_batch.sum() == 2 * (12 + 3)
    assert len(timeline.own(Kind.LOADER_START)) == 4
    fetchers = set(timeline.fetches.rows["pid"].tolist())
    assert len(fetchers) == {"fork": 5, "spawn": 3, "forkserver": 3}.get(arguments.split()[-1], 1)


def test_losses_are_bit_identical():
    command = job("plain", "map", "fork")
    assert trace(command).stdout == untraced(command) != ""


def test_ddp_at_three_ranks_is_bit_identical_and_the_late_rank_is_named():
    command = job("parallel", "ddp", 0.1, ranks=3)
    losses = sorted(trace(command).stdout.splitlines())
    assert losses == sorted(untraced(command).splitlines())
    assert len(losses) == 3
    result = report()
    assert (result["verdict"]["cause"], result["verdict"]["rank"], result["steps"]["count"]) == (
        "rank.straggler",
        1,
        20,
    )
    waited = [rank["collective_seconds"] for rank in result["ranks"]]
    assert min(waited[0], waited[2]) > waited[1] + 1


@pytest.mark.parametrize("how", ["fsdp", "fsdp2"])
def test_fsdp(how):
    trace(job("parallel", how, 0.1, ranks=2))
    result = report()
    assert (result["steps"]["count"], result["steps"]["slowest_rank"]) == (20, 1)
    assert result["ranks"][0]["collective_seconds"] > result["ranks"][1]["collective_seconds"] + 1
    assert [rank["checkpoints"] for rank in result["ranks"]] == [how == "fsdp2"] * 2


@pytest.mark.parametrize(
    ("framework", "saver"), [("trainer", "safetensors"), ("accelerate", "safetensors"), ("lightning", "torch.save")]
)
def test_frameworks_agree_on_steps_and_their_sleeping_loader_is_found(framework, saver):
    assert "steps=12" in trace(job("frameworks", framework)).stdout
    result = report()
    assert (result["steps"]["count"], result["verdict"]["cause"]) == (12, "loader.blocked")
    (timeline,) = timelines()
    assert saver in map(timeline.label_name, timeline.checkpoints.label)


def test_events_of_one_process():
    trace(python(textwrap.dedent("""
        import gc, pickle, time, torch, torch.distributed.checkpoint as dcp, safetensors.torch
        open("data", "wb").write(bytes(50_000))
        class Data:
            def __len__(self): return 4
            def __getitem__(self, index):
                with open("data", "rb", buffering=0) as file:
                    file.read(20_000), file.read(20_000)
                time.sleep(0.05)
                end = time.thread_time() + 0.02
                while time.thread_time() < end: pass
                return index
        generator, critic = (torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1) for _ in range(2))
        for _ in torch.utils.data.DataLoader(Data()):
            generator.step(), critic.step(), critic.step()
        state = {"weights": torch.ones(250_000)}
        pickle.dumps(state), gc.collect()
        torch.save(state, "a"), safetensors.torch.save_file(state, "b"), dcp.save(state, checkpoint_id="c")
        dcp.async_save(state, checkpoint_id="d").result()
    """)))  # fmt: skip
    (timeline,) = timelines()
    assert timeline.count == 4
    fetches = timeline.fetches
    assert fetches.rows["bytes"][1:].tolist() == [40_000] * 3
    assert fetches.rows["count"][1:].tolist() == [2] * 3
    assert fetches.cpu.min() >= 0.02
    assert fetches.blocked.min() >= 0.04
    assert [timeline.label_name(label) for label in timeline.checkpoints.label] == [
        "torch.save",
        "safetensors",
        "dcp.save",
        "dcp.async_save",
    ]
    assert timeline.checkpoints.rows["bytes"][0] >= 1_000_000
    assert timeline.anywhere(Kind.GC).seconds.max() > 0.005  # the full collection


def test_compiled_code_has_no_graph_breaks():
    trace(python(textwrap.dedent("""
        import time, torch, torch.distributed as dist, iostall
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        @torch.compile(backend="aot_eager", fullgraph=True)
        def forward(batch):
            batch = batch + 1
            dist.all_reduce(batch)
            return model(batch).sum()
        update = torch.compile(optimizer.step, backend="eager")
        for batch in torch.utils.data.DataLoader(torch.ones(6, 4)):
            forward(batch).backward()
            update()
        time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
    """)))  # fmt: skip
    assert report()["steps"]["count"] == 6


MARKED = textwrap.dedent("""
    import iostall, time
    def batches():
        for number in range(10):
            time.sleep(0.05)
            yield number
    for batch in iostall.iterate(batches()):
        with iostall.span("forward [b]"):
            print(batch)
        with iostall.span("checkpoint"):
            pass
        iostall.step()
""")


def test_marks_change_no_result_outside_run():
    assert untraced(python(MARKED)).split() == list(map(str, range(10)))


def test_marks_through_a_shell_script_in_an_environment_without_iostall():
    venv.create("other")
    Path("marked.py").write_text(
        MARKED + "import importlib.util as u; assert not any(map(u.find_spec, ['typer', 'numpy']))"
    )
    Path("job.sh").write_text("other/bin/python marked.py | cat\nexit 0\n")  # and no #! line
    Path("job.sh").chmod(0o755)
    assert "Traceback" not in trace(["./job.sh"]).stderr
    result = report()
    assert (result["steps"]["count"], result["steps"]["counted_by"]) == (10, "iostall.step")
    assert (result["verdict"]["cause"], result["verdict"]["storage"]) == ("loader.blocked", False)
    assert result["ranks"][0]["checkpoints"] == 10
    assert list(result["ranks"][0]["span_seconds"]) == ["forward [b]"]


def test_the_jobs_own_sitecustomize_and_path_are_kept():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'mine'")
    command = python("import sys, sitecustomize; print(sitecustomize.MARK, sys.path)")
    environment = {**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    plain = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment).stdout
    assert trace(command, env=environment).stdout == plain
    assert plain.startswith("mine")


def test_a_job_that_replaces_pythonpath_is_told_why_nothing_was_seen():
    trace(["env", "PYTHONPATH=", *python(MARKED)])
    result = report()
    assert (result["verdict"]["cause"], result["verdict"]["storage"]) == ("unknown", None)
    assert any("PYTHONPATH" in gap for gap in result["missing"])


def test_a_changed_pytorch_costs_one_warning():
    for name, text in {
        "__init__": "import torch.utils.data.dataloader, torch.utils.data._utils.fetch",
        "utils/data/dataloader": "class DataLoader: pass",
        "utils/data/_utils/fetch": "_MapDatasetFetcher = None",
    }.items():
        Path(f"torch/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        Path(f"torch/{name}.py").write_text(text)
    result = iostall(
        "run",
        "-o",
        "rec",
        "--",
        "sh",
        "-c",
        'for _ in 1 2 3; do "$0" -c "import torch; print(1)"; done',
        sys.executable,
    )
    assert (result.returncode, result.stdout) == (0, "1\n1\n1\n")
    assert len(warnings(result.stderr)) == 1
    assert any("_BaseDataLoaderIter" in gap for gap in report()["missing"])


def test_a_fault_in_the_tracer_costs_one_warning():
    code = (
        "import iostall, os, time\niostall.step()\nos.closerange(3, 100)\ntime.sleep(0.01)\nfor _ in "
        "iostall.iterate(range(5)): iostall.step()\nprint('done')"
    )
    result = iostall("run", "-o", "rec", "--", *python(code))
    assert (result.returncode, result.stdout, len(warnings(result.stderr))) == (0, "done\n", 1)


@pytest.mark.parametrize(
    ("kernel_wait_copy", "cause"),
    [((0.06, 0.01, 0), "healthy"), ((0.01, 0.04, 0), "loader.blocked"), ((0.02, 0, 0.03), "host.transfer")],
)
def test_a_wait_is_lost_only_while_the_gpu_idles(kernel_wait_copy, cause):
    trace(job("gpu_loop", *kernel_wait_copy))
    result = report()
    assert (result["verdict"]["cause"], result["run"]["gpus"]) == (cause, 1)
    if cause == "healthy":
        assert result["ranks"][0]["wait_seconds"] > 0.5 > result["ranks"][0]["gpu_idle_seconds"]
    if cause == "host.transfer":
        assert "pin_memory=True" in result["findings"][0]["remedy"]


def test_no_forked_child_frees_or_uses_a_cuda_event():
    assert trace(job("gpu_forks")).stdout.splitlines() == [
        "workers 0",
        "inside a span 0",
        "beside a thread's span 0",
        "preexec_fn 0",
        "after many steps 0",
        "events True",
    ]
    (timeline,) = timelines()
    assert (timeline.step_spans.on_device[-100:-1] >= 0).all()  # the parent is still timed


def test_demo():
    result = iostall("demo", "-o", "kept")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Verdict") == 2
    assert "95% interval" in result.stdout
    assert report("kept/before")["steps"]["count"] > 10


@pytest.mark.parametrize(
    ("source", "cause"),
    [("torch.utils.data.DataLoader(Slow())", "loader.blocked"), ("map(Slow().__getitem__, range(30))", "unknown")],
)
def test_a_slow_prefetching_thread_is_never_called_healthy(source, cause):
    code = f"""
import queue, threading, time, torch
class Slow:
    def __len__(self): return 30
    def __getitem__(self, index): return time.sleep(0.05) or index
optimizer, batches = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1), queue.Queue(2)
threading.Thread(target=lambda: [batches.put(batch) for batch in {source}]).start()
for _ in range(30):
    batches.get(), optimizer.step()
"""
    trace(python(code))
    verdict = report()["verdict"]
    assert verdict["cause"] == cause
    assert verdict["lost_fraction"] is None if cause == "unknown" else verdict["lost_fraction"] > 0.5
