"""The HTML report of 512 ranks over 24 hours: its size, what it costs, and whether one 2 s stall is still seen.

    python -m benchmarks.page [FOLDER]

The recording takes 8 GB. It is made in FOLDER and kept there, or else in a temporary folder. It needs Chromium.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cost import show
from benchmarks.table import missed
from tests.support.browsing import Tab, chromium
from tests.support.running import IOSTALL, python
from tests.support.synthetic_day import STALL_SECONDS, write_day

RANKS = 512
STEP_SECONDS = 2.0
STALLED_RANK = 317
# A fresh interpreter, because a child's peak memory starts from its parent's.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


def cost(*arguments):
    """CPU seconds and peak megabytes."""
    command = [*python(MEASURE), *IOSTALL, "report", *map(str, arguments)]
    return tuple(map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()))


def measure(recording, page):
    plain = cost(recording)
    with_page = cost(recording, "--html", page)
    beside = f"{plain[0]:.0f} s and {plain[1]:.0f} MB without it, ratio {with_page[0] / plain[0]:.2f}"
    show("`report --html`", f"{with_page[0]:.0f} s of CPU, {with_page[1]:.0f} MB", "2 GB", with_page[1] < 2000, beside)
    megabytes = page.stat().st_size / 1e6
    show("The page", f"{megabytes:.1f} MB", "15 MB", megabytes < 15)


def look_at(page):
    with chromium() as browser:
        start = time.perf_counter()
        tab = Tab(browser, page)
        show("Opened and drawn", f"{time.perf_counter() - start:.1f} s", "no error or request", not tab.faults)
        peaks = [tab.peak(lane) for lane in ("[data-lane]:has-text('Loader wait')", "[data-heat='0']")]
        seen = all(f"{STALL_SECONDS:g} s" in peak for peak in peaks) and str(STALLED_RANK) in peaks[1]
        seen &= 1 <= len(tab.spikes("[data-lane]:has-text('Loader wait')")) <= 3
        show("One stall in the day", peaks[1], "drawn, and named", seen)


def main():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        if not (folder / "day").exists():
            write_day(folder / "day", RANKS, STEP_SECONDS, STALLED_RANK)
        print("| | Measured | Beside | Target |\n|---|---|---|---|")
        measure(folder / "day", folder / "day.html")
        look_at(folder / "day.html")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
