import subprocess
import sys

import pytest

from sparsegate.parity.gate import checks
from sparsegate.parity.proof import rates
from sparsegate.parity.proof.broken_engines import CONTROL, gate_broken_engines, gate_other_strategies
from sparsegate.parity.verdict import worst_checks

# The faults that the averages let through, and the checks that are there to catch each.
CAUGHT_ONLY_BY = {
    "NaN on one row in 10,000": {checks.OUTPUTS},
    "Wrong on the 2% of rows before the largest moves": {checks.GROSS, checks.NET, checks.PROFIT},
    "Wrong in runs within one stretch": {checks.STRETCH, checks.LOCAL_AGREEMENT},
    "Never takes a rare decision": {checks.DECISION, checks.LOCAL_AGREEMENT},
    "Wrong on a fifth of the rows at each open": {checks.LOCAL_AGREEMENT},
    "Reversed on a symbol of 240 rows": {checks.LOCAL_AGREEMENT, checks.LOCAL_OUTPUTS},
    "An unread output is halved": {checks.OUTPUT_ERROR, checks.LOCAL_OUTPUTS},
    "An unread output is wild on one row in 10,000": {checks.LOCAL_OUTPUTS},
    "Loses a quarter of a slight profit": {checks.PROFIT},
}


def test_every_broken_engine_fails_and_the_control_passes():
    verdicts = dict(gate_broken_engines())
    assert verdicts.pop(CONTROL).status == "pass"
    assert [verdict.status for verdict in verdicts.values()] == ["fail"] * 15
    for name, catchers in CAUGHT_ONLY_BY.items():
        assert {check.name for check, _ in worst_checks(verdicts[name].paths) if check.status == "fail"} == catchers


def test_each_kind_of_rule_passes_its_control_and_fails_its_broken_engines():
    verdicts = dict(gate_other_strategies())
    assert [verdicts.pop(name).status for name in list(verdicts) if name.startswith("Control")] == ["pass"] * 4
    assert [verdict.status for verdict in verdicts.values()] == ["fail"] * 9
    for name, catchers in {
        "A price forecast that is half a tick off on a cheap symbol": {checks.LOCAL_AGREEMENT},
        "Sizes within the tolerance that lean against each move": {checks.GROSS, checks.NET, checks.PROFIT},
        "A ranking that takes the second ten on one day": {checks.WORST_BASKET},
        "A ranking that swaps four of its ten for a month": {checks.BASKET_STRETCH},
        "A ranking with a buffer that favours a tenth of the symbols": {checks.OVERLAP, checks.LOCAL_OVERLAP},
    }.items():
        assert {check.name for check, _ in worst_checks(verdicts[name].paths) if check.status == "fail"} == catchers


@pytest.mark.parametrize(
    ("rows", "runs", "lengths"),
    [
        (30_000, 100, (100,)),
        pytest.param(30_000, 1000, (1, 20, 100), marks=pytest.mark.slow),
        pytest.param(3000, 1000, (1, 20), marks=pytest.mark.slow),
    ],
)
def test_a_candidate_just_outside_a_limit_rarely_passes(rows, runs, lengths):
    shares = rates.false_passes(rows, runs, lengths)
    sampling_error = 2 * (0.05 * 0.95 / runs) ** 0.5
    assert max(share for check in shares.values() for share in check.values()) <= 0.05 + sampling_error


@pytest.mark.parametrize("length", [20, *(pytest.param(length, marks=pytest.mark.slow) for length in (1, 100))])
def test_retrying_seeds_works_only_without_the_ledger(length):
    without, with_ledger = rates.retries(30_000, length, users=40, seeds=200)
    assert with_ledger <= 0.05
    assert without >= 0.3


@pytest.mark.parametrize("runs", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_an_fp16_copy_passes(runs):
    assert min(rates.good_passes(3000, runs)[:2]) >= 0.99


@pytest.mark.parametrize("runs", [5, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("spread", [{"symbols": 200}, {"days": 60}])
def test_many_symbols_or_days_do_not_refuse_a_good_engine(spread, runs):
    assert min(rates.good_passes(60_000, runs, **spread)) >= 0.99


def test_a_ranking_with_slight_noise_is_never_failed():
    _, passed, failed = rates.good_rankings(30, 5, 250, runs=10)
    assert (passed >= 0.8, failed) == (True, 0)


def test_few_rows_of_persistent_features_are_no_evidence():
    counting_rows, by_default = rates.persistent_false_passes(3000, 40)
    assert (counting_rows > 0.25, by_default) == (True, 0)


def test_a_slightly_wrong_open_fails_and_a_usual_one_does_not():
    usual, wrong = rates.refusals_at_the_open(132_600, 3, noises=(0.035, 0.2))
    assert (usual[1], wrong[1]) == (0, 1)
    assert wrong[0] > 0.85


@pytest.mark.parametrize("rows", [10_000, 1_000_000])
def test_a_good_candidate_passes_on_100_times_the_rows(rows):
    judge, outputs = rates.good_candidate(rows, seed=0)
    judgement = judge.judge(outputs)
    assert (judgement.status, round(judgement.agreement, 2)) == ("pass", 0.98)


@pytest.mark.slow
def test_ten_million_rows_fit_in_3_gb():
    command = [sys.executable, "-m", "sparsegate.parity.proof", "scale"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    _, _, status, _, peak = next(line for line in lines if "10,000,000" in line).strip("| ").split(" | ")
    assert status == "pass"
    assert float(peak) < 3
