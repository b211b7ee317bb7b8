"""The result of comparing one set of outputs with the dense model's."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from sparsegate.parity.records import STORED, Status, TimeRange

Unit = Literal["share", "number", "money", "count", "error"]
Side = Literal["at least", "at most", "within"]
SEVERITY: dict[Status, int] = {"pass": 0, "inconclusive": 1, "fail": 2}


def worst_status(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=SEVERITY.__getitem__)


def figure(value: float, unit: Unit) -> str:
    if unit == "share":
        return f"{value:.2%}"
    if unit == "number":
        return f"{value:.3f}"
    if unit == "error":
        return f"{value:.3f}" if 0.001 <= value < 1000 else f"{value:.2g}"
    if unit == "count" or abs(value) >= 1000:
        return f"{value:,.0f}"
    value = round(value, 11)  # what is left is rounding in the sums
    return f"{value + 0.0:.2f}" if abs(value) >= 0.1 or not value else f"{value:.3g}"


class Stored(BaseModel):
    model_config = STORED | ConfigDict(frozen=True)


class Check(Stored):
    name: str
    key: str  # the setting in [gate], if there is one
    unit: Unit
    side: Side
    estimate: float
    low: float  # both equal the estimate where the check has no interval
    high: float
    limit: float
    bounded: bool = False
    widened: bool = False  # beyond the 1st and 99th percentiles
    status: Status = "pass"
    shortfall: str = ""
    detail: str = ""

    @property
    def bound(self) -> float:
        """The end of the interval that decides a pass."""
        if self.side == "within":
            return max(self.low, self.high, key=abs)
        return self.low if self.side == "at least" else self.high

    def room(self, value: float) -> float:
        """How far `value` lies inside the limit. Negative outside."""
        if self.side == "at least":
            return value - self.limit
        return self.limit - (abs(value) if self.side == "within" else value)

    def text(self, value: float) -> str:
        return figure(value, self.unit)

    @property
    def limit_text(self) -> str:
        return {"at least": "≥ ", "at most": "≤ ", "within": "± "}[self.side] + self.text(self.limit)


class Period(Stored):
    """A run of consecutive rows, or all the rows of one symbol."""

    name: str
    time_range: TimeRange
    rows: int
    agreement: float
    dense_pnl: float  # after costs
    pnl: float


class Performance(Stored):
    """How one model trades on the judged rows."""

    gross: float
    net: float
    sharpe: float | None = None  # after costs, for one bar
    deflated_sharpe: float | None = None
    accuracy: float | None = None
    f1: float | None = None
    # Verdicts of version 1 lack these.
    drawdown: float | None = None  # the largest fall of the PnL after costs from an earlier peak
    turnover: float | None = None  # units traded
    overnight: int | None = None  # how often a position is carried from one day to the next


class Deflation(Stored):
    bars: int
    bar_seconds: float
    trials: int
    effective_trials: float
    benchmark: float  # the best Sharpe ratio that luck alone would give among that many trials


class Series(Stored):
    """Values at the end of equal consecutive slices of the rows. PnL is cumulative."""

    times: list[int]
    dense_gross: list[float]
    gross: list[float]
    dense_net: list[float]
    net: list[float]
    delta_low: list[float]  # the band around net - dense_net
    delta_high: list[float]
    disagreement: list[float]


class TimeOfDay(Stored):
    """The rows in each five minutes of the day that has any, over all days."""

    minute: list[int]  # since midnight in the data's zone
    rows: list[int]
    wrong: list[int]


class Confidence(Stored):
    """Disagreement in groups of rows, from the dense model's least sure to its surest."""

    measure: str
    level: list[float]
    disagreement: list[float]


class BasketMatch(Stored):
    """How a ranking rule's baskets compare, over the times at which the dense model has one."""

    baskets: int
    size: float  # symbols, on average
    overlap: float
    least_overlap: float
    differing: float  # the share of the baskets that differ at all
    rank_correlation: float | None  # Spearman's, of one time's scores, on average
    least_rank_correlation: float | None


class PositionErrors(Stored):
    """How far continuous positions lie from the dense model's."""

    tolerance: float
    usual: float  # the mean size of the dense model's position, where it has one
    mean: float
    most: float
    band: float  # the width of the bands that stand for decisions


class Details(Stored):
    dense: Performance
    candidate: Performance
    edge: str  # whether the dense model earns anything after costs
    default_margin: float  # the narrowest of the PnL margins that the default limits give
    deflation: Deflation
    labels: str  # the definition behind accuracy and F1, or empty
    positions: list[float]
    confusion: list[list[int]]  # [the dense model's position][the candidate's]
    periods: list[Period]
    symbols: list[Period]
    series: Series
    confidence: Confidence
    baskets: BasketMatch | None = None
    position_errors: PositionErrors | None = None


class Judgement(Stored):
    status: Status
    checks: list[Check]
    reasons: list[str]
    agreement: float = 0.0
    agreement_low: float = 0.0
    rows: int = 0
    time_range: TimeRange | None = None
    zone: str = "UTC"
    looks: int = 1
    exact: bool = False  # the outputs equal the dense model's to float tolerance, so no statistics were needed
    time_of_day: TimeOfDay | None = None
    details: Details | None = None  # absent from an audit, and where the outputs could not be compared

    @property
    def rank(self) -> tuple[int, bool, float]:
        """Higher for a worse result."""
        return SEVERITY[self.status], not self.exact, -self.agreement
