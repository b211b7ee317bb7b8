"""The harness, on a clock that the runners advance."""

import gc
import itertools

import numpy as np
import pytest

from sparsegate.engines import timing

INPUTS = np.arange(40, dtype=np.float32).reshape(20, 2)


class Clock:
    def __init__(self):
        self.now, self.calls = 0, []

    def runner(self, name, microseconds):
        def run(features):
            self.calls.append((name, features))
            self.now += 1000 * microseconds(self)

        return run


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter_ns", lambda: clock.now)
    return clock


def test_percentiles_leave_out_the_first_call_and_each_turns_cold_start(clock):
    def cold_after_a_switch(clock):
        if len(clock.calls) == 1:
            return 5_000_000
        return 10 if clock.calls[-2][0] == "cached" else 900

    pattern = itertools.cycle([100] * 49 + [700])
    runners = {
        "cached": clock.runner("cached", cold_after_a_switch),
        "tail": clock.runner("tail", lambda _: next(pattern)),
    }
    found = timing.measure(runners, INPUTS, 1, 0.5)
    assert (found["cached"].p50, found["cached"].p99, found["cached"].spread) == (10, 10, 0)
    assert (found["tail"].p50, found["tail"].p95, found["tail"].p99) == (100, 100, 700)


def test_runners_take_turns_so_that_a_slow_spell_hits_both(clock):
    def slow_later(clock):
        return 100 if clock.now < 0.3e9 else 200

    found = timing.measure({name: clock.runner(name, slow_later) for name in "ab"}, INPUTS, 1, 1)
    assert found["a"].p95 == found["b"].p95 == 200
    assert found["a"].best == found["b"].best == 100
    assert found["a"].spread > 0


@pytest.mark.parametrize(("batch", "distinct"), [(1, 20), (8, 2), (50, 1)])
def test_inputs_rotate(clock, batch, distinct):
    timing.measure({"a": clock.runner("a", lambda _: 100)}, INPUTS, batch, 0.01)
    assert {features.shape for _, features in clock.calls} == {(batch, 2)}
    assert len({features.tobytes() for _, features in clock.calls}) == distinct


def test_a_very_slow_runner_is_called_only_a_few_times(clock):
    found = timing.measure({"slow": clock.runner("slow", lambda _: 2_000_000)}, INPUTS, 1, 0.1)
    assert found["slow"].calls == len(clock.calls) - 1 == timing.FEWEST_ROUNDS


def test_the_collector_is_back_after_a_failure():
    with pytest.raises(ZeroDivisionError):
        timing.measure({"broken": lambda _: 1 / 0}, INPUTS, 1, 0.01)
    assert gc.isenabled()


def test_a_setup_feeds_its_runner_and_is_not_timed(clock):
    def setup(features):
        clock.now += 500_000
        return -features

    found = timing.measure({"own": clock.runner("own", lambda clock: 7)}, INPUTS, 1, 0.05, {"own": setup})
    assert found["own"].p99 == 7
    assert all((features <= 0).all() for _, features in clock.calls)
