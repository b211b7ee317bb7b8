"""A release's tiers, run from their ONNX files, so that any host can monitor a release built for any other."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from sparsegate.engines.engine import rows_of
from sparsegate.engines.onnx_calls import run_session
from sparsegate.engines.onnx_runtime import library
from sparsegate.engines.signature import fed_inputs, read
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import DENSE, answering_tier
from sparsegate.exporter.chunked import BATCH, ChunkedSamples, EngineFiles
from sparsegate.parity.data.arrays import Array
from sparsegate.parity.data.market import Floats, Samples, StoredSamples
from sparsegate.parity.gate.carried import with_states
from sparsegate.parity.gate.paths import Model


def portable_session(proto: onnx.ModelProto) -> Any:
    onnxruntime = library()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Unfused, Q/DQ is float arithmetic that every host computes alike, whichever one made the baselines.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


class Served:
    def __init__(self, spec: EngineSpec, outputs: int) -> None:
        self._spec, self._outputs = spec, outputs
        self._models = {tier.name: _onnx_model(tier.model) for tier in spec.tiers}
        self.names = list(self._models)
        self.dense: Model | None = self._dense if DENSE in self._models else None
        self.remembers = spec.options.state > 0

    def __reduce__(self) -> tuple[Any, ...]:
        """For a cluster's workers, which have none of the files."""
        return _opened, (EngineFiles(self._spec), self._outputs)

    def __call__(self, inputs: Floats) -> Floats:
        outputs, tiers = np.empty((len(inputs), self._outputs), np.float32), self._tiers(inputs)
        for place in np.unique(tiers):
            outputs[tiers == place] = self._models[self.names[place]](inputs[tiers == place])
        return outputs

    def fed(self, samples: StoredSamples, model: Model) -> ChunkedSamples:
        """With the states that `model` itself goes through."""
        state = self._spec.options.state
        market = with_states(samples.market, model, state) if state else samples.market
        return replace(ChunkedSamples(**vars(samples)), market=market)

    def outputs(self, samples: StoredSamples) -> Array:
        return self.fed(samples, self).run(self)

    def tiers_of(self, samples: Samples) -> NDArray[np.intp]:
        """For each sample, the place among `names` of the tier that answers it."""
        return np.concatenate([self._tiers(inputs) for inputs in samples.batches(BATCH)])

    def _dense(self, inputs: Floats) -> Floats:
        return self._models[DENSE](inputs)

    def _tiers(self, inputs: Floats) -> NDArray[np.intp]:
        (first, *later), rows = self._spec.tiers, rows_of(inputs, self._spec.options)
        tiers = answering_tier(self._spec.tiers, rows)
        if first.near_ties and len(inside := np.flatnonzero(tiers == 0)):
            tied = inside[first.near_ties.contains(self._models[first.name](inputs[inside]))]
            tiers[tied] = 1 + answering_tier(later, rows[tied])
        return tiers


def _opened(files: EngineFiles, outputs: int) -> Served:
    return Served(files.spec, outputs)


def _onnx_model(model: Path) -> Model:
    proto = read(model)
    session, name = portable_session(proto), fed_inputs(proto)[0].name
    return lambda inputs: run_session(session, name, inputs).reshape(len(inputs), -1)
