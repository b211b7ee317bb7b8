"""All that a trial may see. It holds no gate row, and travels whole to a cluster's workers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import nn

from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.provenance import libraries
from sparsegate.exporter.sweep.fingerprint import own_code, user_modules
from sparsegate.exporter.sweep.regimes import Regime, apart, regimes
from sparsegate.parity.data.market import Market, Rows
from sparsegate.parity.trading.labels import Labels


@dataclass(frozen=True)
class Study:
    dense: nn.Module
    calibration: TrainingData  # just what `build` compresses on
    selection: Rows
    labels: Labels  # the controls' targets, one for each row of the market
    regimes: dict[str, Regime]
    settings: CompressSettings

    @classmethod
    def of(cls, job: Job, labels: Labels | None) -> Self:
        whole, data = job.market, job.training_data
        seen = whole.times <= whole.time_range(job.split.selection)[1]
        columns: dict[str, Any] = {key: own[seen] for key, own in vars(whole).items() if isinstance(own, np.ndarray)}
        market, renumbered = replace(whole, **columns), np.cumsum(seen) - 1
        samples = replace(data.samples, market=market, rows=renumbered[data.samples.rows])
        selection, purge = renumbered[job.split.selection], job.config.data.window + job.config.data.horizon
        found = regimes(market, np.union1d(samples.rows, selection))
        return cls(
            job.dense,
            replace(data, samples=samples),
            selection,
            np.full(len(market), np.nan) if labels is None else labels[seen],
            apart(market, found, purge),
            job.config.compress,
        )

    @property
    def market(self) -> Market:
        return self.calibration.samples.market

    def labelled(self, rows: Rows) -> TrainingData:
        """Those of `rows` whose label is known."""
        rows = rows[np.isfinite(self.labels[rows])]
        return TrainingData(replace(self.calibration.samples, rows=rows), self.labels[rows])

    def fingerprint(self) -> str:
        market, samples = self.market, self.calibration.samples
        models = [model for model in (self.dense, self.calibration.initial) if model is not None]
        arrays = [market.features, market.times, samples.rows, self.selection, self.labels, self.calibration.labels]
        arrays += [rows for regime in self.regimes.values() for rows in (regime.training, regime.held_out)]
        arrays += [tensor.numpy() for model in models for tensor in model.state_dict().values()]
        return digest(
            repr((self.dense, samples.window, samples.shape, samples.features_first, market.feature_names)),
            repr((self.settings, libraries(), own_code())),
            *(b"" if array is None else np.ascontiguousarray(array).data for array in arrays),
            *(Path(str(module.__file__)).read_bytes() for module in user_modules(self.dense)),
        )
