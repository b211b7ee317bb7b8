from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.pipeline.candidate import Variant
from sparsegate.exporter.pipeline.evaluator import likely_to_pass
from sparsegate.exporter.pipeline.search import Outcome, best, main_tier
from sparsegate.parity.gate.bounds import Interval
from sparsegate.parity.gate.checks import check


def outcome(latency, size, status="pass", agreement=0.97):
    checks = [SimpleNamespace(status=status, key="min_agreement")]
    return Outcome(Variant(), None, SimpleNamespace(status=status, agreement=agreement, checks=checks), latency, size)


DENSE = outcome(100, 4000, agreement=1.0)


def test_within_timing_noise_the_smaller_model_wins():
    small, quick = outcome(21, 500), outcome(20, 1000)
    assert best([DENSE, quick, small]) is small
    assert best([DENSE, quick, outcome(30, 500)]) is quick


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.builds(outcome, st.floats(1, 200), st.integers(1, 4000), st.sampled_from(["pass", "inconclusive"]))))
def test_the_choice_passes_and_is_never_slower_than_the_dense_model(others):
    chosen = best([DENSE, *others])
    assert chosen.passes
    assert chosen.latency <= DENSE.latency
    assert all(chosen.latency <= 1.1 * other.latency for other in others if other.passes)


def test_a_fast_tier_wins_only_if_its_p99_stays_near_that_of_the_best_single_model():
    def with_p99(p99, latency, fast=0.0):
        return replace(outcome(latency, 1000), p99=p99, variant=Variant(fast=fast))

    main, fast = with_p99(50, 40), with_p99(59, 12, fast=0.875)
    assert best([DENSE, main, fast]) is fast
    assert best([DENSE, main, with_p99(61, 12, fast=0.875)]) is main
    assert best([DENSE, main, fast, narrow := with_p99(30, 25)]) is narrow


@pytest.mark.parametrize(
    ("key", "pnl", "likely"),
    [
        ("pnl_margin", (0.2, -1.0, 1.4), True),
        ("pnl_margin", (0.2, -1.6, 1.4), False),
        ("pnl_margin", (1.1, 0.9, 1.3), False),
        ("min_kappa", (0.2, -1.0, 1.4), False),
    ],
)
def test_only_a_bound_on_pnl_may_be_in_doubt_and_only_a_little(key, pnl, likely):
    found = check("", key, "money", Interval(*pnl), "within", 1.0)
    assert likely_to_pass(SimpleNamespace(status=found.status, checks=[found])) == likely


@pytest.mark.parametrize(("latency", "status", "stays"), [(46, "pass", True), (50, "pass", False), (40, "fail", False)])
def test_the_main_tier_stays_two_four_where_that_passes_and_is_nearly_as_fast(latency, status, stays):
    int8, sparse = outcome(40, 1000), replace(outcome(latency, 500, status), variant=Variant(Recipe(two_four=True)))
    assert main_tier([DENSE, int8, sparse]) is (sparse if stays else int8)


@pytest.mark.parametrize(("recipe", "wins"), [("int8", True), ("2:4", True), ("structured:0.5", False)])
def test_a_small_doubt_about_pnl_does_not_give_up_on_a_mild_recipe(recipe, wins):
    found = check("", "pnl_margin", "money", Interval(0.2, -1.0, 1.4), "within", 1.0)
    judgement = SimpleNamespace(status=found.status, agreement=0.98, checks=[found])
    doubted = Outcome(Variant.parse(recipe), None, judgement, 20, 500)
    assert best([DENSE, doubted]) is (doubted if wins else DENSE)
