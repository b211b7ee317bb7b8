import multiprocessing
import os
import time

import numpy as np
import pytest
from gate_cases import judge_of, scattered, spoiled, trading, with_limits

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.judge import broken
from sparsegate.parity.gate.ledger import Ledger, Look

DAY = (1000, 2000)
forked = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "sparsegate.ledger")


def look_at_many(path, prefix, count):
    for number in range(count):
        Ledger(path).look(f"{prefix}-{number}", DAY)


def test_a_file_keeps_its_place_across_runs(ledger):
    assert [Ledger(ledger.path).look(name, DAY) for name in "abacba"] == [1, 2, 1, 3, 2, 1]
    assert len(ledger.path.read_text().splitlines()) == 1 + 3


def test_overlapping_rows_are_the_same_rows(ledger):
    ledger.look("a", DAY)
    assert ledger.look("b", (1001, 1999)) == 2
    assert ledger.look("a", (1002, 2000)) == 1
    assert ledger.look("c", (2001, 3000)) == 1


def test_first_looks_at_slivers_buy_nothing(ledger):
    assert [ledger.look(name, (1000 + at, 1000 + at)) for at, name in enumerate("abc")] == [1, 1, 1]
    assert [ledger.look(name, DAY) for name in "abc"] == [1, 2, 3]


def test_a_repeated_look_sees_the_trials_that_it_first_saw(ledger):
    for name in "abc":
        ledger.look(name, DAY)
        ledger.add_trial(name, "int8", DAY, broken("It raised."))
    ledger.look("b", DAY)
    assert [trial.onnx_sha256 for trial in ledger.trials(DAY, Look(onnx_sha256="b", time_range=DAY))] == ["a"]


def test_trials_are_kept_once_and_are_not_looks(ledger):
    market, positions = trading()
    judge = judge_of(market, positions)
    for seed in (0, 1, 0):
        ledger.add_trial(str(seed), "2:4\n", DAY, judge.judge(spoiled(positions, scattered(len(market), 0.01, seed))))
    ledger.add_trial("crashed", "int8", DAY, broken("It raised."))
    trials = ledger.trials(DAY)
    assert [(trial.onnx_sha256, trial.status) for trial in trials] == [
        ("0", "pass"),
        ("1", "pass"),
        ("crashed", "fail"),
    ]
    assert ledger.trials((0, 999)) == []
    assert ledger.look("1", DAY) == 1
    deflation = judge_of(market, positions, trials=trials).judge(spoiled(positions, [])).details.deflation
    assert (deflation.trials, round(deflation.effective_trials, 1)) == (3, 2.0)


def test_a_marginal_candidate_passes_first_but_not_after_other_seeds(ledger):
    market, positions = trading(30_000)
    outputs = spoiled(positions, scattered(30_000, 0.0455))

    def gate(name):
        return judge_of(market, positions, with_limits(pnl_share=1), looks=ledger.look(name, DAY)).judge(outputs)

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
        ledger.look("new", DAY)
    assert ledger.path.read_bytes() == damaged


def test_a_newer_format_is_refused(ledger):
    ledger.path.write_text("sparsegate ledger, version 2\n")
    with pytest.raises(BadInput, match="newer format"):
        ledger.trials(DAY)


def test_windows_line_endings_are_not_damage(ledger):
    ledger.look("a", DAY)
    ledger.path.write_bytes(ledger.path.read_bytes().replace(b"\n", b"\r\n"))
    assert ledger.look("b", DAY) == 2


def test_a_full_disk_leaves_it_whole(ledger, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    ledger.look("a", DAY)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        ledger.look("b", DAY)
    assert ledger.gated(DAY) == ["a"]


def test_racing_processes_lose_no_look(ledger):
    racers = [forked.Process(target=look_at_many, args=(ledger.path, racer, 10)) for racer in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert len(ledger.gated(DAY)) == 40


def test_kills_only_ever_leave_a_longer_ledger(ledger):
    ledger.look("first", DAY)
    for number, pause in enumerate(np.random.default_rng(0).uniform(0, 0.03, 25)):
        before = ledger.path.read_bytes()
        writer = forked.Process(target=look_at_many, args=(ledger.path, number, 10**6))
        writer.start()
        time.sleep(pause)
        writer.kill()
        writer.join()
        assert ledger.path.read_bytes().startswith(before)
        assert ledger.look(f"after-{number}", DAY) == len(ledger.gated(DAY))
