"""A user's folder whose model class lives in its own files, as opposed to an installed package."""

from pathlib import Path

import torch

from sparsegate.parity.data.simulate import HORIZON, simulate_book
from sparsegate.parity.user_code import load_callable

FEATURES = 32
BLOCKS = """
from torch import nn

def block(inputs, outputs):
    return [nn.Linear(inputs, outputs), nn.ReLU()]
"""
MODEL = """
import os
import signal

from torch import nn
from own_model_blocks import block

def kill_first_worker():
    mark = os.environ.get("KILL_FIRST_WORKER")  # set only for a test's own cluster
    if mark and not os.path.exists(mark):
        os.mkdir(mark)
        os.kill(os.getpid(), signal.SIGKILL)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*block(32, 32), *block(32, 32), nn.Linear(32, 3))

    def forward(self, x):
        kill_first_worker()
        return self.body(x)
"""
CONFIG = """
[model]
class = "net.py:Net"
input_shape = [32]

[data]
path = "book.parquet"
time = "ts"
bid = "bid"
ask = "ask"
features = "f_*"
label = "label"
horizon = {horizon}

[decision]
positions = [-1, 0, 1]

[compress]
effort = 0.01
batch_size = 64
samples = 640
distillation_rate = 0.01
retrain_samples = 640
"""


def write_folder(folder: Path, rows: int = 12_000) -> Path:
    """Returns the checkpoint. init.pt holds the weights that its training began with."""
    folder.mkdir(exist_ok=True)
    (folder / "own_model_blocks.py").write_text(BLOCKS)
    (folder / "net.py").write_text(MODEL)
    (folder / "ckpt.toml").write_text(CONFIG.format(horizon=HORIZON))
    book = simulate_book(rows, seed=0, features=FEATURES)
    book["ask"] += 0.1 * (book.index // 1000 % 2)  # two regimes, told apart by their spreads
    book.to_parquet(folder / "book.parquet")
    torch.manual_seed(0)
    model = load_callable("net.py:Net", folder)()
    torch.save(model.state_dict(), folder / "init.pt")
    known = book[: rows // 2]
    inputs, labels = torch.tensor(known.filter(like="f_").to_numpy("f")), torch.tensor(known["label"].to_numpy("int64"))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.save(model.state_dict(), folder / "ckpt.pt")
    return folder / "ckpt.pt"
