"""A dense model with its data and rules: what every command starts from."""

import hashlib
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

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
from sparsegate.parity.data.market import Floats, Market, Rows, Samples
from sparsegate.parity.data.read import read_market, samples_of
from sparsegate.parity.data.splits import Split, complete_rows, split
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
    market: Market
    checkpoint: Path | None = None
    split: Split = field(init=False)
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
        market = cache(lambda: read_market(settings.data, root, data))
        dense = load_model(checkpoint, settings.model, root, lambda: _every_sample(settings, market()))
        return cls(settings, root, dense, market(), checkpoint)

    @classmethod
    def of(cls, config: Config, root: Path, dense: nn.Module, data: DataFrame | Path | None) -> Self:
        market = read_market(config.data, root, data)
        examples = _every_sample(config, market).spread(EXAMPLES)
        return cls(config, root, standardise(dense, config.model.input_shape, config.model.output, examples), market)

    def __post_init__(self) -> None:
        config, data = self.config, self.config.data
        preflight.check_simulated(config, self.market)
        self.split = split(self.market, data.window, data.horizon, data.trained_until)
        self.rules = Rules(config.decision, config.costs, config.labels, config.gate, self.root, data.horizon)
        samples = _every_sample(config, self.market)
        sizes = tuple(sorted({*Options().batch_sizes, config.build.optimize_for.batch}))
        self.options = Options(sizes, data.window, samples.features_first)
        found = preflight.check(config, self.rules, self.run_dense, samples, self.split)
        self.notes, self.outputs, self.gives_probabilities = found.notes, found.outputs, found.gives_probabilities

    @property
    def name(self) -> str:
        return self.checkpoint.name if self.checkpoint else type(self.dense).__name__

    @cached_property
    def checkpoint_sha256(self) -> str | None:
        return sha256(self.checkpoint) if self.checkpoint else None

    @cached_property
    def data_sha256(self) -> str:
        return rows_sha256(self.market, np.arange(len(self.market)))

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.root / LEDGER, weights_sha256(self.dense), self.market)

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
        """Always on the CPU, where fp32 means fp32."""
        with torch.no_grad():
            # A copy, because a `forward` may scale its input in place.
            return np.asarray(self.dense(torch.tensor(features)))

    def dense_outputs(self, rows: Rows, progress: Progress = silent) -> Floats:
        if (key := hashlib.sha256(np.ascontiguousarray(rows).data).digest()) not in self._dense_outputs:
            on_progress = partial(progress, f"Running the dense model on {len(rows):,} rows")
            self._dense_outputs[key] = run_batched(self.run_dense, self.samples(rows), DENSE_BATCH, on_progress)
        return self._dense_outputs[key]


def _every_sample(config: Config, market: Market) -> Samples:
    return samples_of(market, complete_rows(market, config.data.window), config.data, config.model.input_shape)
