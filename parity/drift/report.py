"""What `monitor` found."""

from pydantic import BaseModel

from sparsegate.parity.data.columns import listed
from sparsegate.parity.gate.results import Check

FORMAT_VERSION = 1
LATEST_SHARE = 4  # the last quarter is judged by itself too, so that a late change cannot hide in the average


class Reading(BaseModel):
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def abnormal(self) -> bool:
        return (self.low is not None and self.value < self.low) or (self.high is not None and self.value > self.high)

    def limits(self, digits: int) -> str:
        if self.low is not None and self.high is not None:
            return f"{self.low:.{digits}f} to {self.high:.{digits}f}"
        if self.high is not None:
            return f"up to {self.high:.{digits}f}"
        return "" if self.low is None else f"from {self.low:.{digits}f}"


class Measure(BaseModel):
    kind: str
    subject: str = ""
    baseline: float | None = None
    overall: Reading
    latest: Reading

    @property
    def name(self) -> str:
        return f"{self.kind}: {self.subject}" if self.subject else self.kind

    @property
    def alert(self) -> str | None:
        for reading, where in ((self.overall, ""), (self.latest, " in the latest rows")):
            if reading.abnormal:
                return f"{self.name} is {reading.value:.4f}{where}, where normal is {reading.limits(4)}"
        return None


class Difference(BaseModel):
    """Where one feature of a live log, or its outputs, are not what the build would compute."""

    name: str
    rows: int
    time_range: tuple[str, str]
    symbols: list[str]  # empty where the data has only one
    largest: float
    decisions_changed: int | None  # by this difference alone, where that was worked out

    def __str__(self) -> str:
        of = f" of {listed(self.symbols, 5)}" if self.symbols else ""
        changed = "" if self.decisions_changed is None else f", and changes {self.decisions_changed:,} decisions"
        return (
            f"{self.name}: the log differs on {self.rows:,} rows{of}, from {self.time_range[0]} to "
            f"{self.time_range[1]}, by up to {self.largest:.3g}{changed}"
        )


class LiveReport(BaseModel):
    source: str
    rows: int
    matched_rows: int  # those that were found in the book
    decisions_changed: int | None = None  # by all the features together; None with no book
    features: list[Difference] = []
    outputs: Difference | None = None


class DriftReport(BaseModel):
    format_version: int = FORMAT_VERSION
    source: str
    rows: int
    time_range: tuple[str, str]
    alerts: list[str]
    measures: list[Measure]
    notes: list[str]
    counts: dict[str, int]
    checks: list[Check] = []  # the gate's, of the served model against the dense one
    live: LiveReport | None = None

    def add(self, measures: list[Measure]) -> None:
        self.measures += measures
        self.alerts += [measure.alert for measure in measures if measure.alert]
