"""Hold new rows against a release's baselines.

Rows are autocorrelated and the open is not like noon, so no standard error describes a normal day. Instead, a
measure is normal within the range that it took over equally long stretches of the baseline's rows, plus a margin.
"""

from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from sparsegate.parity.data.market import StoredSamples
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.drift.baselines import BLOCK_ROWS, Baselines, BaselineSeries, Block, Observer, observe
from sparsegate.parity.drift.report import LATEST_SHARE, DriftReport, Measure, Reading
from sparsegate.parity.errors import BadInput

MARGINS = {
    "feature shift": 0.4,
    "largest feature shift": 1.5,
    "feature spread": 0.5,
    "frozen features": 0.75,
    "activation sparsity": 0.05,
    "dead units": 0.10,
    "INT8 saturation": 0.01,
    "non-finite outputs": 0.0,
    "entropy": 0.10,
    "decisions": 0.2,
}
TWO_SIDED = {"feature spread", "activation sparsity", "entropy", "decisions"}  # the others alert only on a rise


def compare(baselines: Baselines, samples: StoredSamples, observer: Observer) -> DriftReport:
    market, notes = samples.market, list(samples.market.notes)
    if len(samples) < BLOCK_ROWS[0]:
        raise BadInput(
            f"{market.source}: too few rows. {len(samples):,} have a whole window, of {BLOCK_ROWS[0]} needed"
        )
    blocks = observe(samples, baselines.scale, observer)
    newest = blocks[-max(len(blocks) // LATEST_SHARE, 1) :]
    overall = _Stretch(baselines, blocks, len(samples))
    latest = _Stretch(baselines, newest, len(samples) * len(newest) / len(blocks))

    shifts = zip(overall.feature_shifts().items(), latest.feature_shifts().values(), strict=True)
    measures = [Measure(kind=kind, overall=whole, latest=last) for (kind, whole), last in shifts]
    measures += [
        Measure(
            kind=series.kind,
            subject=series.subject,
            baseline=float(np.mean(series.values)),
            overall=overall.reading(series),
            latest=latest.reading(series),
        )
        for series in baselines.series
    ]
    if overall.widening > 1:
        notes.append(
            f"There are fewer rows than in a baseline block ({baselines.scale.block_rows:,}): margins are wider."
        )
    if any(measure.alert and "feature" in measure.kind for measure in measures):
        notes += latest.culprits(market.feature_names) or overall.culprits(market.feature_names)
    first, end = market.time_range(samples.rows)
    return DriftReport(
        source=market.source,
        rows=len(samples),
        time_range=(time_text(first), time_text(end)),
        alerts=[measure.alert for measure in measures if measure.alert],
        measures=measures,
        notes=notes,
        counts=market.counts,
    )


@dataclass(frozen=True)
class _Stretch:
    baselines: Baselines
    blocks: list[Block]
    rows: float

    @property
    def widening(self) -> float:
        """Part of a block swings more than a whole one."""
        return sqrt(max(self.baselines.scale.block_rows / self.rows, 1))

    def seen_range(self, by_block: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
        """The lowest and highest mean over any run of baseline blocks as long as this stretch.

        No run is longer than half the baseline, because one run alone would show no range.
        """
        values = np.asarray(by_block)
        length = max(min(round(len(values) * self.rows / self.baselines.rows), len(values) // 2), 1)
        means = sliding_window_view(values, length, axis=0).mean(-1)
        return means.min(0), means.max(0)

    def reading(self, series: BaselineSeries) -> Reading:
        (low, high), margin = self.seen_range(series.values), MARGINS[series.kind] * self.widening
        value = float(np.mean([block.measures[series.kind, series.subject] for block in self.blocks]))
        return Reading(value=value, low=low - margin if series.kind in TWO_SIDED else None, high=high + margin)

    def feature_shifts(self) -> dict[str, Reading]:
        excess = np.abs(self._excess())
        values = {"feature shift": sqrt(np.mean(excess**2)), "largest feature shift": excess.max()}
        return {kind: Reading(value=value, high=MARGINS[kind] * self.widening) for kind, value in values.items()}

    def culprits(self, names: tuple[str, ...]) -> list[str]:
        excess, frozen = self._excess(), np.all([block.frozen for block in self.blocks], axis=0)
        furthest = [i for i in np.argsort(-np.abs(excess))[:5] if abs(excess[i]) > MARGINS["feature shift"]]
        found = {
            "Outside their range, in standard deviations": [f"{names[i]} ({excess[i]:+.1f})" for i in furthest],
            "Frozen": [names[i] for i in np.flatnonzero(frozen)[:5]],
        }
        return [f"{title}: {', '.join(features)}." for title, features in found.items() if features]

    def _excess(self) -> NDArray[np.float64]:
        """How far each feature's mean lies outside its range."""
        shift: NDArray[np.float64] = np.mean([block.feature_shifts for block in self.blocks], axis=0)
        shift -= shift.clip(*self.seen_range(self.baselines.feature_shifts))
        return shift
