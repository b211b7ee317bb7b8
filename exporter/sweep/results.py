"""What a sweep found. `sweep.json` is a Sweep, and the table and the plot are drawn from it alone."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sparsegate.exporter.sweep.intervals import SeedInterval
from sparsegate.parity.errors import BadInput

BATCHES = (1, 256)
DENSE = "dense fp32"  # the recipe and the family of the dense model's own point
RESULTS = "sweep.json"


class Latency(BaseModel):
    """Microseconds for one call."""

    p50: float
    p95: float
    p99: float


class Point(BaseModel):
    """One rebuilt engine, measured on the selection rows."""

    recipe: str
    family: str  # the recipe without its amounts: the points of a family form one line of the plot
    model: str  # the ONNX file, relative to the sweep's folder
    sha256: str
    target: str
    sparsity: float  # the share of the dense model's weights that were removed or are masked
    bytes: int
    accuracy: float | None
    agreement: float
    pnl_gross: float
    pnl_net: float
    deflated_sharpe: float | None
    status: str  # what the gate's checks say on the selection rows
    latency: dict[int, Latency] = {}  # by batch size, and empty until the timing step has run


class PairedDifference(BaseModel):
    """A difference between two arms of a control, paired by seed."""

    name: str
    loss: SeedInterval
    accuracy: SeedInterval | None = None


class Answer(BaseModel):
    question: str
    answer: str
    comparisons: list[PairedDifference] = []


class Sweep(BaseModel):
    version: Literal[1] = 1
    points: list[Point]
    notes: list[str]
    answers: list[Answer] = []
    host: str = ""  # where the latencies were measured

    @property
    def timed(self) -> bool:
        return any(point.latency for point in self.points)

    def remarks(self) -> list[str]:
        timing = f"Each engine was rebuilt from its ONNX file and timed alone, on one thread of {self.host}."
        return [*self.notes, timing if self.timed else "The timing step has not run."]

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        path = folder / RESULTS
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise BadInput(f"{path} is missing, damaged or of another version. Run the trials first") from error
