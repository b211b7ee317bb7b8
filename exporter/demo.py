"""A small model trained on a simulated book, written out as a user would bring one."""

from pathlib import Path

import torch
from torch import nn

from sparsegate.exporter.preflight import DEMO_CLASS
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.data.market import SIMULATED
from sparsegate.parity.data.simulate import HORIZON, simulate_book

FEATURES, TRAINED_SHARE, STEPS = 32, 0.6, 400
CONFIG = """\
[model]
class = "{model}"
args = {{ width = {width} }}
input_shape = [{features}]

[data]
path = "book.parquet"
time = "ts"
bid = "bid"
ask = "ask"
features = "f_*"
label = "label"
horizon = {horizon}
trained_until = {until:%Y-%m-%dT%H:%M:%S.%fZ}

[decision]
positions = [-1, 0, 1]

[build]
recipe = "2:4"

[compress]
samples = {rows}  # a short distillation
"""


class DemoModel(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        for fan_in in (FEATURES, width, width):
            self.extend([nn.Linear(fan_in, width), nn.BatchNorm1d(width), nn.ReLU()])
        self.append(nn.Linear(width, 3))


def write_demo(folder: Path, rows: int = 100_000, width: int = 256, progress: Progress = silent) -> Path:
    """Write ckpt.pt, ckpt.toml and book.parquet, and return the checkpoint's path."""
    folder.mkdir(parents=True, exist_ok=True)
    book, seen = simulate_book(rows, seed=0, features=FEATURES), int(rows * TRAINED_SHARE)
    known = book[: seen - HORIZON]
    features = torch.tensor(known.filter(like="f_").to_numpy("float32"))
    labels = torch.tensor(known["label"].to_numpy("int64"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = DemoModel(width)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS)
        for step in range(STEPS):
            batch = torch.randint(len(features), (256,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
            progress("Training the demo's model", step / STEPS)
    book.assign(symbol=SIMULATED).to_parquet(folder / "book.parquet")
    torch.save(model.state_dict(), folder / "ckpt.pt")
    config = CONFIG.format(
        model=DEMO_CLASS, rows=rows, width=width, features=FEATURES, horizon=HORIZON, until=book["ts"][seen]
    )
    (folder / "ckpt.toml").write_text(config)
    return folder / "ckpt.pt"
