"""A stateful property test: the source changes in every way while staged jobs read it.

    python staged_changes.py SOURCE BACKING EXAMPLES

The jobs read under SOURCE. The changes are made under BACKING, which is the same folder, or the server's side of it.
"""

import io
import itertools
import mmap
import os
import random
import shutil
import sys
import time
from pathlib import Path

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from iostall.stage import dataset

dataset.SMALL_BYTES = 50_000  # before anything imports it, so that a large file is quick to write

from iostall import Stage  # noqa: E402
from iostall.stage.job import Job  # noqa: E402

Job.start_filler = lambda _: None

SOURCE = Path(sys.argv[1])
BACKING = Path(sys.argv[2])
IS_REMOTE = SOURCE != BACKING
SIZES = {"small": 20_000, "large": 300_000}
LONG_AGO = 1_600_000_000
NUMBERS = itertools.count()
SEEN = {"hit_bytes": 0, "reads_across_a_change": 0}

names = st.sampled_from(sorted(SIZES))
paths = names.map(lambda name: f"current/{name}")


def new_content(size):
    return random.Random(next(NUMBERS)).randbytes(size)


class Handle:
    """An open file may keep the content that it opened, or follow its file as a plain one does. It may not do both."""

    def __init__(self, file, backing_path):
        self.file = file
        self.plain = os.open(backing_path, os.O_RDONLY)
        self.opened = backing_path.read_bytes()
        self.real_path = str(backing_path.resolve())
        self.behaviours = {"keeps", "follows"}

    def has_moved(self):
        return os.readlink(f"/proc/self/fd/{self.plain}") != self.real_path

    def check_read(self, start, length):
        self.file.raw.seek(start)
        data = self.file.raw.read(length)
        if data != self.opened[start : start + length]:
            self.behaviours.discard("keeps")
        if data != os.pread(self.plain, length, start):
            self.behaviours.discard("follows")
        assert self.behaviours, f"{self.file.name} gave {len(data)} bytes at {start} that it could not have given"

    def close(self):
        self.file.close()
        os.close(self.plain)


class ChangingSource(RuleBasedStateMachine):
    """`current` is a link to the folder `a` or `b`. All files start with the same sizes and the same time."""

    def __init__(self):
        super().__init__()
        self.name = f"source-{next(NUMBERS)}"
        self.backing = BACKING / self.name
        self.handles = []
        for folder in ("a", "b", "spare"):
            (self.backing / folder).mkdir(parents=True)
            for name, size in SIZES.items():
                self._create(self.backing / folder / name, size)
        (self.backing / "current").symlink_to("a")
        self._settle()
        self.stage = Stage(SOURCE / self.name, f"local-{self.name}")

    def teardown(self):
        self._end_job()
        shutil.rmtree(self.backing)
        shutil.rmtree(f"local-{self.name}")

    def _create(self, path, size):
        path.write_bytes(new_content(size))
        os.utime(path, (LONG_AGO, LONG_AGO))

    def _settle(self):
        """A local file's change time cannot be set back, so its tick must pass."""
        if not IS_REMOTE:
            time.sleep(0.025)

    def _end_job(self):
        while self.handles:
            self.handles.pop().close()
        SEEN["hit_bytes"] += self.stage._job.counts.totals()["hit_bytes"]
        self.stage.close()

    def _expect(self, path, read):
        if (self.backing / path).exists():
            is_right = read() == (self.backing / path).read_bytes()
            assert is_right
            return
        try:
            read()
        except FileNotFoundError:
            return
        raise AssertionError(f"{path} was deleted, but could be read")

    @rule()
    def start_a_later_job(self):
        self._end_job()
        self.stage = Stage(SOURCE / self.name, f"local-{self.name}")

    @rule(name=names, growth=st.sampled_from([0, 0, 1000]), settles=st.booleans())
    def replace(self, name, growth, settles):
        self._create(self.backing / "new", SIZES[name] + growth)
        os.replace(self.backing / "new", self.backing / "current" / name)
        if settles:
            self._settle()

    @rule(path=paths, length=st.sampled_from([10, 15_000, 400_000]), settles=st.booleans())
    def rewrite_in_place(self, path, length, settles):
        if IS_REMOTE:  # sshfs itself serves cached pages of a file that is rewritten under a new name
            for handle in [handle for handle in self.handles if handle.has_moved()]:
                self.handles.remove(handle)
                handle.close()
        if (self.backing / path).exists():
            with open(self.backing / path, "r+b") as file:
                file.write(new_content(length))
            if settles:
                os.utime(self.backing / path, (LONG_AGO, LONG_AGO + next(NUMBERS)))
                self._settle()

    @rule(path=paths)
    def delete(self, path):
        (self.backing / path).unlink(missing_ok=True)

    @rule()
    def swap_the_folder(self):
        folder = (self.backing / "current").resolve()
        folder.rename(self.backing / "aside")
        (self.backing / "spare").rename(folder)
        (self.backing / "aside").rename(self.backing / "spare")

    @rule()
    def point_the_link_elsewhere(self):
        (self.backing / "new").symlink_to("b" if os.readlink(self.backing / "current") == "a" else "a")
        os.replace(self.backing / "new", self.backing / "current")

    @rule(path=paths)
    def read_whole(self, path):
        def read():
            with self.stage.open(path) as file:
                return file.read()

        self._expect(path, read)

    @rule(path=paths)
    def read_by_map(self, path):
        def read():
            with self.stage.open(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                return mapped[:]

        self._expect(path, read)

    @rule(path=paths)
    def read_by_path(self, path):
        self._expect(path, lambda: Path(self.stage.path(path)).read_bytes())

    @rule(path=paths, length=st.sampled_from([0, 40_000]))
    def open_and_hold(self, path, length):
        if not (self.backing / path).exists():
            return
        handle = Handle(self.stage.open(path), self.backing / path)
        handle.check_read(0, length)
        is_plain = isinstance(handle.file.raw, io.FileIO) and "iostall" not in os.readlink(
            f"/proc/self/fd/{handle.file.fileno()}"
        )
        if is_plain and IS_REMOTE:  # sshfs itself mixes versions in a file that is held across a replacement
            handle.close()
        else:
            self.handles.append(handle)

    @initialize()
    def hold_a_partly_copied_file(self):
        self.open_and_hold("current/large", 40_000)

    @invariant()
    def read_what_the_held_files_have_copied(self):
        for handle in self.handles:
            handle.check_read(0, 100)

    @precondition(lambda self: self.handles)
    @rule(start=st.sampled_from([0, 10_000, 200_000]), length=st.sampled_from([100, 500_000]))
    def read_the_held_files(self, start, length):
        for handle in self.handles:
            handle.check_read(start, length)
            if len(handle.behaviours) == 1:
                SEEN["reads_across_a_change"] += 1


# Each kind of change once under a held file, since the generated runs need not draw them all.
for change in (
    lambda source: source.replace("large", 0, True),
    lambda source: source.rewrite_in_place("current/large", 400_000, True),
    lambda source: source.delete("current/large"),
    lambda source: source.swap_the_folder(),
    lambda source: source.point_the_link_elsewhere(),
):
    source = ChangingSource()
    source.hold_a_partly_copied_file()
    source.read_what_the_held_files_have_copied()
    change(source)
    source.read_the_held_files(0, 500_000)
    source.read_whole("current/large")
    source.teardown()

run_state_machine_as_test(
    ChangingSource,
    settings=settings(
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking takes minutes
        max_examples=int(sys.argv[3]),
        stateful_step_count=40,
        suppress_health_check=list(HealthCheck),
    ),
)
assert all(SEEN.values()), f"the cache was not put to the test: {SEEN}"
print(SEEN)
