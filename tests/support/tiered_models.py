"""A model whose tiers give unlike answers, and stand-ins that let the GPU targets' host code build and load it."""

import contextlib
from types import SimpleNamespace

import numpy as np
import torch
from onnx_chains import write_chain
from stand_in_driver import GPU, Driver, PlayedKernel

from sparsegate.engines import reference
from sparsegate.engines.cuda import with_torch
from sparsegate.engines.engine import Options
from sparsegate.engines.gpu import resident
from sparsegate.engines.gpu.resident.plan import candidates
from sparsegate.engines.lowering import lower
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import ProvenRange, Tier

NAMES = tuple(f"f_{place}" for place in range(8))
CENTER, SCALE = np.linspace(-0.25, 0.25, 8, dtype="f"), np.linspace(0.75, 1.25, 8, dtype="f")


def ball(radius):
    """Both its box and its radius turn some rows away."""
    parts = CENTER - 1.8 * radius * SCALE, CENTER + 2.1 * radius * SCALE, CENTER, 1 / SCALE
    return ProvenRange(*(tuple(part.tolist()) for part in parts), radius)


class TieredModel:
    """A tier for each radius, and a last one. All are 2:4, and those that hand over are INT8."""

    def __init__(self, folder, radii, options=None):
        self.options = options = options or Options()
        shape = (options.window, len(NAMES))
        self.shape = (len(NAMES),) if options.window == 1 else shape[::-1] if options.features_first else shape
        names, tiers = [*["main", "second"][: len(radii)], "dense" if radii else "main"], []
        for seed, (name, radius) in enumerate(zip(names, [*radii, None], strict=True)):
            widths, int8 = [options.window * len(NAMES), 8, 3], radius is not None
            path = write_chain(folder / f"{name}.onnx", widths, int8, True, seed=seed, input_shape=self.shape)
            tiers.append(Tier(name, path, radius and ball(radius)))
        self.spec = EngineSpec(tuple(tiers), options, NAMES)
        self._layers = [lower(tier.model).chain() for tier in tiers]

    def weights(self, tier):
        return self._layers[tier][0].float_weight

    def samples(self, count):
        random = np.random.default_rng(0)
        sizes = random.choice([0.3, 1, 2, 4], (count, *[1] * len(self.shape)))
        return (sizes * random.standard_normal((count, *self.shape))).astype(np.float32)

    def windows(self, rows):
        windows = np.lib.stride_tricks.sliding_window_view(rows, self.options.window, 0)
        return (windows if self.options.features_first else windows.swapaxes(1, 2)).reshape(-1, *self.shape)

    def tier_of(self, sample):
        """From the definition of a proven range, in float64."""
        rows = np.atleast_2d(sample.T if self.options.features_first else sample).astype(np.float64)
        for place, tier in enumerate(self.spec.tiers):
            proven = tier.proven_range
            if proven is None or all(
                (proven.low <= row).all()
                and (row <= proven.high).all()
                and np.sqrt(np.mean(((row - proven.center) * proven.inverse_scale) ** 2)) <= proven.radius
                for row in rows
            ):
                return place

    def counts(self, x):
        tiers = list(map(self.tier_of, x))
        return {tier.name: tiers.count(place) for place, tier in enumerate(self.spec.tiers)}

    def assert_answers(self, outputs, x, tiers=None):
        """The tolerance allows for fp16 and an INT8 step. Another tier's answer is much further off."""
        tiers = list(map(self.tier_of, x)) if tiers is None else tiers
        each = np.stack([reference.run_chain(layers, x) for layers in self._layers])
        np.testing.assert_allclose(outputs, each[tiers, np.arange(len(x))], atol=0.04, rtol=0.01)


def stand_in_resident(patch):
    """`resident` builds a kernel that a thread plays."""
    driver = Driver(patch)

    def build(model, folder, options):
        graph, cubin = lower(model), str(folder).encode()
        layers = graph.chain()
        driver.kernels[cubin] = PlayedKernel(layers)
        sizes = {"parameters": 7, "registers": 0, "shared_memory": 0}
        compiled = SimpleNamespace(plan=candidates(layers, 4)[0], cubin=cubin, name="serve", **sizes)
        resident.write(folder, GPU, layers, graph.input_shape, compiled)

    patch.setattr(resident, "build", build)
    return driver


def torch_on_the_cpu(patch):
    """With dense tensors, and calls for CUDA graphs."""

    def capture(work):
        result = work()
        return SimpleNamespace(replay=lambda: result.copy_(work())), result

    patch.setattr(with_torch, "DEVICE", "cpu")
    patch.setattr(with_torch, "require", lambda *_: GPU)
    patch.setattr(with_torch, "libraries", dict)
    patch.setattr(with_torch, "on_stream", contextlib.nullcontext)
    patch.setattr(with_torch, "capture", capture)
    patch.setattr(torch.sparse, "to_sparse_semi_structured", lambda weight: weight)


def stand_in_torch(patch):
    """The torch targets run on the CPU, with NumPy for the kernels."""
    from sparsegate.engines.gpu import semi_structured
    from sparsegate.engines.gpu.semi_structured import network

    def build(model, folder, options):
        kernels = {size: [{"kind": "dense"}] * len(lower(model).chain()) for size in options.batch_sizes}
        semi_structured.stamp.write(folder, GPU, {}, kernels=kernels)

    def run(self, features, chosen):
        return torch.tensor(reference.run_chain([layer.linear for layer in self.layers], features.numpy()))

    torch_on_the_cpu(patch)
    patch.setattr(semi_structured, "build", build)
    patch.setattr(network.Network, "__call__", run)
