"""All that a trial may see. It holds no gate row, and travels whole to a cluster's workers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import code_digest, digest
from sparsegate.exporter.pipeline.compressor import Inputs, own_code
from sparsegate.exporter.sweep.regimes import Regime, apart, regimes
from sparsegate.exporter.user_modules import user_modules
from sparsegate.parity.data.market import Market, Rows
from sparsegate.parity.trading.labels import Labels

Files = dict[str, bytes]  # by name


@dataclass(frozen=True)
class Study:
    inputs: Inputs  # just what `build` compresses from
    selection: Rows
    labels: Labels  # the controls' targets, one for each row of the market
    regimes: dict[str, Regime]

    @classmethod
    def of(cls, job: Job, labels: Labels | None) -> Self:
        whole, inputs = job.fed, Inputs.of(job, job.split)
        data = inputs.calibration
        seen = whole.times <= whole.time_range(job.split.selection)[1]
        columns: dict[str, Any] = {key: own[seen] for key, own in vars(whole).items() if isinstance(own, np.ndarray)}
        market, renumbered = replace(whole, **columns), np.cumsum(seen) - 1
        samples = replace(data.samples, market=market, rows=renumbered[data.samples.rows])
        selection, purge = renumbered[job.split.selection], job.config.data.window + job.config.data.horizon
        found = regimes(market, np.union1d(samples.rows, selection))
        return cls(
            replace(inputs, calibration=replace(data, samples=samples)),
            selection,
            np.full(len(market), np.nan) if labels is None else labels[seen],
            apart(market, found, purge),
        )

    @property
    def market(self) -> Market:
        return self.inputs.calibration.samples.market

    def labelled(self, rows: Rows) -> TrainingData:
        """Those of `rows` whose label is known."""
        rows = rows[np.isfinite(self.labels[rows])]
        return TrainingData(replace(self.inputs.calibration.samples, rows=rows), self.labels[rows])

    def fingerprint(self) -> str:
        arrays = [self.selection, self.labels]
        arrays += [rows for regime in self.regimes.values() for rows in (regime.training, regime.held_out)]
        return digest(
            repr((self.inputs.fingerprint, self.inputs.settings, trial_code())),
            *(np.ascontiguousarray(array).data for array in arrays),
            # The controls train the model, so code that its ONNX file leaves out counts too.
            *(Path(str(module.__file__)).read_bytes() for module in user_modules(self.inputs.dense)),
        )


class SweepTrial(Protocol):
    """A frozen dataclass that may run on another host. Its `repr` and the study's fingerprint decide its files."""

    def run(self, study: Study, /) -> Files: ...


def trial_code() -> str:
    return digest(own_code(), code_digest(Path(__file__).parent, "controls.py", "points.py", "study.py"))
