"""ONNX → Graph → schedule → one LLVM module → libmodel.so."""

import json
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import elf, fixed_point, header, isa, machine_code
from sparsegate.engines.cpu.abi import LIBRARY, Description
from sparsegate.engines.cpu.calls import Calls
from sparsegate.engines.cpu.codegen import Model, ModelCode
from sparsegate.engines.cpu.data import SYMBOL, Data
from sparsegate.engines.cpu.engine import CpuEngine
from sparsegate.engines.cpu.exports import Exports
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels.activations import LIBM_LOG_SOFTMAX
from sparsegate.engines.cpu.library import Library
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Floats, Options, rows_of
from sparsegate.engines.errors import BadFeatures, BadRelease, Unsupported
from sparsegate.engines.lowering import lower
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import DENSE, MAIN, Tier

SEEDED_SAMPLES, MOST_TEST_SAMPLES = 8, 64


class Compiled:
    """The code and the data of a library, for the given instruction sets, fastest first."""

    def __init__(
        self,
        models: Sequence[Model],
        options: Options,
        paths: Sequence[Isa],
        rule: DecisionRule | None = None,
        identity: str = "",
        feature_names: Sequence[str] = (),
        test_samples: int = 0,
    ) -> None:
        self._options, self._data, self._paths = options, Data(), paths
        shared: dict[tuple[Model, Isa], ModelCode] = {}
        calls = [Calls(models, options, rule, path, self._data, shared) for path in paths]
        self.description = _description(models, calls)
        exports = Exports(calls, self.description, identity, feature_names, options, test_samples, self._data)
        machine = "aarch64" if "neon" in paths[0].features else "x86_64"
        self._self_test, self._object = exports.self_test, machine_code.object_file(exports.functions, machine)

    def link(self) -> bytearray:
        return elf.link(self._object, {SYMBOL: self._data.content})

    def engine(self) -> CpuEngine:
        only = self._paths[0].name if len(self._paths) == 1 else None
        return CpuEngine(Library.from_bytes(self.link()), self._options, only)

    def record_self_test(self, samples: Floats) -> None:
        """Keep the outputs that this host gives. A sample that the engine refuses is left out."""
        engine, answers, samples = self.engine(), dict[int, Floats](), samples.copy()
        for number, sample in enumerate(samples):
            if self._options.state and not answers:  # the first also goes through a new stream
                sample[-self._options.state :] = 0
            with suppress(BadFeatures):
                answers[number] = engine(sample[None])[0]
        self._self_test.record(self._data, samples[list(answers)], np.array(list(answers.values())), self._options)


def build(spec: EngineSpec, folder: Path) -> None:
    models = [_model(tier, spec.options) for tier in spec.tiers]
    _check(models, spec)
    samples = _test_samples(spec, models[0])
    paths = [isa.chosen()] if spec.this_host_only else isa.BY_MACHINE[platform.machine()]
    compiled = Compiled(models, spec.options, paths, spec.rule, spec.identity, spec.feature_names, len(samples))
    compiled.record_self_test(samples)
    (folder / LIBRARY).unlink(missing_ok=True)  # writing in place would change it under whoever has it loaded
    (folder / LIBRARY).write_bytes(compiled.link())
    header.write(spec, compiled.description, folder)


def for_format_1(spec: EngineSpec, folder: Path) -> Library:
    """Such a release has no library. Its ONNX file gives the bits that were gated, with its own `fine_rows`."""
    settings = folder / "graph.json"
    if not settings.exists() and not (folder / "chain.npz").exists():
        raise BadRelease(f"{folder} has no {LIBRARY}: build the release again")
    graph = _graph(spec.tiers[0].model, spec.options)
    for op in graph.operations:
        if isinstance(op, g.Normalize) and op.kind == "log_softmax":
            op.kind = LIBM_LOG_SOFTMAX  # type: ignore[assignment]
        if isinstance(op, g.Reduce):
            op.partials = 1
    model = Model(graph, json.loads(settings.read_text()).get("fine_rows") if settings.exists() else None)
    compiled = Compiled([model], spec.options, [isa.chosen()], spec.rule, spec.identity, spec.feature_names)
    return Library.from_bytes(compiled.link())


def trial_outputs(graph: g.Graph, fine_rows: int | None, x: Floats) -> Floats:
    return Compiled([Model(graph, fine_rows)], Options(), [isa.chosen()]).engine()(x)


def _graph(model: Path, options: Options) -> g.Graph:
    """A plain MLP reads its window as one row. In any other model, the rows follow time."""
    graph = lower(model)
    try:
        graph.chain()
    except Unsupported:
        return lower(model, options.window, options.features_first) if options.window > 1 else graph
    return graph


def _model(tier: Tier, options: Options) -> Model:
    try:
        graph, dense = _graph(tier.model, options), tier.name == DENSE
    except Unsupported as error:
        raise error if tier.name == MAIN else Unsupported(f"its {tier.name} tier cannot be built: {error}") from None
    fine_rows = None if dense else fixed_point.fewest_fine_rows(graph, trial_outputs)
    return Model(graph, fine_rows, tier.name, tier.proven_range, seldom=dense, near_ties=tier.near_ties)


def _check(models: Sequence[Model], spec: EngineSpec) -> None:
    """Sizes become constants in code that checks nothing, so they must agree."""
    shape, outputs, window = models[0].graph.input_shape, models[0].graph.outputs, spec.options.window
    features, rest = divmod(int(np.prod(shape)), window)
    if rest:
        raise Unsupported(f"a sample of shape {shape} cannot hold a window of {window} rows")
    for model in models:
        if (model.graph.input_shape, model.graph.outputs) != (shape, outputs):
            raise Unsupported(f"the {model.name} tier has other inputs or outputs than the {models[0].name} tier")
        if model.proven_range and len(model.proven_range.low) != features:
            raise Unsupported(f"the {model.name} tier's range is not of the {features} features of a row")
        if model.near_ties and {len(face) for region in model.near_ties.regions for face in region} != {outputs + 1}:
            raise Unsupported(f"the {model.name} tier's near ties are not those of a model of {outputs} outputs")
    if (state := spec.options.state) and not (window == len(shape) == 1 and 0 < state < min(features, outputs)):
        raise Unsupported(f"a model from {shape} to {outputs} outputs cannot carry a state of {state} for each row")
    if spec.rule and not spec.rule.fits(outputs - state):
        raise Unsupported(f"the decision rule does not fit a model of {outputs} outputs")


def _test_samples(spec: EngineSpec, first: Model) -> Floats:
    shape = first.graph.input_shape
    if spec.self_test is not None:
        given = np.asarray(spec.self_test, np.float32).reshape(len(spec.self_test), *shape)
        return given[np.linspace(0, len(given) - 1, min(len(given), MOST_TEST_SAMPLES), dtype=int)]
    samples = np.random.default_rng(0).standard_normal((SEEDED_SAMPLES, *shape), np.float32)
    if proven := first.proven_range:  # from the middle of the range to far beyond it
        rows, scale = rows_of(samples, spec.options), np.array(proven.inverse_scale)
        rows *= np.geomspace(0.25, 256, len(rows))[:, None, None] / np.where(scale > 0, scale, 1)
        rows += proven.center
    return samples


def _description(models: Sequence[Model], calls: Sequence[Calls]) -> Description:
    graph, first = models[0].graph, calls[0].tiers[0]
    main = 1 if models[0].near_ties else 0
    weighted = [op for op in graph.operations if isinstance(op, g.Dense | g.Recurrent)]
    return Description(
        input_shape=list(graph.input_shape),
        outputs=graph.outputs,
        tiers=[model.name for model in models],
        tile=models[0].windows.tile,
        multiplications=sum(op.size * op.layer.weight.shape[1] for op in weighted)
        + sum(op.size * op.terms for op in graph.operations if isinstance(op, g.Reduce)),
        int16_multiplications=first.int16_multiplications,
        stream_reason=calls[0].stream_reason,
        layers={path.isa.name: [asdict(layer) for layer in path.tiers[main].layers] for path in calls},
        weight_bytes={path.isa.name: path.tiers[0].weight_bytes for path in calls},
    )
