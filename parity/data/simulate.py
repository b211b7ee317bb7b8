"""A simulated order book whose features really predict its mid."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

HORIZON = 20  # rows that the label looks ahead
TICK = 0.01
FLAT_MOVE = 0.03  # about a third of the moves over HORIZON are smaller
MEMORIES = (60, 40, 25, 15, 8, 4)  # rows over which each hidden pressure fades


def simulate_book(rows: int, seed: int, features: int = 32) -> pd.DataFrame:
    """Columns ts, bid, ask, f_000... and label (0, 1, 2 for down, flat, up over the next HORIZON rows).

    Slow hidden pressures push the mid, and each feature is a noisy mix of them. The mix does not depend on `seed`,
    so another seed gives another day of the same market.
    """
    rng = np.random.default_rng(seed)
    total = rows + HORIZON
    pressure = np.stack([_fading_noise(rng, total, memory) for memory in MEMORIES], axis=1)
    drift = np.tanh(pressure[:, 0] + 0.6 * pressure[:, 1]) + 0.25 * pressure[:, 2] * np.abs(pressure[:, 3])
    # The pressure on row t moves the mid between t and t + 1, never on row t itself.
    steps = 3e-5 * np.r_[0, drift[:-1]] + 6e-5 * rng.standard_normal(total)
    bid = np.floor(100 * np.exp(np.cumsum(steps)) / TICK) * TICK
    ask = bid + TICK * (1 + (rng.random(total) < 0.2))
    mid = (bid + ask) / 2
    move = np.round(mid[HORIZON:] - mid[:rows], 6)

    mix = np.random.default_rng(0).standard_normal((features, len(MEMORIES)))
    mix /= np.linalg.norm(mix, axis=1, keepdims=True)
    values = (pressure[:rows] @ mix.T).astype(np.float32)
    values += 0.2 * rng.standard_normal(values.shape, dtype=np.float32)

    waits = pd.to_timedelta(np.cumsum(1 + rng.exponential(2e5, rows)).astype(np.int64), unit="us")
    quotes = {"ts": pd.Timestamp("2024-01-02 14:30Z") + waits, "bid": bid[:rows].round(2), "ask": ask[:rows].round(2)}
    label = 1 + (move > FLAT_MOVE).astype(np.int64) - (move < -FLAT_MOVE)
    return pd.DataFrame(quotes | {f"f_{i:03}": column for i, column in enumerate(values.T)} | {"label": label})


def _fading_noise(rng: np.random.Generator, rows: int, memory: int) -> NDArray[np.float64]:
    """A stationary first-order autoregression with unit variance."""
    kernel = np.exp(-np.arange(8 * memory) / memory)
    return np.convolve(rng.standard_normal(rows + len(kernel) - 1), kernel / np.linalg.norm(kernel), "valid")
