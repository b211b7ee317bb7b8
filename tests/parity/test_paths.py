from dataclasses import replace

import numpy as np
import pytest
from gate_cases import THREE_WAY, market_of
from scipy.special import softmax

from sparsegate.parity.data.market import Samples
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.paths import BadOutputs, check_recorded, run_batched, run_streamed

MARKET = market_of(np.full(700, 10), segment=(np.arange(700) >= 300).astype(np.int32))
SAMPLES = Samples(MARKET, np.r_[50:300, 302:700], window=3, shape=(3,))
WINDOWS = SAMPLES[:]


class Window:
    def __init__(self, length):
        self.length, self.rows = length, []

    def reset(self):
        self.rows = []

    def push(self, row):
        self.rows.append(row[0])
        return np.array(self.rows[-self.length :]) if len(self.rows) >= self.length else None


def with_recorded(change):
    recorded = np.full((700, 3), np.nan, np.float32)
    recorded[SAMPLES.rows[::2]] = change(np.sin(WINDOWS[::2]))
    return replace(SAMPLES, market=replace(MARKET, recorded=recorded))


@pytest.mark.parametrize("size", [1, 37, 256, 648])
def test_batches_have_the_size_asked_for_even_if_the_engine_reuses_its_buffer(size):
    sizes, done, buffer = [], [], np.empty((size, 3), np.float32)

    def engine(batch):
        sizes.append(len(batch))
        return np.negative(batch, out=buffer[: len(batch)])

    np.testing.assert_array_equal(run_batched(engine, SAMPLES, size, done.append), -WINDOWS)
    assert sizes == [size] * (648 // size) + [648 % size] * bool(648 % size)
    assert done[-1] == 1


def test_a_batch_larger_than_the_rows_is_filled_and_judged_at_its_far_end():
    def wrong_past_a_thousand(batch):
        return np.where(np.arange(len(batch))[:, None] < 1000, batch, -batch)

    np.testing.assert_array_equal(run_batched(wrong_past_a_thousand, SAMPLES, 1000), WINDOWS)
    np.testing.assert_array_equal(run_batched(wrong_past_a_thousand, SAMPLES, 4096), -WINDOWS)


@pytest.mark.parametrize(
    "engine", [lambda x: x[:1], lambda x: x[:, None], lambda x: None, lambda x: x[:, : 3 if x[0, 0] < 99 else 1]]
)
def test_a_wrong_shape_is_never_broadcast(engine):
    with pytest.raises(BadOutputs, match="a batch of 8"):
        run_batched(engine, SAMPLES, 8)


def test_a_stream_is_warmed_up_and_reset_at_gaps():
    np.testing.assert_array_equal(run_streamed(Window(3), SAMPLES), WINDOWS)


def test_a_stream_that_ignores_reset_or_stays_silent_is_caught():
    forgetful = Window(3)
    forgetful.reset = lambda: None
    with pytest.raises(BadOutputs, match="answered before"):
        run_streamed(forgetful, SAMPLES)
    with pytest.raises(BadOutputs, match="no answer"):
        run_streamed(Window(4), SAMPLES)


def test_without_recorded_outputs_the_dense_model_is_unchecked():
    assert "unchecked" in check_recorded(np.sin, SAMPLES, THREE_WAY)


@pytest.mark.parametrize("change", [lambda x: x.round(2), lambda x: x.astype(np.float16), lambda x: softmax(x, 1)])
def test_recorded_outputs_may_be_rounded_or_be_probabilities(change):
    assert "on 324 of 324 rows" in check_recorded(np.sin, with_recorded(change), THREE_WAY)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda x: x[:, ::-1], "differs"), (np.tanh, "differs"), (lambda x: x * np.nan, "empty on every row")],
)
def test_another_model_does_not_match(change, message):
    with pytest.raises(BadInput, match=rf"book\.csv.*{message}"):
        check_recorded(np.sin, with_recorded(change), THREE_WAY)


def test_a_dense_model_that_gives_nan_does_not_match():
    with pytest.raises(BadInput, match="differs"):
        check_recorded(lambda x: x * np.nan, with_recorded(lambda x: x), THREE_WAY)
