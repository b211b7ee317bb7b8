import json
import multiprocessing
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gate_cases import judge_of, market_of, scattered, spoiled, trading, with_limits

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.dense_run import broken
from sparsegate.parity.gate.ledger import Ledger, Look

DAY = (1000, 2000)
forked = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "sparsegate.ledger")


def look(name, time_range=DAY, rule="rule"):
    return Look(onnx_sha256=name, time_range=time_range, rule_sha256=rule, rows_sha256=str(time_range))


def place(ledger, *arguments):
    return ledger.look(look(*arguments)).number


def look_at_many(path, prefix, count):
    for number in range(count):
        place(Ledger(path), f"{prefix}-{number}", DAY)


def test_a_file_keeps_its_place_across_runs(ledger):
    assert [place(Ledger(ledger.path), name, DAY) for name in "abacba"] == [1, 2, 1, 3, 2, 1]
    assert len(ledger.path.read_text().splitlines()) == 1 + 3


def test_overlapping_rows_are_the_same_rows(ledger):
    place(ledger, "a", DAY)
    assert place(ledger, "b", (1001, 1999)) == 2
    assert place(ledger, "c", (2001, 3000)) == 1


def test_another_rule_or_other_rows_are_a_further_look_that_lists_the_earlier_verdicts(ledger):
    for tried, status in ((look("a"), "fail"), (look("a", DAY, "wider"), "inconclusive"), (look("b"), "pass")):
        ledger.look(tried)
        ledger.conclude(tried, status)
    again = ledger.look(look("a", DAY, "widest"))
    assert (again.number, again.total) == (4, 4)
    found = [(earlier.status, earlier.differs) for earlier in again.earlier]
    assert found == [("fail", "another rule"), ("inconclusive", "another rule"), ("pass", "another file")]
    assert ledger.look(look("a", (1002, 2000))).earlier[0].differs == "other rows"
    first = ledger.look(look("a"))
    assert (first.number, first.total, first.earlier) == (1, 5, [])


def test_a_refused_file_pays_for_a_new_day_and_a_passed_one_does_not(ledger):
    for name, status in (("refused", "inconclusive"), ("passed", "pass")):
        ledger.look(look(name))
        ledger.conclude(look(name), status)
    assert place(ledger, "refused", (3000, 4000)) == 2
    assert place(ledger, "passed", (5000, 6000)) == 1


def test_other_models_and_other_symbols_are_no_further_look(tmp_path):
    path, market = tmp_path / "sparsegate.ledger", market_of(100 + np.arange(500) / 100)
    named = replace(market, symbols=("GOOG",))
    assert place(Ledger(path, "model", named), "a") == 1
    assert place(Ledger(path, "other model", named), "b") == 1
    assert place(Ledger(path, "model", replace(market, symbols=("AMZN",))), "c") == 1
    assert place(Ledger(path, "model", replace(market, symbols=("MSFT", "goog"))), "d") == 2
    # With no symbol column, the prices tell.
    assert place(Ledger(path, "unnamed", market), "e") == 1
    assert place(Ledger(path, "unnamed", market_of(20 + np.arange(500) / 100)), "f") == 1
    assert place(Ledger(path, "unnamed", market_of(100 + np.arange(400) / 100)), "g") == 2


def test_a_ledger_of_version_1_grows_in_place_and_its_looks_still_count(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format_1/mlp/sparsegate.ledger"
    path = shutil.copyfile(stored, tmp_path / "sparsegate.ledger")
    old = json.loads(path.read_text().splitlines()[1][17:])["look"]
    name, rows, ledger = old["onnx_sha256"], tuple(old["time_range"]), Ledger(path, "model", market_of(np.ones(9)))
    assert [trial.onnx_sha256 for trial in ledger.trials(rows)] == [name]
    other = ledger.look(look("other", rows))
    assert (other.number, other.earlier[0].status) == (2, "pass")
    assert [place(ledger, name, rows, rule) for rule in ("rule", "another", "rule")] == [1, 3, 1]
    assert path.read_bytes().startswith(stored.read_bytes())


def test_first_looks_at_slivers_buy_nothing(ledger):
    assert [place(ledger, name, (1000 + at, 1000 + at)) for at, name in enumerate("abc")] == [1, 1, 1]
    assert [place(ledger, name, DAY) for name in "abc"] == [4, 5, 6]


def test_a_repeated_look_sees_the_trials_that_it_first_saw(ledger):
    for name in "abc":
        place(ledger, name, DAY)
        ledger.add_trial(name, "int8", DAY, broken("It raised."))
    assert [trial.onnx_sha256 for trial in ledger.look(look("b")).trials] == ["a"]


def test_trials_are_kept_once_and_are_not_looks(ledger):
    market, positions = trading()
    judge = judge_of(market, positions)
    for seed in (0, 1, 0):
        ledger.add_trial(str(seed), "2:4\n", DAY, judge.judge(spoiled(positions, scattered(len(market), 0.005, seed))))
    ledger.add_trial("crashed", "int8", DAY, broken("It raised."))
    trials = ledger.trials(DAY)
    assert [(trial.onnx_sha256, trial.status) for trial in trials] == [
        ("0", "pass"),
        ("1", "pass"),
        ("crashed", "fail"),
    ]
    assert ledger.trials((0, 999)) == []
    assert place(ledger, "1", DAY) == 1
    deflation = judge_of(market, positions, trials=trials).judge(spoiled(positions, [])).details.deflation
    assert (deflation.trials, round(deflation.effective_trials, 1)) == (3, 2.0)


def test_a_marginal_candidate_passes_first_but_not_after_other_seeds(ledger):
    market, positions = trading(30_000)
    outputs = spoiled(positions, scattered(30_000, 0.0455))

    def gate(name):
        return judge_of(market, positions, with_limits(pnl_share=1), looks=place(ledger, name, DAY)).judge(outputs)

    first = gate("first")
    look_at_many(ledger.path, "seed", 8)
    assert (first.status, gate("tenth").status) == ("pass", "inconclusive")
    assert gate("first") == first


@pytest.mark.parametrize(
    ("damage", "line"),
    [
        (lambda lines: [], 1),
        (lambda lines: [b"\xff\x00"], 1),
        (lambda lines: lines[:1] + lines[2:], 2),
        (lambda lines: [*lines[:2], lines[2].replace(b"2000", b"1000"), lines[3]], 3),
        (lambda lines: [*lines[:3], lines[3][:-9]], 4),
    ],
)
def test_a_damaged_ledger_is_never_reset(ledger, damage, line):
    look_at_many(ledger.path, "seed", 3)
    damaged = b"".join(damage(ledger.path.read_bytes().splitlines(keepends=True)))
    ledger.path.write_bytes(damaged)
    with pytest.raises(BadInput, match=rf"sparsegate\.ledger, line {line}: .*damaged"):
        place(ledger, "new", DAY)
    assert ledger.path.read_bytes() == damaged


def test_a_newer_format_is_refused(ledger):
    ledger.path.write_text("sparsegate ledger, version 3\n")
    with pytest.raises(BadInput, match="newer format"):
        ledger.trials(DAY)


def test_windows_line_endings_are_not_damage(ledger):
    place(ledger, "a", DAY)
    ledger.path.write_bytes(ledger.path.read_bytes().replace(b"\n", b"\r\n"))
    assert place(ledger, "b", DAY) == 2


def test_a_full_disk_leaves_it_whole(ledger, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    place(ledger, "a", DAY)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        place(ledger, "b", DAY)
    assert ledger.look(look("a")).total == 1


def test_racing_processes_lose_no_look(ledger):
    racers = [forked.Process(target=look_at_many, args=(ledger.path, racer, 10)) for racer in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert place(ledger, "last") == 41


def test_kills_only_ever_leave_a_longer_ledger(ledger):
    place(ledger, "first", DAY)
    for number, pause in enumerate(np.random.default_rng(0).uniform(0, 0.03, 25)):
        before = ledger.path.read_bytes()
        writer = forked.Process(target=look_at_many, args=(ledger.path, number, 10**6))
        writer.start()
        time.sleep(pause)
        writer.kill()
        writer.join()
        assert ledger.path.read_bytes().startswith(before)
        assert place(ledger, f"after-{number}", DAY) == len(ledger.path.read_bytes().splitlines()) - 1
