"""The peak memory and the CPU time of a whole build, on simulated daily files of any length.

    python -m sparsegate.bench.size 5_000_000 50_000_000

A row takes about 1.1 kB of TMPDIR while it is measured: its file, and the build's own copy.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic
from typing import Annotated

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import typer
from torch import nn

from sparsegate.parity.data.simulate import HORIZON, simulate_book

FEATURES, WIDTH, DAY_ROWS, TRAINED_SHARE = 100, 32, 100_000, 0.6
DISTINCT_DAYS = 4  # that are simulated in full. Each file is one of them, with its own noise
FIRST_DAY = pd.Timestamp("2024-01-02")
CONFIG = """\
[model]
class = "sparsegate.bench.size:model"
input_shape = [{features}]

[data]
path = "days"
features = "f_*"
horizon = {horizon}
trained_until = {until:%Y-%m-%d}

[decision]
positions = [-1, 0, 1]

[build]
recipe = "int8"
"""


def model() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 3))


def write_project(folder: Path, rows: int) -> Path:
    """Write the daily files, a trained model and its config. Returns the checkpoint's path."""
    (folder / "days").mkdir()
    books, days = [simulate_book(DAY_ROWS, seed, FEATURES) for seed in range(DISTINCT_DAYS)], -(-rows // DAY_ROWS)
    random = np.random.default_rng(0)
    noise = 0.2 * random.standard_normal(20 * DAY_ROWS, np.float32)
    for day in range(days):
        book = books[day % DISTINCT_DAYS][: rows - day * DAY_ROWS]
        columns = {"ts": book["ts"] + pd.Timedelta(days=day), "bid": book["bid"], "ask": book["ask"]}
        for name, start in zip(
            book.filter(like="f_").columns, random.integers(19 * DAY_ROWS, size=FEATURES), strict=True
        ):
            columns[name] = book[name] + noise[start : start + len(book)]
        file = folder / "days" / f"{FIRST_DAY + pd.Timedelta(days=day):%Y-%m-%d}.parquet"
        pq.write_table(pa.table(columns), file, compression="none", use_dictionary=False, write_statistics=False)
    torch.save(_trained(books[0]).state_dict(), folder / "ckpt.pt")
    until = FIRST_DAY + pd.Timedelta(days=round(TRAINED_SHARE * days) - 1)
    (folder / "ckpt.toml").write_text(CONFIG.format(features=FEATURES, horizon=HORIZON, until=until))
    return folder / "ckpt.pt"


def _trained(book: pd.DataFrame) -> nn.Module:
    torch.manual_seed(0)
    features, labels = torch.tensor(book.filter(like="f_").to_numpy("float32")), torch.tensor(book["label"].to_numpy())
    trained = model()
    optimizer = torch.optim.AdamW(trained.parameters(), 3e-3)
    for batch in torch.randint(len(book), (300, 256)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(trained(features[batch]), labels[batch]).backward()
        optimizer.step()
    return trained


def measure(rows: int) -> str:
    """A row of the table. The peak is the build's resident set, mapped pages included."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, since a child's peak starts from its parent's.
        subprocess.run([sys.executable, "-m", __spec__.name, str(rows), "--write", name], check=True)
        command = [sys.executable, "-c", "from sparsegate.exporter.cli import main; main()", "build", "ckpt.pt"]
        started = monotonic()
        with subprocess.Popen([*command, "--target", "cpu"], cwd=folder, stdout=sys.stderr) as build:
            _, status, usage = os.wait4(build.pid, 0)
        seconds, cpu = monotonic() - started, usage.ru_utime + usage.ru_stime
        outcome = {0: "released", 1: "refused"}.get(os.waitstatus_to_exitcode(status), "error")
        return f"| {rows:,} | {usage.ru_maxrss * 1024 / 1e9:.2f} | {cpu:.0f} | {seconds:.0f} | {outcome} |"


def main(
    rows: list[int], write: Annotated[Path | None, typer.Option(help="Only write the files, into this folder.")] = None
) -> None:
    if write:
        write.mkdir(parents=True, exist_ok=True)
        write_project(write, rows[0])
        return
    print("| Rows | Peak memory, GB | CPU, s | Wall clock, s | Build |\n|---|---|---|---|---|", flush=True)
    for count in rows:
        print(measure(count), flush=True)


if __name__ == "__main__":
    typer.run(main)
