"""The projects in tests/fixtures: a checkpoint, its config, its ledger and a release that an earlier sparsegate made.

They are never written again: a new format adds a folder. The book is not stored, since a seed gives it. To start
one, run this file on a folder that has networks.py and NAME/ckpt.toml, then `sparsegate build ckpt.pt` in each NAME.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from sparsegate.engines.release.manifest import MANIFEST, SEAL, hash_files, sha256

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"
NETWORKS = {"mlp": "Mlp", "lstm": "ConvLstm"}
ROWS, TRAINED_ROWS, FEATURES, HORIZON = 40_000, 16_000, 8, 10


def book(rows=ROWS):
    """A row a second. Two slow pressures push the mid, and each feature is a noisy mix of them.

    More `rows` continue the same book.
    """
    pressures, noise, moves, mix = np.random.default_rng(1).spawn(4)
    fading = np.exp(-np.arange(80) / 10)
    shocks = pressures.standard_normal((rows + len(fading) - 1, 2)).T
    pressure = np.stack([np.convolve(shock, fading / np.linalg.norm(fading), "valid") for shock in shocks], 1)
    steps = 0.01 * np.r_[0, np.tanh(pressure[:-1].sum(1))] + 0.01 * moves.standard_normal(rows)
    bid = (100 + np.cumsum(steps)).round(2)
    values = pressure @ mix.standard_normal((2, FEATURES)) / 2**0.5 + 0.2 * noise.standard_normal((rows, FEATURES))
    quotes = {
        "ts": pd.date_range("2024-01-02 09:00Z", periods=rows, freq="s"),
        "bid": bid,
        "ask": (bid + 0.01).round(2),
    }
    return pd.DataFrame(quotes | {f"f_{i}": column for i, column in enumerate(values.round(4).astype("f").T)})


def stored_project(name, folder, rows=ROWS):
    """A private copy of the project `name`, with its book, as a small_job.Project."""
    from small_job import Project

    project = Project(shutil.copytree(FORMAT_1 / name, folder / name, symlinks=True))
    shutil.copy(FORMAT_1 / "networks.py", folder)
    book(rows).to_parquet(project.book)
    return project


def amend(project, **fields):
    """Seal the release again, with other fields in its manifest and whatever files it now has."""
    folder = project.current
    manifest = json.loads((folder / MANIFEST).read_text()) | fields | {"files": hash_files(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest, default=lambda value: value.model_dump()))
    (folder / SEAL).write_text(sha256(folder / MANIFEST))


def train(model, window):
    import torch

    known = book(TRAINED_ROWS)
    rows = torch.tensor(known.filter(like="f_").to_numpy())
    move = torch.tensor((known["bid"].shift(-HORIZON) - known["bid"]).to_numpy())
    labels = 1 + (move > 0.025).long() - (move < -0.025).long()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(200):
        last = torch.randint(window, TRAINED_ROWS - HORIZON, (128,))
        samples = rows[last[:, None] + torch.arange(1 - window, 1)].squeeze(1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(samples), labels[last]).backward()
        optimizer.step()


if __name__ == "__main__":
    import torch

    root = Path(sys.argv[1])
    networks = runpy.run_path(root / "networks.py")
    for name, window in (("mlp", 1), ("lstm", networks["WINDOW"])):
        torch.manual_seed(0)
        model = networks[NETWORKS[name]]()
        train(model, window)
        torch.save(model.state_dict(), root / name / "ckpt.pt")
        book().to_parquet(root / name / "book.parquet")
