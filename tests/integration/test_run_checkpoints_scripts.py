"""What ordinary scripts do around their saves must work under `run --checkpoints` as it does in a plain run."""

import os
import re
import signal
import stat
import struct
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.integration.test_run_checkpoints import OUT, assert_tidy, files, run, script, start, stopped_agent, whole
from tests.support.running import outcome, python, report, wait_for

pytestmark = pytest.mark.usefixtures("own_agent")


@pytest.fixture(autouse=True)
def _folder(_clean_environment):
    OUT.mkdir(parents=True)


def run_without_flush(code):
    """The agent stands still until the script has ended, so only the job itself can change shared storage."""
    with stopped_agent():
        process = start(script(f"import atexit; atexit.register(pause)\n{textwrap.dedent(code)}"))
        wait_for(Path("paused").exists)
    Path("paused").unlink()
    result = outcome(process)
    assert result.returncode == 0, result.stderr


def test_programs_find_pending_files_however_they_are_named():
    code = """
        import subprocess
        def check(name, command, **settings):
            save(f"shared/out/{name}", name)
            step()
            subprocess.run(command, shell=isinstance(command, str), check=True, **settings)
        check("epoch=1-step=20.ckpt", ["cp", "shared/out/epoch=1-step=20.ckpt", "a"])
        check("epoch=2.ckpt", "cp shared/out/epoch=2.ckpt b; true")
        check("my model.pt", "cp 'shared/out/my model.pt' c")
        check("d.pt", ["cp", "out/d.pt", "../d"], cwd="shared")
        check("e.pt", ["tar", "cf", "e.tar", "shared"])
        assert b"shared/out/e.pt" in pathlib.Path("e.tar").read_bytes()
        assert os.path.exists("b")"""
    run_without_flush(code)


def test_a_shell_removes_the_old_checkpoint_only_after_the_new_one_has_arrived():
    (OUT / "step-1").mkdir()
    code = """
        save_folder(2)
        os.system("rm -r shared/out/step-1")
        assert posix.listdir("shared/out") == ["step-2"]"""
    run_without_flush(code)


def test_a_program_may_write_its_output_after_the_job_has_closed_the_file():
    code = """
        import subprocess
        save_folder(1)
        with open("shared/out/eval.txt", "w") as log:
            child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        step()
        await_shared("step-1")
        child.communicate(b"score")
        """
    run(script(code))
    assert files() == {**whole(1), "eval.txt": "score"}


def test_other_links_and_descriptors_lead_to_pending_files():
    os.symlink("shared", "scratch")
    os.symlink(OUT.absolute(), "runs")
    os.symlink("loop", "loop")
    code = """
        save("runs/step-1/model.pt", "model 1")
        assert not posix.listdir("shared/out")
        assert os.listdir("runs") == os.listdir("scratch/out") == ["step-1"]
        os.symlink("scratch/out/step-1/model.pt", "best.pt")
        assert open("best.pt").read() == "model 1"
        os.remove("best.pt")
        assert not os.path.exists("loop/a")
        folder = os.open("shared/out/step-1", os.O_RDONLY)
        os.fsync(folder)
        assert not posix.listdir("shared/out")
        with open("optimizer.pt", "w", opener=lambda name, flags: os.open(name, flags, dir_fd=folder)) as file:
            file.write("optimizer 1")"""
    run_without_flush(code)
    assert files() == whole(1)


def test_the_job_may_remove_or_rename_the_folder_above():
    (OUT / "step-1").mkdir()
    (OUT / "step-1/model.pt").touch()
    code = """
        shutil.rmtree("shared")
        os.makedirs("shared/out")
        save_folder(2)
        os.rename("shared", "finished")"""
    run_without_flush(code)
    assert files(Path("finished/out")) == whole(2)
    assert not os.path.exists("shared")


def test_the_hub_finds_what_it_uploads_in_rust():
    (OUT / "model.safetensors").write_text("old")
    code = """
        from huggingface_hub import CommitOperationAdd
        save("shared/out/model.safetensors", "newer")
        CommitOperationAdd("model.safetensors", "shared/out/model.safetensors")
        assert posix.stat("shared/out/model.safetensors").st_size == 5"""
    run_without_flush(code)


def test_folders_without_a_file_of_pytorch_outlive_a_kill():
    code = """
        os.mkdir("shared/out/step-1")
        pathlib.Path("shared/out/step-1/state.pkl").write_bytes(b"state")
        step()
        await_shared("step-1")
        save("shared/out/epoch_1/samples.txt", "samples")
        step()
        die()
        """
    run(script(code), code=-9)
    assert files() == {"step-1/state.pkl": "state", "epoch_1/samples.txt": "samples"}
    assert_tidy()


def test_results_that_are_not_durable_fail_the_run():
    code = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        save("shared/out/epoch_1/scores.json", "[1]")
        pause()
        """
    with stopped_agent():
        process = start(script(code), "--checkpoints-grace", "0.2s")
        wait_for(Path("paused").exists)
        process.send_signal(signal.SIGTERM)
        result = outcome(process)
    assert result.returncode == 1
    assert "scores.json is not durable" in result.stderr


def test_a_text_file_that_stays_open_does_not_hold_back_the_checkpoint():
    code = """
        sys.modules["_iostall.checkpoint.hooks.open_files"].LOG_SECONDS = 0
        import threading
        save_folder(1)
        logs = []
        thread = threading.Thread(target=lambda: logs.append(open("shared/out/history.txt", "w")))
        thread.start()
        thread.join()
        step()
        time.sleep(1.1)  # a save in which another thread has a part ends only after a second
        step()
        await_shared("step-1")
        logs[0].write("loss")
        logs[0].close()
        save_folder(2)
        predictions = open("shared/out/predictions.txt", "w", buffering=1)
        print("cat", file=predictions)
        die()
        """
    run(script(code), code=-9)
    assert files() == {**whole(1), **whole(2), "history.txt": "loss", "predictions.txt": "cat\n"}


def test_a_planned_exit_keeps_the_file_that_it_closes():
    run(script("save_folder(1)\nwith open('shared/out/done.json', 'w') as file:\n    file.write('1')\n    sys.exit(0)"))
    assert files() == {**whole(1), "done.json": "1"}


def test_a_first_save_that_may_be_whole_outlasts_the_next_run():
    result = run(script("save_folder(1); 1 / 0"), code=1)
    found = re.search(r"lies in (\S+) on \S+ for a week", result.stderr)
    run(python("pass"))
    assert files(Path(found[1])) == whole(1)


def test_files_are_no_more_readable_than_in_a_plain_run():
    entries = [(0x01, 7), (0x04, 5), (0x20, 0)]  # the owner, the group, and others
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry, -1) for entry in entries)
    try:
        os.setxattr(OUT, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("the file system has no ACLs")
    process = start(script("os.umask(0o022); save_folder(1); step(); await_shared('step-1'); pause()"))
    wait_for(Path("paused").exists)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in Path("shared").glob(".iostall-*")]
    Path("paused").unlink()
    assert outcome(process).returncode == 0
    assert modes == [0o700]
    assert stat.S_IMODE((OUT / "step-1/model.pt").stat().st_mode) == 0o640


def test_writers_that_use_descriptors_outlast_a_full_disk():
    code = """
        import numpy, resource, tempfile
        from PIL import Image
        # The limit on a file's size stands for a full local disk. It is lifted as the file moves to shared storage.
        blob_type = sys.modules["_iostall.checkpoint.hooks.open_files"].OpenBlob
        move = blob_type.move_after_failure
        def limit(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        blob_type.move_after_failure = lambda *args: (limit(resource.RLIM_INFINITY), move(*args))
        data = numpy.arange(1 << 18)
        noise = Image.fromarray(numpy.random.default_rng(0).integers(256, size=(1024, 1024), dtype="u1"))
        noise.save("plain.jpg")
        def write(file):
            with file:
                file.write(data.tobytes())
        writers = [
            lambda folder: numpy.save(f"{folder}/a.npy", data),
            lambda folder: noise.save(f"{folder}/a.jpg"),
            lambda folder: write(os.fdopen(os.open(f"{folder}/a", os.O_WRONLY | os.O_CREAT), "wb")),
            lambda folder: write(tempfile.NamedTemporaryFile(dir=folder, delete=False)),
        ]
        for number, writer in enumerate(writers):
            os.mkdir(f"shared/out/step-{number}")
            limit(1 << 18)
            writer(f"shared/out/step-{number}")
            step()
        assert (numpy.load("shared/out/step-0/a.npy") == data).all()"""
    run(script(code))
    sizes = [path.stat().st_size for path in sorted(OUT.glob("*/*"))]
    assert sizes == [(2 << 20) + 128, os.path.getsize("plain.jpg"), 2 << 20, 2 << 20]


def test_temporary_files_do_not_show_half_a_checkpoint():
    code = """
        import tempfile
        os.mkdir("shared/out/step-1")
        descriptor, name = tempfile.mkstemp(dir="shared/out/step-1")
        with open(descriptor, "w") as file:
            file.write("model 1")
        os.replace(name, "shared/out/step-1/model.pt")
        with tempfile.NamedTemporaryFile("w", dir="shared/out/step-1", delete=False) as file:
            file.write("optimizer 1")
            file.flush()
            os.replace(file.name, "shared/out/step-1/optimizer.pt")
        with tempfile.NamedTemporaryFile(dir="shared/out/step-1") as file:
            file.write(b"scratch")
            file.seek(0)
            assert file.read() == b"scratch"
        open("shared/out/step-1/sample.png", "w+b").close()  # as Pillow does
        os.remove("shared/out/step-1/sample.png")
        assert not posix.listdir("shared/out")"""
    run_without_flush(code)
    assert files() == whole(1)


def test_another_writer_may_be_given_the_name_of_an_open_temporary_file():
    code = """
        import subprocess, tempfile
        in_python = [sys.executable, "-c", "import sys; open(sys.argv[1], 'w+').write('text')"]
        for number, command in enumerate([["sh", "-c", 'printf text > "$0"'], in_python]):
            os.mkdir(f"shared/out/step-{number}")
            with tempfile.NamedTemporaryFile(dir=f"shared/out/step-{number}", delete=False) as file:
                subprocess.run([*command, file.name], check=True)
            os.replace(file.name, f"shared/out/step-{number}/model.pt")
            step()"""
    run(script(code))
    assert files() == {"step-0/model.pt": "text", "step-1/model.pt": "text"}


def test_listing_by_descriptor_and_moving_an_old_checkpoint_out():
    (OUT / "step-1").mkdir()
    (OUT / "step-1/model.pt").write_text("old")
    code = """
        save_folder(2)
        folder = os.open("shared/out", os.O_RDONLY)
        assert sorted(os.listdir(folder)) == ["step-1", "step-2"]
        assert {(entry.path, entry.is_dir()) for entry in os.scandir(folder)} == {("step-1", True), ("step-2", True)}
        walked = {top: sorted(names) for top, _, names, _ in os.fwalk("shared/out")}
        assert walked["shared/out/step-2"] == ["model.pt", "optimizer.pt"]
        assert posix.listdir("shared/out") == ["step-1"]
        shutil.move("shared/out/step-1", "shared/archive")
        assert posix.listdir("shared/out") == ["step-2"]"""
    run_without_flush(code)
    assert files(Path("shared/archive")) == {"model.pt": "old"}
    assert files() == whole(2)


def test_the_parts_of_pytorch_that_write_in_c():
    code = """
        import torch, torch.package
        os.mkdir("shared/out/step-1")
        with torch.package.PackageExporter("shared/out/step-1/package.pt") as exporter:
            exporter.save_text("notes", "a", "text")
        os.mkdir("shared/out/step-2")
        shutil.copy("shared/out/step-1/package.pt", "shared/out/step-2")
        assert torch.package.PackageImporter("shared/out/step-2/package.pt").load_text("notes", "a") == "text"
        with torch.profiler.profile() as profile:
            torch.ones(1)
        os.mkdir("shared/out/step-3")
        profile.export_chrome_trace("shared/out/step-3/trace.json")
        assert "traceEvents" in open("shared/out/step-3/trace.json").read()

        os.mkdir("shared/out/step-4")
        with open("shared/out/step-4/legacy.pt", "wb") as file:
            assert not torch.serialization._should_read_directly(file)
            torch.save(torch.ones(3), file, _use_new_zipfile_serialization=False)
        assert torch.load("shared/out/step-4/legacy.pt").sum() == 3"""
    run(script(code))


@pytest.fixture
def mount_point():
    path = os.path.abspath("project/checkpoints")
    os.makedirs(path)
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def test_accelerate_on_a_mount_point_and_the_failures_of_torch_save(mount_point):
    (OUT / "ckpt.pt").write_text("old")
    code = """
        import accelerate, resource, torch
        settings = accelerate.utils.ProjectConfiguration("project", automatic_checkpoint_naming=True, total_limit=1)
        accelerator = accelerate.Accelerator(cpu=True, project_config=settings)
        accelerator.prepare(torch.nn.Linear(2, 2))
        for number in range(3):
            accelerator.save_state()
            step()
            assert number == 2 or posix.listdir("project/checkpoints") == [f"checkpoint_{number}"]

        class OnBrokenDevice:
            def __reduce__(self):
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
        try:
            torch.save(OnBrokenDevice(), "shared/out/ckpt.pt")
        except RuntimeError:
            assert posix.stat("shared/out/ckpt.pt").st_size == 3
        step()

        class WithFullDisk:
            limits = [1 << 18, resource.RLIM_INFINITY]
            def __reduce__(self):
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.limits.pop(0), resource.RLIM_INFINITY))
                return int, ()
        torch.save([WithFullDisk(), torch.zeros(1 << 18)], "shared/out/large.pt")
        """
    run(script(code), "--checkpoints", mount_point)
    assert os.listdir(mount_point) == ["checkpoint_2"]
    assert (OUT / "ckpt.pt").read_text() == "old"
    assert (OUT / "large.pt").stat().st_size > 1 << 20
    assert [Path(save["paths"][0]).name for save in report()["checkpoints"]["saves"]] == ["checkpoint_2"]


def test_a_save_into_an_old_folder_asks_about_it_once_and_still_sees_changes():
    (OUT / "step-1").mkdir()
    (OUT / "step-1/model.pt").write_text("old")
    (OUT / "step-1/model.pt").chmod(0o600)
    (OUT / "plots").mkdir()
    code = """
        import accelerate.accelerator
        asked = []
        def counting(original):
            return lambda path, **options: (asked.append(os.path.basename(path)), original(path, **options))[1]

        def work():
            posix.lstat = counting(posix.lstat)
            for _ in range(3):
                save_folder(1)
            assert asked.count("step-1") == 1, asked
            os.makedirs("shared/out/plots", exist_ok=True)
            os.chmod("shared/out/plots", 0o700)
            assert os.stat("shared/out/plots").st_mode & 0o777 == 0o700
            os.makedirs("shared/out/plots", exist_ok=True)
            os.system("rmdir shared/out/plots")
            assert not os.path.isdir("shared/out/plots")
        accelerate.accelerator.Accelerator().save_state(work)"""
    Path("accelerate").mkdir()
    Path("accelerate/__init__.py").touch()
    Path("accelerate/accelerator.py").write_text(
        "import types\n"
        "class Accelerator:\n"
        "    project_configuration = types.SimpleNamespace(automatic_checkpoint_naming=False)\n"
        "    def save_state(self, work): work()\n"
    )
    result = run(script(code))
    assert files() == whole(1)
    assert stat.S_IMODE((OUT / "step-1/model.pt").stat().st_mode) == 0o600
    assert "warning" not in result.stderr
