"""The sweep's statistics, regimes, wording and resumable runner."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest

from sparsegate.engines.errors import HostLacks
from sparsegate.exporter.pipeline.cache import StageCache
from sparsegate.exporter.sweep import answers
from sparsegate.exporter.sweep.intervals import SeedInterval
from sparsegate.exporter.sweep.regimes import NAMES, Regime, apart, regimes
from sparsegate.exporter.sweep.runner import run_trials
from sparsegate.parity.data.market import Market


def test_the_paired_interval_matches_students_sleep_data():
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    interval = SeedInterval.paired(first, second)
    assert (interval.mean, interval.low, interval.high) == pytest.approx((-1.58, -2.45989, -0.70011), abs=1e-5)
    assert (interval.sign, SeedInterval.paired(second, first).sign, SeedInterval.of(first).sign) == (-1, 1, 0)


def market_of(steps, symbols=1):
    rows = len(steps) // symbols
    mid, symbol = 100 + np.cumsum(steps), np.repeat(np.arange(symbols, dtype=np.int32), rows)
    times, features = np.tile(np.arange(rows), symbols), np.zeros((len(steps), 1), np.float32)
    return Market("book", times, mid - 0.005, mid + 0.005, features, ("f",), symbol, symbol, tuple("AB"[:symbols]))


def test_planted_regimes_are_found_in_symbols_of_any_scale_and_cut_with_a_purge():
    wild = np.tile(np.arange(8000) // 1000 % 2 == 1, 2)
    steps = np.random.default_rng(0).normal(size=16_000) * np.where(wild, 3, 1) * np.repeat([0.001, 0.02], 8000)
    market = market_of(steps, symbols=2)
    found = regimes(market, np.arange(16_000))
    assert wild[found["volatile"]].mean() > 0.97
    assert wild[found["calm"]].mean() < 0.03
    assert len(np.union1d(*found.values())) == 16_000
    cut = Regime.cut(market, np.arange(16_000), purge=25)
    assert market.times[cut.held_out].min() - market.times[cut.training].max() == 26
    assert len(cut.held_out) == 2 * (2000 - 25)


def test_no_regime_trains_next_to_rows_that_the_other_holds_out():
    rows = np.arange(8000)
    wild = (rows < 4000) & (rows // 200 % 2 == 1)
    cut = apart(market_of(np.zeros(8000)), {"calm": rows[~wild], "volatile": rows[wild]}, purge=25)
    for source in NAMES:
        for target in NAMES:
            assert np.abs(cut[source].training[:, None] - cut[target].held_out).min() > 25
    assert len(cut["calm"].training) > 4300


@pytest.mark.parametrize("steps", [np.zeros(5000), np.random.default_rng(0).normal(size=500)], ids=["still", "short"])
def test_a_still_or_short_book_has_no_regimes(steps):
    assert [len(rows) for rows in regimes(market_of(steps), np.arange(len(steps))).values()] == [0, 0]


def seeds_with(losses, training=None, guess=9):
    """Six seeds. Arms with the same loss differ by noise whose mean is zero."""
    losses = losses | {answers.GUESS + place: guess for place in ("", " in calm", " in volatile")}
    noise = 0.01 * np.array([1, -1, 2, -2, 0.5, -0.5])
    return [
        {
            name: answers.Score(training_loss=(training or {}).get(name, 0), loss=loss + arm * wobble, accuracy=None)
            for arm, (name, loss) in enumerate(losses.items())
        }
        for wobble in noise
    ]


@pytest.mark.parametrize(
    ("ticket", "random", "dense", "verdict"),
    [(1, 2, 1, "Yes."), (1, 2, 0, "Only in part."), (1, 1, 1, "Null result."), (2, 1, 1, "No.")],
)
def test_the_words_for_a_sparse_signal(ticket, random, dense, verdict):
    seeds = seeds_with({"ticket": ticket, "random mask": random, "dense": dense})
    assert answers.is_signal_sparse(seeds, 0.107).answer.startswith(f"{verdict} With 10.7%")


@pytest.mark.parametrize(
    ("foreign", "native", "random", "verdict"),
    [
        (1, 1, 2, "yes."),
        (2, 1, 3, "in part."),
        (2, 1, 2, "no."),
        (1, 3, 2, "inconclusive."),
        (1, 1, 1, "null result."),
        (2, 1, 1, "null result."),
    ],
)
def test_matching_the_native_ticket_is_transfer_only_if_a_random_mask_does_worse(foreign, native, random, verdict):
    there = {"calm ticket in volatile": foreign, "volatile ticket in volatile": native, "random in volatile": random}
    back = {"volatile ticket in calm": 5, "calm ticket in calm": 1, "random in calm": 5}
    words = answers.do_tickets_transfer(seeds_with(there | back), NAMES).answer
    assert words.startswith(f"From calm to volatile: {verdict}")
    assert "From volatile to calm: no." in words


@pytest.mark.parametrize(
    ("held_out", "training", "verdict"),
    [(1.5, 1, "Yes."), (3, 3, "Not usefully."), (2, 1, "Null result."), (2, 0, "No.")],
)
def test_underfitting_is_not_called_regularisation(held_out, training, verdict):
    seeds = seeds_with({"ticket": held_out, "dense": 2}, {"ticket": training, "dense": 1})
    assert answers.does_sparsity_regularise(seeds).answer.startswith(verdict)


def test_networks_that_lose_to_a_constant_guess_answer_nothing():
    seeds = seeds_with({"ticket": 1.5, "random mask": 3, "dense": 2}, {"ticket": 1, "dense": 1}, guess=1)
    assert answers.is_signal_sparse(seeds, 0.1).answer.startswith("Inconclusive")
    assert answers.does_sparsity_regularise(seeds).answer.startswith("Inconclusive")
    arms = {
        f"{arm} in {name}": 2 + (arm == "random")
        for arm in ("calm ticket", "volatile ticket", "random")
        for name in NAMES
    }
    assert answers.do_tickets_transfer(seeds_with(arms), NAMES).answer.count(": yes.") == 2
    assert answers.do_tickets_transfer(seeds_with(arms, guess=1), NAMES).answer.count(": inconclusive.") == 2


@dataclass(frozen=True)
class Square:
    number: int

    def run(self, ran):
        if ran == ["stop", 0, 1]:
            raise KeyboardInterrupt
        ran.append(self.number)
        return {"square": str(self.number**2).encode(), "model": b"model"}


def test_only_unfinished_damaged_or_changed_trials_run_again(tmp_path):
    trials, cache, folders = [Square(number) for number in range(5)], StageCache(tmp_path), []

    def rerun(fingerprint):
        ran = []
        found = run_trials(trials, ran, cache, fingerprint)
        folders[:] = [found[trial] for trial in trials]
        assert [int((folder / "square").read_text()) for folder in folders] == [0, 1, 4, 9, 16]
        return ran

    with pytest.raises(KeyboardInterrupt):
        run_trials(trials, ["stop"], cache, "inputs")
    assert rerun("inputs") == [2, 3, 4]
    assert rerun("inputs") == []
    (folders[0] / "model").write_bytes(b"mod")
    (folders[1] / "model").unlink()
    (folders[2] / "stage.json").write_text("{")
    (folders[3] / "square").write_text("10")
    assert rerun("inputs") == [0, 1, 2, 3]
    assert rerun("other inputs") == [0, 1, 2, 3, 4]


def test_without_ray_the_message_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(HostLacks, match="'ray' extra"):
        run_trials([Square(1)], [], StageCache(tmp_path), "inputs", address="never reached")
