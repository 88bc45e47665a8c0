"""The result of `iostall selftest` in the terminal."""

from collections import Counter

from rich.console import Console

from iostall.render.terminal import Rows, show_rows, text
from iostall.selftest.result import FAILED, PASSED, SKIPPED, Selftest
from iostall.units import format_duration, plural

_STYLES = {PASSED: "green", FAILED: "bold red", SKIPPED: "yellow"}
_PRODUCTS = {
    "python": "Python",
    "linux": "Linux",
    "torch": "PyTorch",
    "cuda": "CUDA",
    "nccl": "NCCL",
    "nvidia_driver": "NVIDIA driver",
    "deepspeed": "DeepSpeed",
    "transformer_engine": "TransformerEngine",
}


def show_selftest(console: Console, result: Selftest) -> None:
    gpus = ", ".join(f"{count} x {model}" for model, count in Counter(result.gpus).items())
    machine = f"{plural(result.ranks, 'rank')} on {plural(result.nodes, 'node')}"
    versions = [f"{_PRODUCTS.get(name, name)} {version}" for name, version in result.versions.items() if version]
    rows: Rows = [("Machine", text(f"{machine}; {gpus}" if gpus else machine)), ("Versions", text(", ".join(versions)))]
    if result.directory:
        rows.append(("DIR", text(result.directory)))
    show_rows(console, rows)

    console.print()
    name_width = max(len(check.name) for check in result.checks) + 2
    for check in result.checks:
        heading = text((check.status.ljust(len(SKIPPED) + 2), _STYLES[check.status]), check.name.ljust(name_width))
        detail = text((check.detail, "dim" if check.status == SKIPPED else ""))
        for number, line in enumerate(detail.wrap(console, max(20, console.width - len(heading)), overflow="fold")):
            line.rstrip()
            console.print(" " * len(heading) if number else heading, line, sep="")

    console.print()
    counts = [
        (f"{result.count(status)} {status}", _STYLES[status] if result.count(status) else "") for status in _STYLES
    ]
    console.print(text(counts[0], ", ", counts[1], ", ", counts[2], f" in {format_duration(result.seconds)}"))
