import math
import subprocess
import sys

import pytest
from gate_cases import THREE_WAY, judge_of, market_of, path_results, spoiled, trading, with_limits

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.dense_run import broken
from sparsegate.parity.records import CandidateRecord, LayerRecord, StressRecord, TrainingRecord
from sparsegate.parity.rules import GateSettings
from sparsegate.parity.verdict import PathResult, Verdict, conclude

CPU, RUNTIME = ("cpu", "batch 1"), ("onnxruntime", "batch 1")
LAYERS = [
    LayerRecord("first", "Linear", (4, 4), 16, 16),
    LayerRecord("second", "Linear", (4, 4), 16, 16, precision="int8", error=0.01),
    LayerRecord("third", "Linear", (4, 4), 16, 16, precision="int8", error=0.04),
]


def test_a_pass_has_no_reasons_and_no_advice():
    verdict = conclude(path_results({CPU: 0.005}), THREE_WAY, notes=["Mine."])
    assert (verdict.status, verdict.reasons, verdict.advice, verdict.loosened) == ("pass", [], [], [])
    assert verdict.notes == ["Mine."]


def test_one_failing_path_refuses_all_and_is_named():
    verdict = conclude(path_results({CPU: 0, ("cpu", "batch 256"): 0.2, ("onnxruntime", "batch 1"): 0}), THREE_WAY)
    miss = 100 * (0.95 - verdict.worst.judgement.agreement)
    assert verdict.status == "fail"
    assert verdict.reasons[0].endswith(f"misses the limit of ≥ 95.00% by {miss:.1f} points. On cpu, batch 256.")
    assert "points at the engine" in verdict.advice[0]


def test_an_engine_that_raised_fails():
    crashed = PathResult(target="resident", path="batch 1", judgement=broken("It timed out."))
    verdict = conclude([crashed, *path_results({CPU: 0})], THREE_WAY)
    assert (verdict.status, verdict.reasons) == ("fail", ["It timed out. On resident, batch 1."])


def test_prices_that_never_move_are_pointed_out():
    _, positions = trading()
    judgement = judge_of(market_of([100] * len(positions)), positions).judge(spoiled(positions, []))
    verdict = conclude([PathResult(target="cpu", path="batch 1", judgement=judgement)], THREE_WAY)
    assert "that check shows nothing" in verdict.notes[0]


def test_a_verdict_is_shown_without_scipy_or_pandas(tmp_path):
    conclude(path_results({CPU: 0.01}), THREE_WAY).write(tmp_path / "parity.json")
    code = """
import pathlib, sys, rich
sys.modules.update(scipy=None, pandas=None)
from sparsegate.parity.report.terminal import Verdict, show
show(Verdict.read(pathlib.Path("parity.json")), rich.get_console())
"""
    shown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "PASS" in shown.stdout


def test_no_engine_is_no_pass():
    assert conclude([], THREE_WAY).status == "inconclusive"


def test_a_bound_that_misses_asks_for_more_data():
    rules = with_limits(min_agreement=0.988)
    verdict = conclude(path_results({CPU: 0.01}, rules, looks=3), rules)
    assert (verdict.status, verdict.looks) == ("inconclusive", 3)
    assert "but its bound" in verdict.reasons[0]
    assert "more data" in verdict.advice[0]
    assert "number 3" in verdict.notes[0]


def test_every_limit_is_named_when_loosened_and_only_then():
    pairs = {
        "min_agreement": (0.9, 0.99),
        "min_kappa": (0.8, 0.95),
        "max_reversals": (0.05, 0.01),
        "pnl_standard_errors": (2.0, 0.5),
        "pnl_share": (0.2, 0.05),
        "min_stretch_agreement": (0.5, 0.9),
        "stretch_share": (0.5, 0.01),
        "min_decision_match": (0.5, 0.9),
        "decision_rows": (500, 10),
        "min_rows": (100, 5000),
        "min_position_changes": (0, 100),
        "min_local_agreement": (0.9, 0.99),
        "max_output_error": (0.5, 0.1),
        "min_stretches": (10, 500),
        "min_profit_kept": (0.5, 0.95),
    }
    not_loosenable = {"min_deflated_sharpe", "prior_trials", "bar_seconds", "periods"}
    assert {*pairs, "pnl_margin", *not_loosenable} == set(GateSettings.model_fields)
    for key, (looser, tighter) in pairs.items():
        (named,) = GateSettings(**{key: looser}).loosened()
        assert named.startswith(f"{key} = {looser} (default ")
        assert GateSettings(**{key: tighter}).loosened() == []


@pytest.mark.parametrize(("margin", "named"), [(500.0, 1), (0.001, 0)])
def test_a_margin_in_currency_is_held_against_the_default_on_these_rows(margin, named):
    rules = with_limits(pnl_margin=margin)
    assert len(conclude(path_results({CPU: 0}, rules), rules).loosened) == named
    assert len(rules.gate.loosened()) == 1


def test_it_survives_its_file_as_strict_json(tmp_path):
    verdict = conclude(path_results({CPU: 0.2}), THREE_WAY, training=[TrainingRecord(5, math.inf, 1.0)])
    verdict.write(tmp_path / "parity.json")
    assert Verdict.read(tmp_path / "parity.json") == verdict
    assert '"Infinity"' in (tmp_path / "parity.json").read_text()


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 3, "status": "pass"}', '{"version": 1, "status": "ok"}'])
def test_a_bad_file_is_named(tmp_path, text):
    (tmp_path / "parity.json").write_text(text)
    with pytest.raises(BadInput, match=r"parity\.json"):
        Verdict.read(tmp_path / "parity.json")


@pytest.mark.parametrize("field", ["audits", "walk_forward"])
def test_other_rows_block_a_pass_only_by_failing(field):
    good, short = path_results({CPU: 0.005}), path_results({("cpu", "some"): 0.005}, with_limits(min_rows=9000))
    assert short[0].judgement.status == "inconclusive"
    assert conclude(good, THREE_WAY, **{field: short}).status == "pass"
    verdict = conclude(good, THREE_WAY, **{field: path_results({("cpu", "other rows"): 0.2})})
    assert verdict.status == "fail"
    assert verdict.reasons[0].startswith("Decision agreement")
    assert verdict.reasons[0].endswith("On cpu, other rows.")


def test_a_failed_stress_test_blocks_with_its_reason():
    held, gave = (
        StressRecord("cpu", "× 3", 500, 0.99, 0, "pass"),
        StressRecord("cpu", "× 9", 500, 0.5, 0, "fail", "No."),
    )
    assert conclude(path_results({CPU: 0.005}), THREE_WAY, stress=[held]).status == "pass"
    verdict = conclude(path_results({CPU: 0.005}), THREE_WAY, stress=[held, gave], layers=LAYERS)
    assert (verdict.status, verdict.reasons) == ("fail", ["No."])
    assert "keep_float" in verdict.advice[0]


def test_an_engine_that_fails_beside_one_that_passes_takes_the_blame():
    narrow = {"cpu": [{"precision": "int16"}, {"precision": "int8"}, {"precision": "int8"}]}
    paths = path_results({CPU: 0.2, RUNTIME: 0.005})
    verdict = conclude(paths, THREE_WAY, layers=LAYERS, recipe="2:4", engine_layers=narrow)
    assert "points at the engine" in verdict.advice[0]
    assert "1 float layer in 16 bits (int16)" in verdict.advice[0]
    assert "--target onnxruntime" in verdict.advice[0]
    assert not any("recipe" in line or "[compress]" in line for line in verdict.advice)


def test_a_fast_tier_takes_the_blame_where_a_target_passes_without_it():
    verdict = conclude(path_results({CPU: 0.2, RUNTIME: 0.005}), THREE_WAY, layers=LAYERS, recipe="2:4+fast:0.875")
    assert verdict.advice[0].endswith("with its fast tier, and onnxruntime does without. Try the recipe 2:4.")
    assert not any("--target" in line for line in verdict.advice)


def test_a_fold_that_ran_on_one_engine_does_not_blame_it():
    fold = path_results({("cpu", "fold 1"): 0.2})
    verdict = conclude(path_results({CPU: 0.005, RUNTIME: 0.005}), THREE_WAY, walk_forward=fold, layers=LAYERS)
    assert 'add "third" to [compress] keep_float' in verdict.advice[0]


@pytest.mark.parametrize(
    ("recipe", "searched", "advised"),
    [
        ("int8", False, ["Try the recipe auto."]),
        ("int8", True, []),
        ("2:4", False, ["Try the recipe int8 or auto."]),
        ("structured:0.5", True, ["Try the recipe structured:0.25 or int8."]),
        ("structured:0.5+2:4", True, ["Try the recipe structured:0.5 or 2:4 or int8."]),
        ("lottery:1", True, ["Try the recipe int8."]),
        ("2:4+fast:0.875", False, ["Try the recipe 2:4 or int8 or auto."]),
        ("structured:0.5+fast:0.9", True, ["Try the recipe structured:0.5 or structured:0.25 or int8."]),
        ("none+fast:0.875", True, []),
    ],
)
def test_the_recipe_in_use_is_never_advised(recipe, searched, advised):
    tried = [CandidateRecord(recipe)] * searched
    verdict = conclude(path_results({CPU: 0.2}), THREE_WAY, layers=LAYERS, recipe=recipe, candidates=tried)
    assert [line for line in verdict.advice if "recipe" in line] == advised


@pytest.mark.parametrize(("layers", "said"), [(LAYERS, False), (LAYERS[:1], True)])
def test_half_precision_is_noted_only_for_float_layers(layers, said):
    runs = {"cpu": [{"precision": "fp16"}] * 2}
    verdict = conclude(path_results({CPU: 0.005}), THREE_WAY, layers=layers, engine_layers=runs)
    assert verdict.notes == ["The cpu engine runs 2 float layers in 16 bits (fp16)."] * said
