"""The plain records that the rest of the pipeline hands to a verdict."""

from typing import Literal

from pydantic import ConfigDict
from pydantic.dataclasses import dataclass

Status = Literal["pass", "fail", "inconclusive"]
TimeRange = tuple[int, int]  # the first and last timestamp, in nanoseconds since the epoch

# JSON has no NaN, and a diverged loss must survive the trip to the report.
STORED = ConfigDict(ser_json_inf_nan="strings")


@dataclass(frozen=True, config=STORED)
class LayerRecord:
    name: str
    kind: str
    shape: tuple[int, ...]
    dense_weights: int  # in the dense model
    weights: int  # stored after any rebuild, zeros included
    zeros: int = 0
    pattern: str = "dense"
    precision: str = "fp32"
    error: float | None = None  # relative to the dense layer
    note: str = ""

    @property
    def pruned(self) -> float:
        """The share of the dense layer's weights that were removed or set to zero."""
        return 1 - (self.weights - self.zeros) / max(self.dense_weights, 1)


@dataclass(frozen=True, config=STORED)
class LatencyRecord:
    """Microseconds for one call."""

    name: str
    batch: int
    bytes: int
    p50: float
    p95: float
    p99: float
    baseline: bool = False  # the fp32 model, which the others are compared with
    mean: float | None = None  # verdicts of version 1 lack it


@dataclass(frozen=True, config=STORED)
class LatencyPnl:
    """The PnL on the gate rows when each answer takes its time."""

    name: str  # of the engine, or empty for a point of the dense model's curve
    p50: float  # microseconds to an answer
    mean: float
    gross: float
    net: float
    edge: str = ""


@dataclass(frozen=True, config=STORED)
class CandidateRecord:
    """One candidate of a search, as judged on the selection rows."""

    recipe: str
    agreement: float | None = None
    agreement_low: float | None = None  # the highest `min_agreement` that it would meet
    latency: float | None = None  # microseconds
    bytes: int | None = None
    status: str = ""
    chosen: bool = False
    note: str = ""


@dataclass(frozen=True, config=STORED)
class TierRecord:
    """One model of an engine, and how much of the data it answers."""

    name: str
    share: float  # of all the rows that were judged
    gate_share: float  # of the gate rows
    # Its proven range, in standard deviations from the calibration rows' mean. The last tier has none.
    radius: float | None = None  # for the root mean square of a row's features
    reach: float | None = None  # for the feature that may go furthest
    margin: float | None = None  # a fast tier hands over outputs that are nearer than this to another decision


@dataclass(frozen=True, config=STORED)
class StressRecord:
    """One engine on real rows that were moved outwards."""

    target: str
    name: str  # such as "all features × 3"
    rows: int
    agreement: float
    handed_over: float  # the share that reached the dense tier
    status: Status  # "fail" blocks a pass
    reason: str = ""


@dataclass(frozen=True, config=STORED)
class EarlierLook:
    """An earlier verdict for the same model and symbols, which makes this one a further look."""

    at: str
    onnx_sha256: str
    time_range: TimeRange
    status: Status | None  # None if it never reached a verdict
    differs: str  # "another file", "another rule" or "other rows"


@dataclass(frozen=True, config=STORED)
class TrainingRecord:
    samples: int
    loss: float
    gradient_norm: float


@dataclass(frozen=True, config=STORED)
class Trial:
    """What the deflated Sharpe ratio needs to know about a candidate that was tried."""

    onnx_sha256: str
    recipe: str
    time_range: TimeRange
    status: Status
    agreement: float
    sharpe: float | None = None  # for one bar
    bar_seconds: float = 1.0
    pnl: tuple[float, ...] = ()  # after costs, in equal consecutive slices of the rows
