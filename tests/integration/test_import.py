"""`iostall import` as a command."""

import json
import re
from pathlib import Path

from tests.support import saved_outputs as saved
from tests.support.running import iostall


def test_the_command():
    Path("node\x1b[31m.log").write_text(saved.IOSTAT)
    result = iostall("import", "node\x1b[31m.log", "-o", "rec", "--timezone", "UTC", "--json")
    (file,) = json.loads(result.stdout)["files"]
    wanted = {"name": "disk_reads_per_second", "count": 2, "min": 100, "mean": 150, "max": 200}
    assert file["format"] == "iostat"
    assert any(wanted.items() <= one.items() and one["labels"]["device"] == "nvme0n1" for one in file["series"])
    result = iostall("import", "node\x1b[31m.log")
    assert re.search(r"disk_read_await_seconds +device=nvme0n1 medium=flash +2 +1 ms +1.5 ms +2 ms", result.stdout)
    assert "--timezone" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
    result = iostall("import", "absent")
    assert (result.returncode, result.stderr) == (2, "iostall: error: cannot read absent: No such file or directory\n")
