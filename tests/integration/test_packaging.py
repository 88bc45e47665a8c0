"""The command line as a shell meets it: help, completion, colours and pipes."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import typer.main
import webencodings

from iostall.cli.app import app
from iostall.system.memory_file import memory_file
from tests.support.running import IOSTALL, ROOT, RUN, iostall, python

STORED = ROOT / "tests/fixtures/format-1"
COMMANDS = {
    "help": ["--help"],
    "version": ["--version"],
    "report": ["report", STORED / "recording"],
    "compare": ["compare", STORED / "recording", STORED / "recording"],
    "handoff": ["handoff", STORED / "recording", "-o", "out.zip"],
    "plan": ["plan", "--nodes", 8, "--checkpoint-size", "1TB", "--interval", "1h", "--storage-bandwidth", "9GB/s"],
    "audit": ["audit", STORED / "audit.json"],
    "verify": ["checkpoint", "verify", STORED / "checkpoint", "--json"],
    "status": ["stage", "status", "--dir", "."],
    "watch": ["watch"],
}


@pytest.fixture(autouse=True)
def _plain_shell(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_help_lists_every_command_once_and_whole():
    text = iostall("--help").stdout
    root = typer.main.get_command(app)
    assert re.findall(r"^  ([a-z]+)  .*[^.]\.$", text, re.MULTILINE) == [one.name for one in root.commands.values()]
    assert all(option in text for parameter in root.params for option in parameter.opts)
    assert text in "".join(((bare := iostall()).stdout, bare.stderr))


@pytest.mark.parametrize(
    ("words", "expected"),
    [("c", ["checkpoint", "compare"]), ("checkpoint v", ["verify"]), ("report --ht", ["--html"]), ("report re", [])],
)
def test_bash_completes(words, expected):
    """Where nothing is offered, bash completes file names."""
    script = f"""
        eval "$(_IOSTALL_COMPLETE=source_bash iostall)"
        COMP_WORDS=(iostall {words}) COMP_CWORD={len(words.split())}
        function=$(complete -p iostall | sed -n 's/.*-o default -F \\(\\w*\\).*/\\1/p')
        $function iostall && echo "${{COMPREPLY[@]}}"
    """
    result = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True, timeout=60)
    assert sorted(result.stdout.split()) == expected


@pytest.mark.parametrize(("shell", "line"), [("zsh", "#compdef iostall"), ("fish", "complete --command iostall")])
def test_other_shells_get_a_script(shell, line):
    assert line in iostall(env={**os.environ, "_IOSTALL_COMPLETE": f"source_{shell}"}).stdout


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    with (
        subprocess.Popen([*IOSTALL, *arguments], stdout=theirs, env=os.environ | environment),
        open(ours, "rb") as file,
    ):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # a terminal ends with EIO
            while piece := file.read1():
                output += piece
    return output


def test_styles_reach_only_a_terminal_that_wants_them():
    report = COMMANDS["report"]
    assert b"\x1b[" in on_a_terminal(*report)
    for output in (on_a_terminal(*report, NO_COLOR="1").decode(), iostall(*report).stdout):
        assert "storage.latency" in output
        assert "\x1b" not in output


@pytest.mark.parametrize("name", COMMANDS)
def test_a_closed_pipe_ends_a_command_quietly(name, closed_pipe):
    command = [*IOSTALL, *map(str, COMMANDS[name])]
    result = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_closed_pipe_does_not_change_the_exit_code_of_a_job(closed_pipe):
    job = python("import iostall, sys; [iostall.step() for _ in range(20)]; sys.exit(7)")
    assert subprocess.run([*RUN, *job], stdout=closed_pipe, stderr=closed_pipe, timeout=60).returncode == 7


def test_memory_files_need_no_memfd_create_in_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in Conda's builds
    with open(memory_file("name"), "wb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:name")
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(OSError, match="Invalid argument"):
        memory_file("long" * 100)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the job would need tomli")
def test_a_job_in_another_environment_reads_a_policy(tmp_path):
    """As after `pipx install`: the job imports iostall from the installation of `run`, and has no dependency of it."""
    installed = tmp_path / "site-packages"
    for package in (ROOT / "src/iostall", Path(webencodings.__file__).parent):
        shutil.copytree(package, installed / package.name)
    venv.create(tmp_path / "bare")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/sample").write_text("content")
    (tmp_path / "policy.toml").write_text((STORED / "policy.toml").read_text(), "utf-16")
    launcher = f"import sys; sys.path.insert(0, {str(installed)!r}); from iostall.cli.main import main; main()"
    job = """if True:
        import iostall
        with iostall.Stage("data", local="cache", policy="policy.toml") as stage:
            print(stage.open("sample").read())
    """
    command = [sys.executable, "-c", launcher, "run", "-o", "rec", "--", "bare/bin/python", "-c", job]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "b'content'\n"), result.stderr
