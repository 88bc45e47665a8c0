"""The writer slots, on a real Redis."""

import time

import pytest

from iostall.pacing.slots import ServerAwayError, Slot, connect
from tests.support.running import wait_for
from tests.support.simulated_agents import simulate


def test_many_agents_keep_the_limit_and_finish_one_checkpoint_after_another(redis_server):
    found = simulate(redis_server.url, jobs=4, nodes=16, limit=4, write_seconds=0.08, lease_seconds=1)
    assert found["most_writers"] <= 4
    assert max(first for first, _ in found["finished"].values()) < max(
        second for _, second in found["finished"].values()
    )


def test_a_dead_holders_slot_comes_back_and_a_restart_admits_no_stranger(redis_server):
    holder, other = (Slot(connect(redis_server.url), "target", name, 1, lease_seconds=3) for name in "ab")
    wait_for(lambda: holder.hold().granted)
    redis_server.stop()
    with pytest.raises(ServerAwayError):
        other.hold()
    redis_server.start()
    assert not other.hold().granted
    time.sleep(0.3)
    wait_for(lambda: holder.hold().granted or other.hold().granted)
    wait_for(lambda: other.hold().granted, 10)
    assert not holder.is_held
