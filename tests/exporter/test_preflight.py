"""What is known to be wrong is refused before any compression, and a right setup is not."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from spellings import Forward
from torch import nn

from sparsegate.exporter.config import parse_config
from sparsegate.exporter.job import Job
from sparsegate.exporter.models.outputs import standardise
from sparsegate.parity.errors import BadInput

ROWS = 12_000
CLASSES = torch.tensor([-1.0, 0, 1])


def book(seed=0, edge=0.3, memory=0.3):
    """The mid follows f_0 one row later."""
    rng = np.random.default_rng(seed)
    features = pd.DataFrame(rng.normal(size=(ROWS, 4))).ewm(alpha=memory).mean().add_prefix("f_")
    features /= features.std()
    mid = 100 + 0.005 * np.cumsum(edge * features.f_0.shift(fill_value=0) + rng.normal(size=ROWS))
    return features.assign(ts=pd.date_range("2024-03-04", periods=ROWS, freq="1s", tz="UTC"), bid=mid, ask=mid + 0.01)


def job_of(function, /, frame=None, root=Path(), data=(), **decision):
    data = {"features": "f_*", "horizon": 5, "trained_until": "2024-03-04T02:00:00Z"} | dict(data)
    config = parse_config({"model": {"input_shape": [4]}, "data": data, "decision": decision}, "config")
    dense = standardise(Forward(lambda _, x: function(x)), (4,))
    return Job.of(config, root, dense, book() if frame is None else frame)


def losses(job):
    return [note for note in job.notes if "loses" in note]


@pytest.mark.parametrize(
    ("function", "positions", "right", "wrong"),
    [
        (lambda x: x[:, :1].sigmoid(), [-1, 1], "probabilities", "logits"),
        (lambda x: (x[:, :1] * CLASSES).sigmoid(), [-1, 0, 1], "probabilities", "logits"),
        (lambda x: (x[:, :1] * CLASSES).softmax(1), [-1, 0, 1], "probabilities", "logits"),
        (lambda x: (x[:, :1] * CLASSES).log_softmax(1), [-1, 0, 1], "logits", "probabilities"),
        (lambda x: x[:, :1], [-1, 1], "logits", "probabilities"),
        (lambda x: 0.2 + 0.02 * x[:, :1] * CLASSES, [-1, 0, 1], "logits", "probabilities"),
    ],
)
def test_outputs_must_be_what_they_are_declared(function, positions, right, wrong):
    assert job_of(function, positions=positions, outputs=right).outputs in (1, 3)
    with pytest.raises(BadInput, match=f'outputs = "{wrong}".*Set it to "{right}"'):
        job_of(function, positions=positions, outputs=wrong)


def test_one_logit_that_stays_small_is_a_logit_and_one_log_probability_is_not():
    assert job_of(lambda x: 0.3 + 0.02 * x[:, :1], positions=[-1, 1], outputs="logits").outputs == 1
    with pytest.raises(BadInput, match="never above 0"):
        job_of(lambda x: nn.functional.logsigmoid(x[:, :1]), positions=[-1, 1], outputs="logits")


@pytest.mark.parametrize(
    ("function", "decision", "message"),
    [
        (lambda x: x[:, :1] * CLASSES, {"positions": [1, 0, -1]}, r"positions.*\[-1, 0, 1\]"),
        (lambda x: x[:, :1] * CLASSES, {"positions": [1, 0, -1], "outputs": "logits", "min_confidence": 0.99}, "order"),
        (lambda x: -x[:, :1], {"entry": 3}, r"entry.*negate"),
        (lambda x: x[:, :1], {"function": "rule.py:decide"}, r"function.*wrong sign"),
    ],
)
def test_a_model_that_trades_the_wrong_way_round_is_refused(tmp_path, function, decision, message):
    (tmp_path / "rule.py").write_text("import numpy as np\ndef decide(outputs):\n    return -np.sign(outputs)\n")
    with pytest.raises(BadInput, match=message):
        job_of(function, root=tmp_path, **decision)
    assert not losses(job_of(lambda x: -function(x), root=tmp_path, **decision))


@pytest.mark.parametrize("seed", range(8))
def test_a_slow_signal_with_no_skill_is_not_suspected(seed):
    frame = book(seed, edge=0, memory=0.002)
    frame[["bid", "ask"]] = frame[["bid", "ask"]].sub(np.arange(ROWS) * 1e-3, axis=0)  # always long, in a fall
    assert not losses(job_of(lambda x: x[:, :1] + 2, frame, data={"horizon": 50}, entry=0.1))


def test_a_loss_that_does_not_show_a_reversal_is_noted():
    (weak,) = losses(job_of(lambda x: x[:, 1:2] - 0.35 * x[:, :1], book(edge=1), entry=0.1))
    (unseen,) = losses(job_of(lambda x: -x[:, :1], data={"trained_until": "2024-03-01"}, entry=0.1))
    assert "Check [decision] entry" in weak
    assert "Check [decision] entry" in unseen


def test_labels_show_that_a_losing_model_is_the_right_way_round():
    """Its label adds a trend to the next move, so it learned to follow a trend that this market takes back."""
    frame = book(edge=-0.5)
    frame["label"] = np.sign(frame.bid.shift(-5) - frame.bid + 0.012 * frame.f_0) + 1
    (note,) = losses(job_of(lambda x: x[:, :1] * CLASSES, frame, data={"label": "label"}, positions=[-1, 0, 1]))
    assert "follows its labels" in note

    frame["label"] = np.sign(frame.bid.shift(-5) - frame.bid) + 1
    with pytest.raises(BadInput, match="positions"):
        job_of(lambda x: x[:, :1] * CLASSES, frame, data={"label": "label"}, positions=[-1, 0, 1])


def test_a_column_that_is_the_future_stops_the_job():
    frame = book()
    with pytest.raises(BadInput, match="looks ahead: f_3"):
        job_of(lambda x: x[:, :1], frame.assign(f_3=frame.bid.diff(-5)).dropna(), entry=1)
