"""AMD GPUs, from `amd-smi` or the older `rocm-smi`. Each takes a good part of a second to start."""

from pathlib import Path

from iostall.collect.host.source import AbsentError, Source, UnavailableError, Values
from iostall.errors import FormatError
from iostall.formats import amd_smi
from iostall.system import commands

_COMMANDS = {
    "amd-smi": "metric --usage --mem-usage --clock --temperature --power --json",
    "rocm-smi": "--showuse --showmemuse --showmeminfo vram --showclocks --showtemp --showpower --json",
}


class AmdGpus(Source):
    table = "amd_gpus"
    columns = amd_smi.COLUMNS
    gauges = columns
    period_seconds = 10.0

    def __init__(self, sys: Path) -> None:
        self._driver = sys / "module/amdgpu"
        self._programs = list(_COMMANDS)

    def read(self) -> dict[str, Values]:
        if not self._driver.exists():
            raise AbsentError("no AMD GPU driver")
        problem: Exception = UnavailableError("neither amd-smi nor rocm-smi is installed")
        for name in self._programs:
            if program := commands.find(name):
                try:
                    gpus = amd_smi.parse(commands.output_of(program, *_COMMANDS[name].split()))
                except FormatError as error:
                    problem = FormatError(f"{name}: {error}")
                else:
                    # Try the program that worked first from now on.
                    self._programs = [name, *(other for other in _COMMANDS if other != name)]
                    return gpus
        raise problem

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}
