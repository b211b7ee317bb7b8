"""Networks from the literature go from a checkpoint to a release on `cpu`, as they are written."""

import platform

import numpy as np
import pandas as pd
import pytest
import torch
from published import FEATURES, ON_ROWS, ON_WINDOWS, WINDOW
from published.forecasting import TemporalFusion
from small_job import Project

from sparsegate import engines
from sparsegate.engines.cpu import isa
from sparsegate.exporter.compress.structured import prune_structured
from sparsegate.exporter.pipeline import gate

ROWS, SEEN = 7000, 1500
CONFIG = """
[model]
class = "{kind.__module__}:{kind.__name__}"
input_shape = {shape}
[data]
path = "book.parquet"
features = "f_*"
window = {window}
horizon = 5
trained_until = {until}
[decision]
positions = [-1, 0, 1]
[compress]
effort = 0.02
"""


def book() -> pd.DataFrame:
    """The mid follows f_0 one row later."""
    random = np.random.default_rng(0)
    features = pd.DataFrame(random.normal(size=(ROWS, FEATURES))).ewm(alpha=0.3).mean() * 2.4
    mid = 100 + np.cumsum(0.004 * np.roll(features[0], 1) + 0.002 * random.normal(size=ROWS))
    times = pd.date_range("2024-03-04 09:00", periods=ROWS, freq="1s", tz="UTC")
    return features.astype("f").add_prefix("f_").assign(ts=times, bid=mid - 0.001, ask=mid + 0.001)


def train(model, samples, signal):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    classes = (signal / 0.9).round().clamp(-1, 1).long() + 1
    for rows in torch.randint(SEEN - WINDOW, (80, 64)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(samples[rows]), classes[rows]).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", ON_WINDOWS + ON_ROWS)
def test_it_is_released_on_cpu(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(isa.BY_MACHINE, platform.machine(), [isa.chosen()])  # the others give the same bits
    monkeypatch.setattr(gate, "TIMING_SECONDS", 0.02)
    torch.manual_seed(0)
    project, frame, window = Project(tmp_path), book(), WINDOW if kind in ON_WINDOWS else 1
    rows = torch.tensor(frame.filter(like="f_").to_numpy())
    samples = rows.unfold(0, window, 1).transpose(1, 2).squeeze(1).contiguous()
    model = train(kind(), samples, rows[window - 1 :, 0])
    torch.save(model.state_dict(), project.checkpoint)
    frame.to_parquet(project.book)
    shape, until = list(samples.shape[1:]), frame.ts[SEEN].isoformat()
    project.config.write_text(CONFIG.format(kind=kind, shape=shape, window=window, until=until))

    ran = project.build("--recipe", "int8", "--target", "cpu")
    assert ran.code == 0, ran.text
    with engines.load(project.out, "cpu") as engine, torch.no_grad():
        found, expected = engine(samples[-500:].numpy()), model(samples[-500:]).numpy()
    assert (found.argmax(1) == expected.argmax(1)).mean() >= 0.95


def test_heads_that_share_their_values_do_not_stop_other_layers_from_being_pruned():
    torch.manual_seed(0)
    small = prune_structured(TemporalFusion().eval(), 0.5, torch.randn(64, WINDOW, FEATURES))
    assert (small.qk.out_features, small.after.fc1.out_features) == (32, 8)
