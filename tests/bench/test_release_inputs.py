from types import SimpleNamespace

import numpy as np
import pytest
from tiered_models import TieredModel

from sparsegate.bench.release import in_range
from sparsegate.engines.engine import Options
from sparsegate.parity.errors import BadInput


def test_a_release_is_timed_on_the_samples_that_its_first_tier_answers(tmp_path):
    model = TieredModel(tmp_path, (1.5,), Options(window=3, features_first=True))
    release, x = SimpleNamespace(spec=model.spec, folder=tmp_path), model.samples(30)
    expected = [sample for sample in x if model.tier_of(sample) == 0]
    assert 0 < len(expected) < len(x)
    np.testing.assert_array_equal(in_range(release, x), expected)
    with pytest.raises(BadInput, match="beyond the proven range"):
        in_range(release, x + 100)
