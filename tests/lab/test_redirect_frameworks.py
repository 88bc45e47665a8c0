"""`run --checkpoints` with the real frameworks and unmodified scripts, beside plain runs of the same scripts."""

import stat
import sys
from pathlib import Path

import pytest

import lab as lab_package
from tests.support import killing
from tests.support.killing import Case, kill_repeatedly
from tests.support.running import report
from tests.support.saving import Job, finish_all, hooked_pythons, plain_pythons, run_words, script_words, under_iostall

pytestmark = pytest.mark.usefixtures("own_agent")

SCRIPTS = {
    "torch": "torch_save",
    "safetensors": "safetensors_save",
    "dcp": "dcp_save",
    "dcp-async": "dcp_save --asynchronous",
    "trainer": "hf_trainer --best",
    "trainer-one": "hf_trainer --keep 1",
    "accelerate": "accelerate_state --keep 1",
    "lightning": "lightning_fit",
    "lightning-link": "lightning_fit --link",
    "deepspeed": "deepspeed_zero",
}
STEPS = 6
VARYING = (".metadata", "trainer_state.json")  # these hold a random id, or times


@pytest.fixture(scope="module")
def python():
    if reason := lab_package.unavailable():
        pytest.skip(reason)
    with plain_pythons(SCRIPTS.values()) as words:
        yield words


def described(folder):
    found = {}
    for path in folder.rglob("*"):
        mode = path.lstat().st_mode
        content = None
        if stat.S_ISLNK(mode):
            content = path.readlink()
        elif stat.S_ISREG(mode) and path.name not in VARYING:
            content = hash(path.read_bytes())
        found[str(path.relative_to(folder))] = (stat.filemode(mode), content)
    return found


@pytest.mark.parametrize("nodes", [1, 2])
def test_shared_storage_ends_as_after_a_plain_run_and_resumes_without_iostall(make_lab, disk_path, python, nodes):
    lab = make_lab(nodes, rate="40mbit")
    plain = [python] * nodes

    def train(pythons, folder, steps):
        jobs = {}
        for name, script in SCRIPTS.items():
            jobs[name] = Job(lab, pythons, script_words(script, folder / name, "--steps", steps)).finish()
        return jobs

    uninterrupted = train(plain, disk_path / "uninterrupted", STEPS + 2)
    train(plain, lab.shared, STEPS)
    expected = described(lab.export)
    for name in SCRIPTS:
        (lab.export / name).rename(lab.folder / name)  # checkpoints hold their own path, so both runs have the same

    with under_iostall(lab, SCRIPTS.values(), disk_path, *(lab.shared / name for name in SCRIPTS)) as servers:
        redirected = train([server.python for server in servers], lab.shared, STEPS)
        finish_all(servers)
    assert described(lab.export) == expected
    summary = report(disk_path / "rec")["checkpoints"]
    durable = [Path(path) for save in summary["saves"] if save["outcome"] == "durable" for path in save["paths"]]
    assert {path.relative_to(lab.shared).parts[0] for path in durable} == set(SCRIPTS)
    assert {Path(direct["path"]).name for direct in summary["direct"]} <= {"train.log"}

    for name, resumed in train(plain, lab.shared, 2).items():
        assert redirected[name].checksums() | resumed.checksums() == uninterrupted[name].checksums(), name
        assert list(resumed.checksums()) == [STEPS + 1, STEPS + 2], name
        for rank in range(nodes):
            for step, checksum in redirected[name].checksums("best", rank).items():
                assert checksum == uninterrupted[name].checksums()[step], name


def test_a_plain_resume_after_a_kill_finds_a_whole_checkpoint(python):
    victims = {
        Case("torch_save"): [killing.NODE, killing.ALLOCATION, killing.AGENT],
        Case("hf_trainer --keep 1", nodes=2): [killing.JOB, killing.NODE, killing.NODE],
    }
    with hooked_pythons([case.script for case in victims]) as hooked:
        kills = [kill for case in victims for kill in kill_repeatedly(case, victims[case], 1, python, hooked)]
    assert [kill.faults for kill in kills] == [[]] * 6


def test_the_first_background_save_into_a_new_folder_is_one_save_on_all_nodes(lab, disk_path):
    code = """
import sys, time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
class Writer(dcp.FileSystemWriter):
    def reset(self, *arguments):
        time.sleep(0 if dist.get_rank() else 1)  # rank 0's thread begins only after the next step
        super().reset(*arguments)
dist.init_process_group("gloo")
weights = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weights])
group = dist.new_group()
optimizer.step()
state = {"a": weights.detach(), "b": torch.zeros(4)}
saving = dcp.async_save(state, checkpoint_id=sys.argv[1], storage_writer=Writer(sys.argv[1]), process_group=group)
time.sleep(0.5)
optimizer.step()
saving.result()
optimizer.step()
dist.barrier()
time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
"""
    pythons = [[*run_words(node, disk_path, lab.shared / "out"), sys.executable] for node in lab.nodes]
    Job(lab, pythons, ["-c", code, lab.shared / "out/step-1"]).finish()
    assert {save["step"] for save in report(disk_path / "rec")["checkpoints"]["saves"]} == {1}
    assert (lab.export / "out/step-1/.metadata").exists()
