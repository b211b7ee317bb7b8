"""A feature that depends on later rows is refused by name, and one that only predicts them is not."""

import numpy as np
import pandas as pd
import pytest
from books import read

from sparsegate.parity.data.look_ahead import refuse_leaks
from sparsegate.parity.data.simulate import HORIZON, simulate_book
from sparsegate.parity.errors import BadInput

BOOK = simulate_book(3000, 0, features=3)
MID = (BOOK.bid + BOOK.ask) / 2


def read_with(folder, feature, frame=BOOK):
    (folder / "mine.py").write_text(
        "import numpy as np\nimport pandas as pd\nfrom scipy import signal\n"
        f"def make(book):\n    bid = book.bid\n    return book.filter(like='f_').assign(mine={feature})\n"
    )
    return read(frame, folder, function="mine.py:make")


@pytest.mark.parametrize(
    "feature",
    [
        "bid.rolling(41, center=True, min_periods=1).mean() - bid",
        "bid.shift(-1)",
        "bid.shift(-1).ffill()",
        "(book.f_000.shift(-1) > 2.2) * 1.0",
        "bid.rolling(3).mean().bfill()",
        "bid.where(book.f_001 < 2).bfill().fillna(bid)",
        "(bid - bid.mean()) / bid.std()",
        "bid / bid.groupby(book.time.dt.date).transform('max')",
        "bid.groupby(book.time.dt.floor('1min')).transform('last')",
        "book.f_000.rank(pct=True)",
        "np.gradient(bid)",
        "signal.filtfilt([0.1], [1, -0.9], bid)",
    ],
)
def test_a_function_that_looks_ahead_is_refused(tmp_path, feature):
    with pytest.raises(BadInput, match="looks ahead: mine changed"):
        read_with(tmp_path, feature)


@pytest.mark.parametrize(
    "feature",
    [
        "bid.ewm(span=500).mean()",
        "(bid - bid.expanding(30).mean()) / bid.expanding(30).std()",
        "bid.rolling(50).std()",
        "bid.diff().fillna(0)",
        "signal.fftconvolve(bid, np.ones(20) / 20)[: len(bid)]",
        "np.r_[np.zeros(19), np.lib.stride_tricks.sliding_window_view(bid, 20).max(1)]",  # it fails on fewer rows
        "book.filter(like='f_').to_numpy('f') @ np.float32([1, -2, 1])",
    ],
)
def test_a_causal_function_is_read(tmp_path, feature):
    assert read_with(tmp_path, feature).feature_names[-1] == "mine"


def test_each_symbol_is_tested(tmp_path):
    frame = pd.concat([BOOK.assign(symbol="A"), BOOK[:500].assign(symbol="B", f_002=9.0)])
    with pytest.raises(BadInput, match="looks ahead: mine"):
        read_with(tmp_path, "bid.where(book.f_002 < 9, bid.mean())", frame)


def test_a_random_function_is_not_said_to_look_ahead(tmp_path):
    with pytest.raises(BadInput, match="other values of mine for the same rows"):
        read_with(tmp_path, "np.random.rand(len(bid))")


@pytest.mark.parametrize(
    ("column", "what"),
    [
        (MID.shift(-HORIZON) / MID - 1, "later prices"),
        (1e4 * np.log(MID).diff().shift(-1), "later prices"),
        (BOOK.bid.shift(-3), "later prices"),
        (MID.rolling(41, center=True).mean() - MID, "later prices"),
        (MID.rolling(10).mean().shift(-10) - MID.rolling(10).mean(), "later prices"),
        ((BOOK.label - 1.1) / 0.8, "the label"),
    ],
)
def test_a_column_that_is_the_future_is_refused(column, what):
    market = read(BOOK.assign(f_mine=column).dropna(), label="label")
    with pytest.raises(BadInput, match=f"looks ahead: f_mine is .*{what}"):
        refuse_leaks(market, HORIZON)


def test_columns_that_only_predict_the_future_are_kept():
    move = (MID.shift(-1) - MID).fillna(0)
    columns = {
        "f_mid": MID,
        "f_constant": 1.0,
        "f_past": MID.diff(5).fillna(0),
        "f_smooth": MID.ewm(span=300).mean(),
        "f_once": (move == move.max()) * 1.0,
        "f_uncanny": move + 0.3 * move.std() * np.random.default_rng(0).normal(size=len(MID)),
    }
    market = read(BOOK.assign(**columns, label=MID.shift(-1)), label="label")
    assert refuse_leaks(market, HORIZON) is None
