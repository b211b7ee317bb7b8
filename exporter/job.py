"""A dense model with its data and rules: what every command starts from."""

import hashlib
import shutil
import tempfile
import weakref
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from pandas import DataFrame
from torch import nn

from sparsegate.engines.engine import Options
from sparsegate.engines.release.manifest import DENSE_MODEL, sha256
from sparsegate.exporter import preflight
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.config import Config, read_config
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.hashes import rows_sha256, weights_sha256
from sparsegate.exporter.models.load import load_model
from sparsegate.exporter.models.outputs import EXAMPLES, standardise
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.user_sources import Sources, sources
from sparsegate.parity.data.arrays import Range
from sparsegate.parity.data.market import Floats, Market, Rows, Samples, StoredMarket
from sparsegate.parity.data.read import open_market, samples_of
from sparsegate.parity.data.sampling import in_memory
from sparsegate.parity.data.splits import Split, StoredSplit, complete_rows, split
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.ledger import Ledger
from sparsegate.parity.gate.paths import run_batched
from sparsegate.parity.rules import Rules

LEDGER = "sparsegate.ledger"  # one for the folder, so that renaming a config does not reset it
DENSE_BATCH = EXPORT_EXAMPLES = 256


@dataclass
class Job:
    config: Config
    root: Path  # the config's folder
    dense: nn.Module
    stored: StoredMarket  # every row, for the gate
    stored_split: StoredSplit
    market: Market  # the same if they are few, and else a sample of them
    split: Split
    checkpoint: Path | None = None
    rules: Rules = field(init=False)
    options: Options = field(init=False)
    notes: list[str] = field(init=False)
    outputs: int = field(init=False)
    gives_probabilities: bool = field(init=False)
    _dense_outputs: dict[bytes, Floats] = field(init=False, default_factory=dict)

    @classmethod
    def open(cls, checkpoint: Path, config: Path | None = None, data: Path | None = None) -> Self:
        if not checkpoint.is_file():
            raise BadInput(f"{checkpoint}: no such checkpoint file")
        config = config or checkpoint.with_suffix(".toml")
        settings, root = read_config(config), config.parent
        rows = cache(lambda: _read(settings, root, data))
        dense = load_model(checkpoint, settings.model, root, lambda: _every_sample(settings, rows().market))
        return cls(settings, root, dense, *rows(), checkpoint)

    @classmethod
    def of(cls, config: Config, root: Path, dense: nn.Module, data: DataFrame | Path | None) -> Self:
        rows = _read(config, root, data)
        examples = _every_sample(config, rows.market).spread(EXAMPLES)
        return cls(config, root, standardise(dense, config.model.input_shape, config.model.output, examples), *rows)

    def __post_init__(self) -> None:
        config, data = self.config, self.config.data
        self.rules = Rules(config.decision, config.costs, config.labels, config.gate, self.root, data.horizon)
        samples = _every_sample(config, self.market)
        sizes = tuple(sorted({*Options().batch_sizes, config.build.optimize_for.batch}))
        self.options = Options(sizes, data.window, samples.features_first)
        found = preflight.check(config, self.rules, self.run_dense, samples, self.split)
        self.notes, self.outputs, self.gives_probabilities = found.notes, found.outputs, found.gives_probabilities

    def on(self, other: StoredSplit) -> Self:
        """The same job with another split of the stored rows, and with a sample of that."""
        if other is self.stored_split:
            return self
        job, data = copy(self), self.config.data
        vars(job).pop("training_data", None)
        job.stored_split, job.dense_onnx = other, self.dense_onnx
        if self.stored is self.market:
            job.split = Split(other.calibration[:], other.selection[:], other.gate[:], other.notes)
        else:
            job.market, job.split = in_memory(self.stored, other, data.window, data.horizon)
            job._dense_outputs = {}
        return job

    @property
    def unseen(self) -> bool:
        """Whether the dense model is known not to have been trained on the held-out rows."""
        return self.config.data.trained_until is not None

    @property
    def name(self) -> str:
        return self.checkpoint.name if self.checkpoint else type(self.dense).__name__

    @cached_property
    def checkpoint_sha256(self) -> str | None:
        return sha256(self.checkpoint) if self.checkpoint else None

    @cached_property
    def data_sha256(self) -> str:
        return rows_sha256(self.stored, Range(len(self.stored)))

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.root / LEDGER, weights_sha256(self.dense), self.stored)

    @cached_property
    def code(self) -> Sources:
        return sources(self.config, self.root)

    @cached_property
    def dense_onnx(self) -> Path:
        """The dense model's ONNX file, which lasts as long as the job."""
        folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        export_onnx(self.dense, self.samples(self.split.calibration).spread(EXPORT_EXAMPLES), folder / DENSE_MODEL)
        return folder / DENSE_MODEL

    @cached_property
    def training_data(self) -> TrainingData:
        return self.training_data_on(self.split.calibration)

    def training_data_on(self, rows: Rows) -> TrainingData:
        labels = self.rules.labels_for(self.market)
        return TrainingData(self.samples(rows), None if labels is None else labels[rows], self.initial)

    @cached_property
    def initial(self) -> nn.Module | None:
        compress = self.config.compress
        if compress.initial_weights is None:
            return None
        model = self.config.model.model_copy(update={"key": compress.initial_key})
        return load_model(
            self.root / compress.initial_weights, model, self.root, lambda: self.samples(self.split.calibration)
        )

    def samples(self, rows: Rows) -> Samples:
        return samples_of(self.market, rows, self.config.data, self.config.model.input_shape)

    def run_dense(self, features: Floats) -> Floats:
        return run_module(self.dense, features)

    def dense_outputs(self, rows: Rows, progress: Progress = silent) -> Floats:
        if (key := hashlib.sha256(np.ascontiguousarray(rows).data).digest()) not in self._dense_outputs:
            on_progress = partial(progress, f"Running the dense model on {len(rows):,} rows")
            self._dense_outputs[key] = run_batched(self.run_dense, self.samples(rows), DENSE_BATCH, on_progress)
        return self._dense_outputs[key]


def run_module(dense: nn.Module, features: Floats) -> Floats:
    """Always on the CPU, where fp32 means fp32."""
    with torch.no_grad():
        # A copy, because a `forward` may scale its input in place.
        return np.asarray(dense(torch.tensor(features)))


class _Rows(NamedTuple):
    stored: StoredMarket
    stored_split: StoredSplit
    market: Market
    split: Split


def _read(config: Config, root: Path, source: DataFrame | Path | None) -> _Rows:
    data, stored = config.data, open_market(config.data, root, source)
    preflight.check_simulated(config, stored)
    parts = split(stored, data.window, data.horizon, data.trained_until)
    market, sampled = in_memory(stored, parts, data.window, data.horizon)
    whole = len(market) == len(stored)
    return _Rows(market, sampled, market, sampled) if whole else _Rows(stored, parts, market, sampled)


def _every_sample(config: Config, market: Market) -> Samples:
    return samples_of(market, complete_rows(market, config.data.window)[:], config.data, config.model.input_shape)
