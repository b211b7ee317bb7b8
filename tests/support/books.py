"""Small books for the data tests."""

from pathlib import Path

import numpy as np
import pandas as pd

from sparsegate.parity.data.market import Market
from sparsegate.parity.data.read import read_market
from sparsegate.parity.data.settings import DataSettings

LEVEL_ORDER = ["ask_price", "ask_size", "bid_price", "bid_size"]


def book(rows: int = 40, start: str = "2024-01-25 14:30", seed: int = 0) -> pd.DataFrame:
    """A row every 1.25 s, with prices over a thousand and features that text holds exactly."""
    rng = np.random.default_rng(seed)
    bid = 1100 + rng.integers(0, 50, rows) / 4
    quotes = {"ts": pd.date_range(start, periods=rows, freq="1250ms", tz="UTC"), "bid": bid, "ask": bid + 0.25}
    return pd.DataFrame(quotes | {f"f_{i}": rng.integers(-999, 999, rows) / 16 for i in range(3)})


def read(source: Path | pd.DataFrame, root: Path = Path(), **settings: object) -> Market:
    if not settings.keys() & {"features", "levels", "function"}:
        settings["features"] = "f_*"
    return read_market(DataSettings(**settings), root, source)


def assert_holds(market: Market, frame: pd.DataFrame) -> None:
    assert market.times.tolist() == [stamp.value for stamp in frame.ts]
    assert market.bid.tolist() == frame.bid.tolist()
    assert market.ask.tolist() == frame.ask.tolist()
    assert market.features.dtype == np.float32
    assert market.features.flags.c_contiguous
    np.testing.assert_array_equal(market.features, frame.filter(like="f_").to_numpy(np.float32))
