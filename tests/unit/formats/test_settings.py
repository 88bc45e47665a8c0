"""Quantities, the matrix's configuration and the policy, as people write them."""

import datetime
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iostall import units
from iostall.bench.config import PRESETS, Config, build_config
from iostall.errors import IostallError
from iostall.formats import settings
from iostall.pacing.policy import Fingerprint, Policy, Writes, read_policy
from tests.support.toml_settings import read

POLICY = Policy(
    expires=datetime.date(2027, 3, 1),
    writes=Writes(max_writers=4, continuous_bytes_per_second=1.5e9),
    fingerprint=Fingerprint(nodes=8, storage='a "b"\\:/c', checkpoint_bytes_per_node=1 << 30),
)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_size, "1.2TB", 1.2e12),
        (units.parse_size, " 1.5 TiB ", 1.5 * 2**40),
        (units.parse_size, "4096", 4096),
        (units.parse_size, "8Gbit", 1e9),
        (units.parse_rate, "20 GB/s", 20e9),
        (units.parse_rate, "100Gbit/s", 12.5e9),
        (units.parse_rate, "100Gbps", 12.5e9),
        (units.parse_share, "5 %", 0.05),
        (units.parse_share, "0.05", 0.05),
    ],
)
def test_quantities(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "readings"),
    [
        (units.parse_rate, "100G", "100GB/s .* 100Gbit/s"),
        (units.parse_rate, "20gb/s", "20GB/s .* 20Gbit/s"),
        (units.parse_size, "4K", "4KB .* 4KiB"),
        (units.parse_share, "5", "5% or 500%"),
    ],
)
def test_an_ambiguous_quantity_is_refused_with_both_readings(parse, text, readings):
    with pytest.raises(IostallError, match=f"ambiguous.*{readings}"):
        parse(text)


@given(st.integers(1, 1 << 50))
def test_sizes_are_spelled_exactly(size):
    assert units.parse_size(units.spell_size(size)) == size


@pytest.mark.parametrize("name", PRESETS)
def test_a_printed_configuration_reads_back(name):
    config = build_config([(name, PRESETS[name])])
    assert config != Config()
    assert read(settings.as_text(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(encoding, newline):
    text = newline.join(["# Größe", "[checkpoint]", 'size =\u00a0"1.2 TB"  '])
    assert read(text.encode(encoding)).checkpoint.total_bytes == 1.2e12


def test_comments_may_be_in_windows_1252():
    text = '# Größe\n[checkpoint]\nsize = "1.2 TB"  # geschätzt\n'
    assert read(text.encode("cp1252")).checkpoint.total_bytes == 1.2e12


@pytest.mark.parametrize("line", ['size =\u00a0"1.2 TB"', 'name = "Zürich"', 'name = "#2 in Zürich"', '"Größe" = 1'])
def test_anything_else_in_windows_1252_is_refused(line):
    with pytest.raises(IostallError, match=r"^m\.toml .*; save the file as UTF-8$"):
        read(f"[checkpoint]\n{line}\n".encode("cp1252"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[dataset]\nqueue_dept = 4", r"unknown key dataset.queue_dept; did you mean queue_depth"),
        ("interval = '1s'", r"belongs under \[checkpoint\]"),
        ("[checkpoint]\nsize = '1.2 parsec'", "checkpoint.size: '1.2 parsec' is not a size"),
        ("[checkpoint]\nsize = '1GB'\nsize_per_node = '1GB'", "both set"),
        ("[gate]\nmin_read_throughput = '20GB'", "gate.min_read_throughput: .* not a rate"),
        ("[gate]\ntraining_degradation = 5%", "needs quotes"),
        ("[run]\ntrial = '-1s'", "run.trial: .* negative"),
        ("[run]\nrounds = true", "run.rounds: true is not a whole number"),
        ("[run]\nphases = ['Z']", 'run.phases: "Z" is not one of'),
        ("[safety]\ntimeout = '1s'", "safety.timeout: 1s is less than 2s"),
    ],
)
def test_what_is_wrong_is_named(text, message):
    with pytest.raises(IostallError, match=f"m.toml.*{message}"):
        read(text)


def test_a_policy_reads_back_and_knows_when_it_is_stale():
    Path("policy.toml").write_text(settings.as_text(POLICY))
    policy, day = read_policy(Path("policy.toml")), datetime.date(2027, 3, 1)
    assert policy == POLICY
    assert policy.stale_reasons(Fingerprint(nodes=8, workers=4), day) == []
    assert policy.stale_reasons(replace(POLICY.fingerprint, nodes=16), day + datetime.timedelta(1)) == [
        "it expired on 2027-03-01",
        "nodes was 8 and is 16",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("iostall-policy", "other", "not a policy"),
        ("version = 1", "version = 2", "upgrade iostall"),
        ("max_writers = 4", "", "max_writers is missing"),
        ('stop_increase = "10%"', 'stop_increase = "1%"', "must lie between"),
    ],
)
def test_a_wrong_policy_is_refused(old, new, message):
    Path("policy.toml").write_text(settings.as_text(POLICY).replace(old, new))
    with pytest.raises(IostallError, match=message):
        read_policy(Path("policy.toml"))
