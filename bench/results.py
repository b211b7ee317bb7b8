"""What a benchmark found."""

from dataclasses import dataclass, field
from typing import Literal

from sparsegate.engines.timing import Timing

# An engine of ours; a stock runtime on the release's weights; a stock runtime on the dense model.
Role = Literal["engine", "peer", "dense"]

# The error at which outputs count as wrong, as a share of their spread. Peers round in other ways than the release.
WRONG: dict[Role, float] = {"engine": 0.05, "peer": 0.25, "dense": 0.25}
NOISY = 1.15  # a median this far above the best round's


@dataclass(frozen=True)
class Measurement:
    name: str
    role: Role
    precision: str  # "int8", "fp16" or "fp32"
    timing: Timing
    error: float  # root mean square from the reference's outputs, as a share of their spread
    bytes_moved: int  # the weights, the features and the outputs of one call
    floor: float | None = None  # microseconds at this host's roofline

    @property
    def wrong(self) -> bool:
        return not self.error <= WRONG[self.role]


@dataclass(frozen=True)
class Cell:
    """One model at one batch size."""

    model: str
    batch: int
    entries: list[Measurement]

    @property
    def engines(self) -> list[Measurement]:
        return [entry for entry in self.entries if entry.role == "engine"]

    @property
    def is_noisy(self) -> bool:
        """Whether some runner's fastest round tells another story than the medians that the gains come from."""
        groups = [*([entry] for entry in self.engines), self._peers, self._dense]
        return any(
            min(entry.timing.p50 for entry in group) > NOISY * min(entry.timing.best for entry in group)
            for group in groups
            if group
        )

    @property
    def peer(self) -> Measurement | None:
        """The fastest stock runtime on the same weights. One with wrong outputs still counts against us."""
        return _fastest(self._peers)

    @property
    def dense(self) -> Measurement | None:
        """The fastest stock runtime on the dense model or, without that, on the release's weights in fp32."""
        return _fastest(self._dense)

    @property
    def _peers(self) -> list[Measurement]:
        return [entry for entry in self.entries if entry.role == "peer"]

    @property
    def _dense(self) -> list[Measurement]:
        in_float = [entry for entry in self.entries if entry.role != "engine" and entry.precision == "fp32"]
        return [entry for entry in in_float if entry.role == "dense"] or in_float


@dataclass
class Results:
    cells: list[Cell] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what could not be timed, and why

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def extend(self, other: "Results") -> None:
        self.cells += other.cells
        for text in other.notes:
            self.note(text)

    @property
    def engines_are_right(self) -> bool:
        return not any(entry.wrong for cell in self.cells for entry in cell.engines)


def gain(entry: Measurement, baseline: Measurement | None) -> float | None:
    return baseline.timing.p50 / entry.timing.p50 if baseline else None


def _fastest(entries: list[Measurement]) -> Measurement | None:
    return min(entries, key=lambda entry: entry.timing.p50, default=None)
