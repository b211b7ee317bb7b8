"""The documented ways to call the engine with no Python on the path."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sparsegate import engines

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def served(project):
    """A release, samples whose last is spoiled, and the outputs for the others."""
    engine = engines.load(project.out, target="cpu")
    samples = np.random.default_rng(0).standard_normal((20, *engine.input_shape), np.float32)
    samples[-1].flat[0] = np.nan
    return project.out, samples, engine(samples[:-1])


def test_a_numba_loop(served, tmp_path):
    release, samples, expected = served
    np.save(tmp_path / "features.npy", samples)
    printed = subprocess.check_output([sys.executable, EXAMPLES / "quote_loop.py", release, tmp_path / "features.npy"])
    assert list(map(int, printed.split())) == [*expected.argmax(1), -1]
