from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegate.exporter.pipeline.candidate import Variant
from sparsegate.exporter.pipeline.search import Outcome, best


def outcome(latency, size, status="pass", agreement=0.97):
    return Outcome(Variant(), None, SimpleNamespace(status=status, agreement=agreement), latency, size)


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
