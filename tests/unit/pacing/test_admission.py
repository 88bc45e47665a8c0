"""The admission loop, on a clock that only its own sleeps advance."""

import pytest

from iostall.pacing import admission, pacer
from iostall.pacing.admission import Admission, Proceed, Wait
from iostall.pacing.gaps import Gaps
from iostall.pacing.slots import Answer, ServerAwayError


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(admission, "time", clock)
    monkeypatch.setattr(pacer, "time", clock)
    return clock


def test_pieces_keep_to_the_rate_and_pay_for_extra_bytes(clock):
    gate = Admission(poll_seconds=0.05)
    gate.admit(100, lambda: Proceed(100))
    assert clock.now == pytest.approx(1)
    gate.book_extra(200)
    gate.admit(100, lambda: Proceed(100))
    assert clock.now == pytest.approx(4)


def test_time_spent_waiting_earns_no_burst(clock):
    Admission(poll_seconds=0.05).admit(100, lambda: Wait(1) if clock.now < 10 else Proceed(100))
    assert clock.now == pytest.approx(11, abs=0.01)


@pytest.mark.parametrize(("later_rate", "seconds"), [(2, 100), (100, 2)])
def test_a_waiting_piece_is_booked_again_only_at_a_much_higher_rate(clock, later_rate, seconds):
    Admission(poll_seconds=0.25).admit(100, lambda: Proceed(1 if clock.now < 1 else later_rate))
    assert clock.now == pytest.approx(seconds)


def test_a_piece_waits_for_a_gap_that_it_fits_into(clock):
    gaps = Gaps()
    for burst in range(-5, 1):  # one each second, the last just now
        gaps.saw_traffic(burst)
    Admission(poll_seconds=0.05).admit(1, lambda: Proceed(1e6, gaps))
    assert 0.003 <= clock.now < 0.004  # the margin after a burst


def test_a_silent_coordinator_is_left_alone_from_the_end_of_its_timeout(clock):
    class Slot:
        is_reachable = False

        def hold(self):
            if self.is_reachable:
                return Answer(True, 0)
            clock.sleep(2)
            raise ServerAwayError("timed out")

    gate = Admission(0.05, Slot())
    assert (gate.request_slot(), gate.outage) == (None, "timed out")
    gate.slot.is_reachable = True
    clock.sleep(1.9)
    assert (gate.request_slot(), gate.outage) == (None, "timed out")
    clock.sleep(0.2)
    assert (gate.request_slot(), gate.outage) == (Answer(True, 0), None)
