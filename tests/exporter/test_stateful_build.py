"""A model with a state is gated over whole stretches, in order."""

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from small_job import Project
from torch import nn

from sparsegate import engines
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.job import Job
from sparsegate.exporter.monitor import LiveLog, monitor_release
from sparsegate.parity.data import arrays

ROWS, GAP, SEEN = 9000, 1500, 2500
CONFIG = f"""
[model]
class = "{__file__}:Averages"
input_shape = [4]
output = 0
state = 1
[data]
path = "book.parquet"
features = "f_*"
trained_until = {{until}}
[decision]
entry = 0.3
[compress]
effort = 0.02
"""


class Averages(nn.Module):
    """Its score is its row's first feature, less a slow average."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 16), nn.Linear(16, 1)
        self.register_buffer("drift", torch.zeros(()))

    def forward(self, x, average=None):
        hidden = self.embed(x).relu()
        average = 0.99 * (0 * hidden if average is None else average) + 0.01 * hidden + self.drift
        return x[:, :1] - self.head(average), average


@pytest.fixture
def project(tmp_path):
    random, project = np.random.default_rng(0), Project(tmp_path)
    features = pd.DataFrame(random.normal(size=(ROWS, 4))).ewm(alpha=0.3).mean().astype("f").add_prefix("f_") * 2.4
    mid = 100 + np.cumsum(0.004 * np.roll(features.f_0, 1) + 0.002 * random.normal(size=ROWS))
    times = pd.Timestamp("2024-03-04", tz="UTC") + pd.to_timedelta(
        np.arange(ROWS) + 9999 * (np.arange(ROWS) >= GAP), "s"
    )
    features.assign(ts=times, bid=mid - 0.001, ask=mid + 0.001).to_parquet(project.book)
    torch.manual_seed(0)
    model = Averages()
    model.head.weight.data.fill_(0.1)
    torch.save(model.state_dict(), project.checkpoint)
    project.config.write_text(CONFIG.format(until=times[SEEN].isoformat()))
    return project


@pytest.mark.slow
def test_a_release_streams_as_the_users_loop_runs_and_can_be_monitored(project):
    ran = project.build("--recipe", "int8")
    assert ran.code == 0, ran.text
    model, state, expected = Averages().requires_grad_(False), None, []
    model.load_state_dict(torch.load(project.checkpoint))
    rows = pd.read_parquet(project.book).filter(like="f_").to_numpy("f")[GAP:]
    for row in torch.tensor(rows):
        score, state = model(row[None], state)
        expected.append(score[0].numpy())
    for target in ("cpu", "onnxruntime"):
        stream = engines.load(project.out, target).stream()
        scores = np.array([stream.push(row) for row in rows])
        assert abs(scores - expected).mean() < 0.005

    log = LiveLog(project.folder / "log.parquet", ["score"])
    for logged, is_right in ((scores, True), (rows[:, :1], False)):
        pd.read_parquet(project.book)[GAP:].assign(score=logged).to_parquet(log.path)
        report = monitor_release(project.out, project.book, project.checkpoint, log=log)
        assert (report.live.outputs is None) == is_right


@pytest.mark.parametrize("chunk", [arrays.CHUNK_ROWS, pytest.param(2048, marks=pytest.mark.slow)])
def test_an_error_that_only_builds_up_is_refused(project, chunk, monkeypatch):
    """Each step moves the score by 0.005, and a stretch by 0.5."""
    monkeypatch.setattr(arrays, "CHUNK_ROWS", chunk)
    job, candidate = Job.open(project.checkpoint), project.folder / "candidate.onnx"
    examples = job.samples(job.split.calibration).spread(32)
    job.dense.drift += 0.003
    export_onnx(job.dense, examples, candidate)
    assert onnx.load(candidate).graph.input[0].type.tensor_type.shape.dim[1].dim_value == 4 + 16
    ran = project.gate(candidate, "--target", "onnxruntime")
    assert ran.code == 1, ran.text
    assert "Decision agreement" in ran.text
    assert "raised" not in ran.text
    assert (job.market is job.stored) == (chunk > ROWS)


class Holds(Averages):
    def __init__(self):
        super().__init__()
        self.hour = nn.Embedding(6, 1)

    def forward(self, x, hour, held, average=None):
        score, average = super().forward(x, average)
        return score + 0.05 * self.hour(hour) + 0.1 * held, average


@pytest.mark.slow
def test_an_ensemble_with_a_category_and_its_position_is_released_by_default(project):
    book = pd.read_parquet(project.book).assign(hour=np.arange(ROWS) // 50 % 6)
    book.to_parquet(project.book)
    members = [Holds().requires_grad_(False) for _ in range(2)]
    for member, path in zip(members, (project.checkpoint, project.folder / "other.pt"), strict=True):
        torch.save(member.state_dict(), path)
    keys = """inputs = { x = "f_*", hour = { columns = "hour", integer = true }, held = ["@position"] }
    ensemble = ["*.pt"]
    average = "outputs"
    """
    text = project.config.read_text().replace(":Averages", ":Holds").replace('features = "f_*"', "")
    project.config.write_text(text.replace("input_shape = [4]", keys) + "[build]\nsearch_minutes = 0.001\n")
    ran = project.build("--target", "cpu")
    assert ran.code == 0, ran.text

    engine = engines.load(project.out)
    stream, held, states, same = engine.stream(), 0.0, [None, None], []
    for row in torch.tensor(book[list(engine.feature_names)].to_numpy("f")[:GAP, None]):
        inputs = row[:, :4], row[:, 4].long(), torch.tensor([[held]])
        scores, states = zip(*(member(*inputs, own) for member, own in zip(members, states, strict=True)), strict=True)
        held = float((score := sum(scores) / 2).sign() * (score.abs() > 0.3))
        same.append(engine.decide(stream.push(row[0].numpy())) == held)
    assert np.mean(same) > 0.98
