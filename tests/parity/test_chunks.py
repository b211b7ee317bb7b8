"""Any size of chunk gives what one chunk in memory gives."""

from dataclasses import replace

import numpy as np
import pytest
from compare import assert_alike

from sparsegate.parity.data import arrays
from sparsegate.parity.data.arrays import DiskArray, Range, whole_runs
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.data.sorting import Sorting
from sparsegate.parity.data.timeline import Timeline
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.proof import world
from sparsegate.parity.rules import CostSettings, DecisionSettings, LabelSettings, Rules

MINUTE = 60 * 10**9
RULE = """
def decide(outputs):
    return (outputs[:, 2].cumsum() / 20).round().clip(-2, 2)

def by_the_book(outputs, book):
    return book.mid + outputs[:, 2] / 100 > book.ask.rolling(5).mean()

def size(outputs):
    return outputs[:, 2].clip(-2, 2)

def across(outputs, book):
    return (book.position.to_numpy() + outputs[:, 2] - outputs[:, 2].mean()) / 2
"""
DECISIONS = [
    DecisionSettings(positions=(-1, 0, 1, 0)),
    DecisionSettings(entry=0.8, exit=-0.3, score_output=2),
    DecisionSettings(function="rule.py:decide"),
    DecisionSettings(function="rule.py:by_the_book"),
    DecisionSettings(function="rule.py:size", tolerance=0.05),
    DecisionSettings(top=2, bottom=1, score_output=2),
    DecisionSettings(function="rule.py:across", across="symbols", tolerance=0.05, score_output=2),
]


def on_disk(values):
    stored = DiskArray(values.dtype, values.shape[1:])
    stored.append(values)
    return stored


def test_a_disk_array_is_indexed_like_one_in_memory(monkeypatch):
    for name, value in (("SPOOLED_BYTES", 100), ("READ_BYTES", 500), ("SKIPPED_BYTES", 50)):
        monkeypatch.setattr(arrays, name, value)
    rng = np.random.default_rng(0)
    values = rng.random((1000, 3), np.float32)
    stored, scattered = on_disk(values), np.sort(rng.choice(1000, 300, replace=False))
    stored[scattered] = values[scattered] = rng.random((300, 3), np.float32)
    keys = [-1, 7, slice(None), slice(990, 2000), slice(3, None, 17), slice(5, 2), scattered, scattered[:0]]
    for key in (*keys, rng.integers(-1000, 1000, (40, 5))):
        np.testing.assert_array_equal(stored[key], values[key], strict=True)
    with pytest.raises(IndexError):
        stored[np.array([1000])]


@pytest.mark.parametrize("distinct", [1, 3, 10**6])
def test_rows_on_disk_are_sorted_stably(monkeypatch, distinct):
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 97)
    keys = np.random.default_rng(distinct).integers(distinct, size=2000)
    assert Sorting(on_disk(keys)).ordered(Range(2000))[:].tolist() == np.argsort(keys, kind="stable").tolist()


def test_the_rows_of_one_time_share_a_chunk(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 50)
    times = np.r_[np.random.default_rng(0).integers(100, size=900), np.full(300, 40)]
    found = list(Timeline(times).chunks())
    assert len(found) > 10
    assert sorted(np.concatenate(found)) == list(range(len(times)))
    assert (np.diff([bound(times[places]) for places in found for bound in (min, max)])[1::2] > 0).all()
    assert list(whole_runs(np.zeros(500))) == [slice(0, 500)]


@pytest.mark.parametrize("seed", range(2 * len(DECISIONS)))
def test_any_chunks_on_disk_give_the_judgement_from_memory(monkeypatch, tmp_path, seed):
    rng = np.random.default_rng(seed)
    rule, kind = DECISIONS[seed // 2], Audit if seed % 4 == 3 else Judge
    market = world.draw_market(3600, rng, symbols=30 if rule.ranks else 1 + 2 * (seed % 2), days=3)
    step = 15 * MINUTE if rule.ranks else MINUTE
    market = replace(market, times=market.times // step * step)
    rows = np.flatnonzero(rng.random(len(market)) > 0.01)
    dense = world.logits(market.features, world.train(rng))[rows]
    outputs = dense + rng.normal(0, 0.03, dense.shape).astype(np.float32)
    outputs[1000 : 1000 + 150 * (seed % 3)] *= -1
    (tmp_path / "rule.py").write_text(RULE)
    costs, labels = CostSettings(fee=0.001, delay=seed % 3), LabelSettings(threshold=0.001)
    rules = Rules(rule, costs, labels, root=tmp_path, horizon=5)
    expected = kind(market, rows, dense, rules).judge(outputs)
    assert expected.rows == len(rows)

    monkeypatch.setattr(arrays, "CHUNK_ROWS", int(rng.integers(150, 900)))
    stored = StoredMarket(**{k: on_disk(v) if isinstance(v, np.ndarray) else v for k, v in vars(market).items()})
    found = kind(stored, on_disk(rows), on_disk(dense), rules).judge(on_disk(outputs))
    assert_alike(found.model_dump(), expected.model_dump())
