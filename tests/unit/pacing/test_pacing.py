"""The governor, the gaps and the writer slots that need no server."""

import itertools

import pytest

from iostall.pacing.gaps import Gaps
from iostall.pacing.governor import Governor, Step
from iostall.pacing.policy import Policy


def governor_with_baseline(collective=0.04, policy=True):
    governor = Governor(Policy() if policy else None)
    for _ in range(100):
        governor.observe(Step(0.14, collective, 0), False)
    return governor


def after_windows(governor, *steps):
    states = []
    for step in steps:
        for _ in range(20):
            governor.observe(step, True)
        states.append(governor.state)
    return states


CALM, SLOW, SLOWER = Step(0.14, 0.04, 0), Step(0.143, 0.043, 0), Step(0.16, 0.06, 0)


def test_one_noisy_window_changes_nothing():
    governor = governor_with_baseline()
    assert set(after_windows(governor, CALM, SLOWER, CALM, SLOWER, CALM)) == {"normal"}
    assert governor.scale == 1


def test_three_violations_stop_and_the_way_back_is_slower():
    governor = governor_with_baseline()
    assert after_windows(governor, SLOWER, SLOWER, SLOWER) == ["normal", "warning", "stop"]
    assert (governor.scale, governor.reason) == (0, "the collectives' p95 is 50% over its baseline")
    assert after_windows(governor, *[CALM] * 6) == ["stop", "stop", "warning", "warning", "warning", "normal"]


def test_a_small_rise_only_paces():
    governor = governor_with_baseline()
    assert after_windows(governor, *[SLOW] * 4) == ["normal", "warning", "warning", "warning"]
    assert 0 < governor.scale < 0.5


def test_steps_stand_in_for_collectives_that_are_not_seen():
    assert after_windows(governor_with_baseline(None), *[Step(0.16, None, 0)] * 3)[-1] == "stop"


def test_a_starving_loader_stops_the_flush():
    governor = governor_with_baseline()
    assert after_windows(governor, *[Step(0.16, 0.04, 0.02)] * 2) == ["normal", "stop"]
    assert "loader" in governor.reason


def test_a_stale_policy_halves_the_rate_and_an_unknown_rate_grows():
    stale, learning = governor_with_baseline(), governor_with_baseline(policy=False)
    stale.stale_reasons = ["nodes was 2 and is 4"]
    assert (after_windows(stale, CALM), stale.scale) == (["requalify"], 0.5)
    after_windows(learning, *[CALM] * 4)
    assert learning.scale > 2


def learned(pattern_ms, steps=20):
    """The pattern's lengths are busy and quiet by turns. Returns the time at which the last gap would end."""
    gaps, now = Gaps(), 0
    for length, busy in zip(pattern_ms * steps, itertools.cycle([True, False])):
        for tick in range(length * busy):
            gaps.saw_traffic((now + tick) / 1000)
        now += length
    return gaps, now / 1000


def test_a_gap_is_used_until_shortly_before_its_end():
    gaps, end = learned([40, 100])
    assert gaps.room_seconds(end - 0.05) == pytest.approx(0.047, abs=0.002)
    assert gaps.room_seconds(end - 0.002) == gaps.room_seconds(end - 0.1) == 0
    assert gaps.usable_share(end) == pytest.approx(95 / 140, abs=0.02)
    assert gaps.usable_share(end + 1) == 0


def test_a_gap_counts_as_long_only_once_it_has_outlasted_the_short_ones():
    gaps, end = learned([10, 15, 10, 15, 10, 100])
    assert gaps.room_seconds(end - 0.095) < 0.01
    assert gaps.room_seconds(end - 0.08) > 0.07


def test_traffic_without_pause_has_no_gaps():
    gaps, end = learned([40, 2])
    assert gaps.usable_share(end) == 0
