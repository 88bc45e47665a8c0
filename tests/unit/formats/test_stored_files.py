"""The readers of stored files. Add to the fixtures, but never change them to make a test pass."""

import datetime

import pytest

from iostall.audit.saved import read_saved
from iostall.bench.config import build_config
from iostall.formats.settings import read_file
from iostall.pacing.policy import read_policy
from tests.support.importing import recorded
from tests.support.running import ROOT

STORED = ROOT / "tests/fixtures/format-1"


def test_the_import():
    assert recorded("disk_reads_per_second", STORED / "imported") == [{(0, 2): 100, (2, 4): 200}]


def test_the_policy():
    policy = read_policy(STORED / "policy.toml")
    writes, governor, fingerprint = policy.writes, policy.governor, policy.fingerprint
    assert (policy.expires, policy.unmeasured) == (datetime.date(2027, 3, 25), None)
    assert (policy.overlaps.reads, policy.overlaps.writes) == (False, True)
    assert (writes.max_writers, writes.continuous_bytes_per_second, writes.free_bytes_per_second) == (4, 73.8e6, 4e8)
    assert (writes.recovery_objective_seconds, governor.step_p95_seconds) == (900, pytest.approx(0.100106))
    assert (fingerprint.links, fingerprint.checkpoint_bytes_per_node) == (("eth0 1 GB/s",), 1e9)


def test_the_matrix_configuration():
    config = build_config([("stored", read_file(STORED / "matrix.toml"))])
    assert (config.run.trial_seconds, config.gate.training_degradation) == (7, 0.03)
    assert (config.checkpoint.total_bytes, config.checkpoint.interval_seconds) == (1.2e12, 600)
    assert dict(config.dataset.file_sizes) == {64 << 10: 9, 4 << 20: 1}


def test_the_audit():
    (host,) = read_saved(STORED / "audit.json").hosts
    assert (host.name, host.mounts[0].fstype, host.mounts[0].options["nconnect"]) == ("node01", "nfs4", "16")
    assert (host.interfaces[0].name, host.interfaces[0].mtu_bytes) == ("bond0", 9000)
