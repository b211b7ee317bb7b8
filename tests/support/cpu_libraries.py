"""Seeded engines of several tiers for the `cpu` target, and what they should answer."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from cpu_paths import graph_engine
from onnx_chains import write_chain
from onnx_windows import WindowModel, windows_of

from sparsegate.engines import targets
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Options, rows_of
from sparsegate.engines.lowering import lower
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import NearTies, ProvenRange, Tier, answering_tier

KINDS = ["mlp", "wide outputs", "flat window", "flat window, features first", "stream", "stream, features first"]
FEATURES, WINDOW = 20, 6
AWKWARD_NAMES = ('a"b\\', "*/ #error $abi ??/", "line\nbreak", "größe 1", "%s\t7")
NAMES = (*AWKWARD_NAMES, *(f"f_{place}" for place in range(FEATURES - len(AWKWARD_NAMES))))


def ball(radius):
    center, scale = np.linspace(-0.25, 0.25, FEATURES, dtype="f"), np.linspace(0.75, 1.25, FEATURES, dtype="f")
    parts = center - 2.4 * radius * scale, center + 2.7 * radius * scale, center, 1 / scale
    return ProvenRange(*(tuple(part.tolist()) for part in parts), radius)


def write_model(path, kind, seed, int8):
    first = "features first" in kind
    if "stream" in kind:
        model = WindowModel(seed, WINDOW, FEATURES, features_first=first)
        model.x = model.node(
            "Add", model.x, model.node("Mul", model.node("Mul", model.x, model.x), 0.1)
        )  # can overflow
        model.conv(12, int8, "relu", kernel=(2, 1))
        model.recurrent("GRU", 9, "forward")
        model.head(path, "last")
        return model.options
    window = WINDOW if "window" in kind else 1
    shape = None if window == 1 else (FEATURES, window) if first else (window, FEATURES)
    widths = [window * FEATURES, 36, 200, 27 if kind == "wide outputs" else 3]
    write_chain(path, widths, [False, int8, False], int8, seed=seed, input_shape=shape)
    return Options(window=window, features_first=first)


@dataclass
class Built:
    spec: EngineSpec
    folder: Path

    @classmethod
    def of(cls, folder, kind, radii=(1.5,), seed=0, **fields):
        return cls.built(replace(cls.spec_of(folder, kind, radii, seed), **fields), folder)

    @staticmethod
    def spec_of(folder, kind, radii, seed=0):
        """Each tier has other weights, so an answer shows which one gave it."""
        folder.mkdir(exist_ok=True)
        tiers = []
        for number, (name, radius) in enumerate(
            zip(["fast", "main", "dense"][-1 - len(radii) :], [*radii, None], strict=True)
        ):
            options = write_model(folder / f"{name}.onnx", kind, seed + number, int8=radius is not None)
            tiers.append(Tier(name, folder / f"{name}.onnx", radius and ball(radius)))
        rule = DecisionRule(entry=0.3, exit=0.1, score_output=1)
        return EngineSpec(tuple(tiers), options, NAMES, rule, this_host_only=True)

    @classmethod
    def built(cls, spec, folder):
        (folder / "cpu").mkdir(exist_ok=True)
        targets.build("cpu", spec, folder / "cpu")
        return cls(spec, folder / "cpu")

    @classmethod
    def with_near_ties(cls, folder, kind, softmax=False, radii=(0.8, 2.0)):
        """Its fast tier hands over about half of the samples within its range."""
        built = cls(cls.spec_of(folder, kind, radii), folder / "cpu")
        fast, *later = built.spec.tiers
        outputs = built.outputs_of(fast, built.windows(built.rows(200)))
        faces = np.random.default_rng(0).standard_normal((2, 2, outputs.shape[1] + 1)) * 0.1 ** np.arange(2)[:, None]
        ties = NearTies(tuple(tuple(map(tuple, region)) for region in faces.tolist()), softmax)
        ties = replace(ties, margin=float(np.sort(ties.distance(outputs))[len(outputs) // 2 :][:2].mean()))
        return cls.built(replace(built.spec, tiers=(replace(fast, near_ties=ties), *later)), folder)

    def load(self):
        return targets.load("cpu", self.spec, self.folder)

    def rows(self, count=90):
        """Stretches of usual rows, with a few that are far out."""
        rng = np.random.default_rng(0)
        sizes = np.resize([0.4] * 14 + [1.3] + [0.4] * 9 + [9, 5], count)[:, None]
        return (sizes * rng.standard_normal((count, FEATURES))).astype(np.float32)

    def windows(self, rows):
        return windows_of(rows, self.spec.options, lower(self.spec.tiers[0].model).input_shape)

    def tiers_of(self, x):
        (first, *later), rows = self.spec.tiers, rows_of(x, self.spec.options)
        tiers = answering_tier(self.spec.tiers, rows)
        if first.near_ties:
            tied = np.flatnonzero(tiers == 0)[first.near_ties.contains(self.outputs_of(first, x[tiers == 0]))]
            tiers[tied] = 1 + answering_tier(later, rows[tied])
        return tiers

    def outputs_of(self, tier, x):
        graph, options = lower(tier.model), self.spec.options
        if len(graph.input_shape) > 2:
            graph = lower(tier.model, options.window, options.features_first)
        return graph_engine(graph, options)(x)

    def expected(self, x):
        """From an engine of each tier's model alone, and the range test in NumPy."""
        tiers = self.tiers_of(x)
        answers = np.empty((len(x), lower(self.spec.tiers[0].model).outputs), np.float32)
        for number, tier in enumerate(self.spec.tiers):
            answers[tiers == number] = self.outputs_of(tier, x[tiers == number])
        return answers
