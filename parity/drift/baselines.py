"""What a model sees and does, measured on blocks of consecutive rows: the baselines, and new data alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from sparsegate.parity.data.arrays import Range, taken
from sparsegate.parity.data.market import Floats, Samples, StoredSamples
from sparsegate.parity.data.sorting import Sorting
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.book import Book

FORMAT_VERSION = 1
BLOCKS = 32
BLOCK_ROWS = (200, 5000)
BLOCK_SAMPLES = (32, 128)
VALUES_IN_A_BLOCK = 1 << 17  # bounds the cost for window models, whose samples are large
FARTHEST_Z = 10  # so that one wild value, or a feature that was constant, cannot carry a mean

Key = tuple[str, str]  # a kind of measure, and the layer or decision that it is about


@dataclass(frozen=True)
class Observer:
    """The model, as far as drift needs it."""

    run: Callable[[Floats], tuple[Floats, dict[Key, float]]]  # the outputs, and the measures of each layer
    rules: Rules


class Scale(BaseModel):
    """What makes two sets of blocks comparable."""

    block_rows: int
    block_samples: int  # of each block's rows, go through the model
    feature_means: list[float]
    feature_deviations: list[float]


class BaselineSeries(BaseModel):
    kind: str
    subject: str
    values: list[float]  # one for each block, oldest first


class Baselines(BaseModel):
    format_version: int = FORMAT_VERSION
    rows: int
    scale: Scale
    series: list[BaselineSeries]
    feature_shifts: list[list[float]]  # (blocks, features): each mean, in standard deviations


@dataclass(frozen=True)
class Block:
    samples: Samples
    measures: dict[Key, float]
    feature_shifts: NDArray[np.float64]
    frozen: NDArray[np.bool_]  # the features that kept one value, and did not in the baseline


def record(samples: StoredSamples, observer: Observer) -> Baselines:
    features = samples.market.features[samples.rows[:: max(len(samples) // 20_000, 1)]].astype(np.float64)
    scale = Scale(
        block_rows=min(int(np.clip(len(samples) // BLOCKS, *BLOCK_ROWS)), len(samples)),
        block_samples=int(np.clip(VALUES_IN_A_BLOCK // prod(samples.shape), *BLOCK_SAMPLES)),
        feature_means=features.mean(0).tolist(),
        feature_deviations=(features.std(0) * (np.ptp(features, axis=0) > 0)).tolist(),
    )
    blocks = observe(samples, scale, observer)
    series = [
        BaselineSeries(kind=kind, subject=subject, values=[round(block.measures[kind, subject], 6) for block in blocks])
        for kind, subject in blocks[0].measures
    ]
    shifts = [block.feature_shifts.round(3).tolist() for block in blocks]
    return Baselines(rows=len(samples), scale=scale, series=series, feature_shifts=shifts)


def observe(samples: StoredSamples, scale: Scale, observer: Observer) -> list[Block]:
    """Evenly spaced blocks, in time order across symbols. The last ends at the newest row."""
    places = Sorting(taken(samples.market.times, samples.rows)).ordered(Range(len(samples)))
    length = min(scale.block_rows, len(places))
    starts = np.linspace(len(places) - length, 0, min(round(len(places) / length), BLOCKS)).astype(np.int64)[::-1]
    return [_block(samples.load(np.sort(places[start : start + length])), scale, observer) for start in starts]


def _block(whole: Samples, scale: Scale, observer: Observer) -> Block:
    features, deviations = whole.market.features[whole.rows], np.array(scale.feature_deviations)
    z = ((features - np.array(scale.feature_means)) / np.maximum(deviations, 1e-9)).clip(-FARTHEST_Z, FARTHEST_Z)
    frozen = (np.ptp(features, axis=0) == 0) & (deviations > 0)
    spread = np.median(z.std(0)[deviations > 0]) if deviations.any() else 1

    chosen = np.linspace(0, len(whole) - 1, min(scale.block_samples, len(whole))).astype(np.int64)
    samples = replace(whole, rows=whole.rows[chosen])
    outputs, layers = observer.run(samples[:])
    outputs = outputs[:, : -samples.market.state or None]
    measures = {
        ("feature spread", ""): float(np.log2(max(spread, 1e-3))),
        ("frozen features", ""): float(frozen.sum()),
        **layers,
        ("non-finite outputs", ""): float(1 - np.isfinite(outputs).all(1).mean()),
    }
    outputs = np.nan_to_num(outputs, posinf=0, neginf=0)
    if (chances := observer.rules.probabilities(outputs)) is not None:
        entropy = -(chances * np.log(np.maximum(chances, 1e-12))).sum(1).mean()
        measures["entropy", ""] = float(entropy / np.log(chances.shape[1]))
    rules, market = observer.rules, samples.market
    if not rules.decision.ranks:  # a ranking takes its shares of long and short whatever the model says
        segment = market.segment[samples.rows] if rules.reads_book else None
        positions = rules.decide(outputs, segment, Book(market, samples.rows))
        sides = np.sign(positions) * rules.decision.differ(positions, 0)
        for side, name in enumerate(("short", "flat", "long"), -1):
            measures["decisions", name] = float(np.mean(sides == side))
    return Block(samples, measures, z.mean(0), frozen)
