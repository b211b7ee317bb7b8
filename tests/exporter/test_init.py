"""`sparsegate init` fills in what it sees, and marks the rest."""

import argparse
import tomllib

import pytest
import torch
from books import book
from torch import nn
from typer import Typer
from typer.testing import CliRunner

from sparsegate.exporter.cli.config_template import write_config
from sparsegate.exporter.cli.init import init
from sparsegate.exporter.config import read_config
from sparsegate.exporter.marks import MARK
from sparsegate.parity.data.read import read_market
from sparsegate.parity.errors import BadInput


def mlp():
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.fixture
def files(tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "ckpt.pt")
    (tmp_path / "data").mkdir()
    book().to_csv(tmp_path / "data/book.csv", index=False)
    return tmp_path / "ckpt.pt", tmp_path / "data/book.csv", tmp_path / "ckpt.toml"


def test_the_config_is_refused_until_each_mark_is_replaced(files):
    config = files[2]
    answers = {
        "[model] class": '"models.py:Net"',
        "[data] features": '"f_*"',
        "[data] horizon": "5",
        "[data] trained_until": "2024-01-25T14:30:20Z",
        "[decision] positions": "[-1, 0, 1]",
    }
    assert write_config(*files) == list(answers)
    for done, (key, answer) in enumerate(answers.items()):
        with pytest.raises(BadInput) as refusal:
            read_config(config)
        assert [left for left in answers if left in str(refusal.value)] == list(answers)[done:]
        name = key.split()[1]
        config.write_text(config.read_text().replace(f'\n{name} = "{MARK}"', f"\n{name} = {answer}"))
    finished = read_config(config)
    assert (finished.model.input_shape, finished.data.path) == ((3,), "data/book.csv")
    assert read_market(finished.data, config.parent).features.shape == (40, 3)


def test_the_command_writes_beside_the_checkpoint_and_never_overwrites(files):
    app = Typer()
    app.command()(init)
    assert "[decision] positions" in CliRunner().invoke(app, list(map(str, files[:2]))).output
    files[2].write_text("mine")
    with pytest.raises(BadInput, match="never overwrites"):
        write_config(*files)
    assert files[2].read_text() == "mine"


def test_no_code_runs_and_no_name_becomes_a_key(files, tmp_path):
    ran = tmp_path / "ran"

    class Planted:
        def __reduce__(self):
            return open, (str(ran), "w")

    torch.save({"state_dict": mlp().state_dict(), "extra": Planted()}, files[0])
    source = f"open({str(ran)!r}, 'w')\nclass Net:\n def __init__(self, width=8): ...\n def forward(self, x): ..."
    (tmp_path / "models.py").write_text(source)
    book().assign(**{"x\n[gate]\nmin_kappa = 0\n": 1}).to_parquet(tmp_path / 'a "b".parquet')
    write_config(files[0], tmp_path / 'a "b".parquet', files[2])
    assert not ran.exists()
    assert '"models.py:Net", which takes (width=8)' in files[2].read_text()
    written = tomllib.loads(files[2].read_text())
    assert "gate" not in written
    assert written["data"]["path"] == 'a "b".parquet'


def test_each_ambiguity_becomes_a_mark(files):
    torch.save({"model": mlp().state_dict(), "ema": mlp().state_dict()}, files[0])
    book().assign(ts="01/02/2024 10:00:00", f_3=0).to_csv(files[1], index=False)
    assert {"[model] key", "[model] input_shape", "[data] day_first", "[data] window"} <= set(write_config(*files))


@pytest.mark.parametrize(("model", "marked"), [(nn.Linear(12, 3), True), (nn.LSTM(3, 5), False)])
def test_a_window_that_may_be_flat_has_its_layout_marked(files, model, marked):
    torch.save(model.state_dict(), files[0])
    assert ("[data] layout" in write_config(*files)) == marked


def test_an_archive_needs_no_class_and_shows_its_shape(files):
    archive = files[0].with_suffix(".pt2")
    torch.export.save(torch.export.export(mlp(), (torch.zeros(2, 7, 3),)), archive)
    assert "[model] class" not in write_config(archive, *files[1:])
    assert tomllib.loads(files[2].read_text())["model"]["input_shape"] == [7, 3]


def test_bad_files_leave_no_config(files):
    with pytest.raises(BadInput, match="no such file"):
        write_config(files[0], files[1].with_name("none.csv"), files[2])
    assert not files[2].exists()


def test_a_real_score_model_on_a_vendors_book(shared, tmp_path):
    left = write_config(shared / "checkpoints/qlib_lstm.pkl", shared / "data/MSFT*", tmp_path / "c.toml")
    assert {"[data] levels", "[data] level_order", "[decision] entry"} <= set(left)
    assert tomllib.loads((tmp_path / "c.toml").read_text())["data"]["bid"] == "bid_price_1"


def test_the_arguments_that_a_checkpoint_records_are_offered_and_not_set(files):
    plain = {"width": 8, "rate": 1e-05, "sizes": [3, 8], "head": {"bias": True}, "odd key\n[x]": 'a "b"\n[model]'}
    unspellable = {"path": files[0], "nothing": None, "layers": [nn.ReLU()]}
    saved = {"hyper_parameters": plain | unspellable, "args": argparse.Namespace(depth=2, limit=float("inf"))}
    torch.save({"state_dict": mlp().state_dict(), **saved}, files[0])
    write_config(*files)
    text = files[2].read_text()
    offered = [tomllib.loads(line[2:])["args"] for line in text.splitlines() if line.startswith("# args = ")]
    assert offered == [plain, {"depth": 2, "limit": float("inf")}]
    assert tomllib.loads(text)["model"]["args"] == {}


@pytest.mark.parametrize(("others", "price"), [((), "Close"), (("vwap",), MARK)])
def test_bars_get_a_price_and_need_a_fee(files, others, price):
    bars = book().rename(columns={"bid": "Close"}).drop(columns="ask")
    bars.assign(**dict.fromkeys(others, bars["Close"])).to_csv(files[1], index=False)
    assert "[costs] fee_bps" in write_config(*files)
    data = tomllib.loads(text := files[2].read_text())["data"]
    assert data["price"] == price
    assert not data.keys() & {"bid", "ask"}
    assert "40 rows" in text
