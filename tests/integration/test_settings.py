"""The example's configuration of the matrix, through the command line."""

from tests.support.running import ROOT, iostall
from tests.support.toml_settings import read


def test_the_example_is_the_default_and_its_commented_keys_are_real():
    example = (ROOT / "examples/matrix.toml").read_text()
    assert example == iostall("matrix", "--print-config").stdout
    lines = [
        line[2:] if line.startswith("# ") and line.split()[2:3] == ["="] else line for line in example.splitlines()
    ]
    config = read("\n".join(line for line in lines if not line.startswith("size =")))
    assert (config.gate.write_bytes_per_second, config.ramp.groups) == (20e9, (16, 32, 64))
