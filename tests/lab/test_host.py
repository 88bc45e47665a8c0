"""The host sampler on a node of the lab."""

import ast
import sys


def test_nic_statistics_come_from_the_kernel(lab):
    code = "from iostall.collect.host.nics import *; print(dict(zip(read_names('eth0'), read_values('eth0'))))"
    assert ast.literal_eval(lab.nodes[0].run(sys.executable, "-c", code))["peer_ifindex"] > 0
