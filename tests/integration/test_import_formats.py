"""Importing what the tools on this machine print."""

import shutil
import subprocess

import pytest

from tests.support.importing import imported, mean


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("iostat -xt", "cpu_busy_fraction"),
        ("iostat -h", "cpu_busy_fraction"),
        ("iostat -xt -o JSON", "cpu_busy_fraction"),
        ("vmstat -t -w", "cpu_busy_fraction"),
        ("fio --name=a --filename=data --size=1M --output-format=json+", "fio_clat_p99_seconds"),
        ("fio --name=a --filename=data --size=1M", "fio_clat_p99_seconds"),
    ],
)
def test_the_installed_tools(command, name):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    output = subprocess.run(command.split(), capture_output=True, check=True).stdout
    assert 0 <= mean(imported(output, date_order="mdy"), name) <= 1
