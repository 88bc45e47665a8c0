"""`iostall audit` as a command, on the example."""

import re

import pytest

from iostall.errors import IostallError
from tests.support.auditing import invoke, switch
from tests.support.running import iostall


def test_the_command():
    result = iostall("audit", *switch("eos-faulty", "PXE server", "PXE [bold]\x07server"))
    assert (result.returncode, result.stderr) == (1, "")
    assert re.search(r'Ethernet33/1 \("PXE \[bold\]\\x07server"\)[\s\S]*Unchecked[\s\S]*fail: 2 errors', result.stdout)
    for arguments in (["--switch", "absent"], ["--path", "absent"], ["--ping"], ["--vlan", "7"]):
        with pytest.raises(IostallError, match=arguments[0].lstrip("-").replace("switch", "absent")):
            invoke(*arguments)
