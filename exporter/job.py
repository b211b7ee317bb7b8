"""A dense model with its data and rules: what every command starts from."""

import hashlib
import shutil
import tempfile
import weakref
from copy import copy
from dataclasses import dataclass, field, replace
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
from sparsegate.exporter.models.assemble import live_model, state_width
from sparsegate.exporter.models.blame import explain
from sparsegate.exporter.models.load import load_model
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.samples import integer_columns, model_samples, with_categories
from sparsegate.exporter.user_sources import Sources, sources
from sparsegate.parity.data.arrays import Range
from sparsegate.parity.data.market import Floats, Market, Rows, Samples, StoredMarket
from sparsegate.parity.data.read import open_market
from sparsegate.parity.data.sampling import in_memory
from sparsegate.parity.data.splits import Split, StoredSplit, complete_rows, split
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.carried import with_states, without_states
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
    # `stored` and `market` as the model is fed them, with its state after each row's features.
    fed_stored: StoredMarket = field(init=False)
    fed: Market = field(init=False)
    input_shape: tuple[int, ...] = field(init=False)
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
        model, rule = settings.model, settings.decision
        dense = load_model(checkpoint, model, root, lambda: _every_sample(settings, rows().market), rule)
        return cls(settings, root, dense, *rows(), checkpoint)

    @classmethod
    def of(cls, config: Config, root: Path, dense: nn.Module, data: DataFrame | Path | None) -> Self:
        rows = _read(config, root, data)
        dense = live_model(dense, config.model, _every_sample(config, rows.market), config.decision)
        return cls(config, root, dense, *rows)

    def __post_init__(self) -> None:
        config, data = self.config, self.config.data
        self.rules = Rules(config.decision, config.costs, config.labels, config.gate, self.root, data.horizon)
        integers, self.fed_stored, self.fed = integer_columns(config, self.stored), self.stored, self.market
        if state := state_width(self.dense):
            self.fed_stored = with_states(self.stored, self.run_dense, state)
            self._take_sample()
        self.fed = with_categories(config, _every_sample(config, self.fed), self.run_dense, integers)
        self.fed_stored = replace(self.fed_stored, categories=self.fed.categories)
        samples = _every_sample(config, self.fed)
        self.input_shape = samples.shape
        sizes = tuple(sorted({*Options().batch_sizes, config.build.optimize_for.batch}))
        self.options = Options(sizes, data.window, samples.features_first, state=state)
        found = preflight.check(config, self.rules, self.run_dense, self.market, samples, self.split)
        self.notes, self.outputs, self.gives_probabilities = found.notes, found.outputs, found.gives_probabilities

    def on(self, other: StoredSplit) -> Self:
        """The same job with another split of the stored rows, and with a sample of that."""
        if other is self.stored_split:
            return self
        job = copy(self)
        vars(job).pop("training_data", None)
        job.stored_split, job.dense_onnx = other, self.dense_onnx
        if self.stored is self.market:
            job.split = Split(other.calibration[:], other.selection[:], other.gate[:], other.notes)
        else:
            job._take_sample()
        return job

    def _take_sample(self) -> None:
        self.fed, self.split = in_memory(
            self.fed_stored,
            self.stored_split,
            self.config.data.window,
            self.config.data.horizon,
            self.config.decision.ranks,
        )
        if len(self.fed) < len(self.stored) or self.market is not self.stored:
            self.market, self._dense_outputs = without_states(self.fed), {}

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
        samples = partial(model_samples, self.config, self.market, self.split.calibration)
        return load_model(self.root / compress.initial_weights, model, self.root, samples, self.config.decision)

    def samples(self, rows: Rows) -> Samples:
        return model_samples(self.config, self.fed, rows)

    def run_dense(self, features: Floats) -> Floats:
        return run_module(self.dense, features)

    def dense_outputs(self, rows: Rows, progress: Progress = silent) -> Floats:
        if (key := hashlib.sha256(np.ascontiguousarray(rows).data).digest()) not in self._dense_outputs:
            on_progress = partial(progress, f"Running the dense model on {len(rows):,} rows")
            self._dense_outputs[key] = run_batched(self.run_dense, self.samples(rows), DENSE_BATCH, on_progress)
        return self._dense_outputs[key]


def run_module(dense: nn.Module, features: Floats) -> Floats:
    """Always on the CPU, where fp32 means fp32."""
    try:
        with torch.no_grad():
            # A copy, because a `forward` may scale its input in place.
            return np.asarray(dense(torch.tensor(features)))
    except (IndexError, RuntimeError, ValueError, AssertionError) as error:
        raise BadInput(f"{type(dense).__name__} cannot run on some of the rows: {explain(error)}") from error


class _Rows(NamedTuple):
    stored: StoredMarket
    stored_split: StoredSplit
    market: Market
    split: Split


def _read(config: Config, root: Path, source: DataFrame | Path | None) -> _Rows:
    data, stored = config.data, open_market(config.data, root, source)
    preflight.check_simulated(config, stored)
    parts = split(stored, data.window, data.horizon, data.trained_until)
    market, sampled = in_memory(stored, parts, data.window, data.horizon, config.decision.ranks)
    whole = len(market) == len(stored)
    return _Rows(market, sampled, market, sampled) if whole else _Rows(stored, parts, market, sampled)


def _every_sample(config: Config, market: Market) -> Samples:
    return model_samples(config, market, complete_rows(market, config.data.window)[:])
