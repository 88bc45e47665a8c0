"""Made-up /proc and /sys trees, stand-ins for vendors' programs, and recordings of what the sources read there."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np

from iostall.analysis.arrays import Intervals
from iostall.collect.host.reader import HostReader
from iostall.collect.host.sampler import HostSampler
from iostall.recorder.manifest import describe_run
from iostall.recording.reader import Part
from iostall.recording.writer import PartWriter
from iostall.signals.live import live_signals

PROC = Path("proc")
SYS = Path("sys")


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(text))


def install(monkeypatch, name, output):
    """Puts a program on the PATH that prints ``output``. Its arguments go to the file NAME.arguments."""
    folder = Path.cwd()
    here = shlex.quote(str(folder / name))
    script = f'#!/bin/sh\necho "$@" > {here}.arguments; cat {here}.output\n'
    write(folder, {f"{name}.output": output, f"bin/{name}": script})
    (folder / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")


def read(source):
    """Known values by column, for each thing by its name."""
    found = {}
    for key, values in source.read().items():
        about = source.describe(key)
        name = " ".join(str(about[label]) for label in ("name", "operation", "queue") if label in about)
        found[name] = {column: value for column, value in zip(source.columns, values, strict=True) if value is not None}
    return found


def reading_of(source):
    (reading,) = HostReader([source], late_seconds=60, deadline_seconds=60).read()
    return reading


class Recording:
    """Reads every source in each sample, and pretends that samples are a second apart."""

    def __init__(self, *sources):
        self._sources = sources
        manifest = describe_run([], {})
        self._time_ns = manifest["monotonic_ns"]
        self._origin = manifest["wall_ns"] / 1e9
        self._writer = PartWriter.create(Path("rec"), manifest)
        self._sampler = HostSampler(self._writer, sources, reader=self)

    def read(self):
        self._time_ns += 10**9
        return [replace(reading_of(source), time_ns=self._time_ns) for source in self._sources]

    def sample(self, folder=".", files=()):
        write(folder, dict(files))
        self._sampler.sample()
        return self

    def signals(self):
        self._sampler.close()
        self._writer.flush()
        return live_signals(Part(self._writer.path), self._origin)


def values(signals, name, /, **labels):
    """The values of the one signal with that name and at least those labels, or None."""
    found = [signal for signal in signals if signal.name == name and signal.labels.items() >= labels.items()]
    assert len(found) < 2, [signal.labels for signal in found]
    return [round(value, 9) for value in found[0].values.tolist()] if found else None


ALWAYS = Intervals(np.array([-1e9]), np.array([1e9]))
