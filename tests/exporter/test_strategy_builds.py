"""Each kind of rule, from a checkpoint to a release that is served and monitored."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from small_job import Project, run

from sparsegate import engines
from sparsegate.parity.data import arrays
from sparsegate.parity.proof import world

pytestmark = pytest.mark.slow

CODE = """
import numpy as np
from torch import nn

def model():
    return nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

class Model(nn.Sequential):
    def __init__(self):
        super().__init__(*model())

def over_the_spread(outputs, book):
    return np.sign(outputs[:, 0]) * (abs(outputs[:, 0]) > 50 * (book.ask - book.bid))

def size(outputs):
    return outputs[:, 0].clip(-2, 2)

def buffered(outputs, book):
    return (-outputs[:, 0]).argsort().argsort() < np.where(book.position > 0, 7, 5)

def peeks(outputs, book):
    return np.sign(book.mid.diff(-1).fillna(0))
"""
CONFIG = """
[model]
class = "own.py:Model"
input_shape = [3]
[data]
path = "book.parquet"
features = ["a", "b", "c"]
horizon = 1
[compress]
effort = 0.05
[decision]
"""


def project_with(folder, decision):
    market, own = world.draw_bars(20, 1000, np.random.default_rng(0)), {}
    frame = pd.DataFrame(market.features, columns=list("abc")).assign(bid=market.bid, ask=market.ask)
    frame.assign(ts=pd.to_datetime(market.times, utc=True), symbol=np.array(market.symbols)[market.symbol]).to_parquet(
        folder / "book.parquet"
    )
    exec(CODE, own)
    torch.manual_seed(0)
    model, x = own["Model"](), torch.tensor(market.features[:500])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        (model(x)[:, 0] - x @ torch.tensor(world.SIGNAL)).square().mean().backward()
        optimizer.step()
    project = Project(folder)
    torch.save(model.state_dict(), project.checkpoint)
    (folder / "own.py").write_text(CODE)
    project.config.write_text(CONFIG + decision + "\n")
    return project


@pytest.mark.parametrize(
    ("decision", "shown"),
    [
        ('function = "own.py:over_the_spread"', "Decision agreement"),
        ('function = "own.py:size"\ntolerance = 0.1', "tolerance 0.1"),
        ("top = 4\nbottom = 4", "rank correlation"),
        ('function = "own.py:buffered"\nacross = "symbols"', "Basket overlap"),
    ],
)
def test_it_is_released_and_monitored(tmp_path, decision, shown):
    project = project_with(tmp_path, decision)
    built = project.build("--recipe", "int8", "--target", "cpu")
    assert (built.code, shown in built.text) == (0, True), built.text
    watched = run("monitor", project.out, "--data", project.book, "--config", project.config)
    assert watched.code == 0, watched.text
    if decision.startswith("top"):
        day = pd.read_parquet(project.book).query("ts == ts.max()")
        with engines.load(project.out) as engine:
            scores = engine(day[["a", "b", "c"]])
            assert engine.decide(scores)[scores[:, 0].argsort()].tolist() == [-1] * 4 + [0] * (len(day) - 8) + [1] * 4
        assert json.loads((project.current / "parity.json").read_text())["rules"]["decision"]["top"] == 4
        assert "Rank correlation" in (project.current / "report.html").read_text()


def test_auto_chooses_by_baskets_and_offers_no_fast_tier(tmp_path):
    project = project_with(tmp_path, "top = 4")
    built = project.build("--target", "cpu")
    assert built.code == 0, built.text
    verdict = json.loads((project.current / "parity.json").read_text())
    assert "fast" not in [tier["name"] for tier in verdict["tiers"]]
    assert all(own["agreement"] >= 0.95 for own in verdict["candidates"] if own["status"] == "pass")
    assert any("Basket overlap" in own["note"] for own in verdict["candidates"])


def test_a_ranking_is_built_from_a_sample_of_long_data_with_folds(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 4000)
    built = project_with(tmp_path, "top = 4\nbottom = 4\n[build]\nwalk_forward = 2").build("--recipe", "int8")
    assert (built.code, "took a sample" in built.text, "Folds" in built.text) == (0, True, True), built.text


@pytest.mark.parametrize(
    ("decision", "message"), [('function = "own.py:peeks"', "looks ahead"), ("top = 20", "needs 21 or more")]
)
def test_a_rule_that_cannot_be_gated_is_refused_before_any_compression(tmp_path, decision, message):
    project = project_with(tmp_path, decision)
    built = project.build()
    assert (built.code, message in built.text) == (2, True), built.text
    assert not (tmp_path / "sparsegate.ledger").exists()
