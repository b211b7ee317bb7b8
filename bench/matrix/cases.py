"""The rows of the benchmark matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import product

from torch import nn

from sparsegate.bench.matrix import networks
from sparsegate.bench.matrix.ticks import StatefulGru
from sparsegate.parity.errors import BadInput

BATCHES = (1, 8, 256, 4096)
FEATURES = 100


@dataclass(frozen=True)
class Mlp:
    width: int
    depth: int = 4  # linear layers. The first and the last are float
    two_four: bool = False
    activation: str = "relu"
    batches: tuple[int, ...] = BATCHES

    @property
    def name(self) -> str:
        return f"mlp-{self.width}x{self.depth}-{self.activation}-{'2:4' if self.two_four else 'dense'}"

    @property
    def widths(self) -> list[int]:
        return [FEATURES, *[self.width] * (self.depth - 1), networks.CLASSES]


@dataclass(frozen=True)
class NetworkCase:
    name: str
    make: Callable[[int], nn.Module]  # from the count of features
    features: int
    window: int
    int8: bool
    features_first: bool = False
    leading: tuple[int, ...] = ()  # axes before the window's, in one sample
    batches: tuple[int, ...] = BATCHES[:3]
    stateful: bool = False


Case = Mlp | NetworkCase

# One call of the slowest peer takes seconds on the larger models at batch 4,096, which is left to the full matrix.
DEFAULT: tuple[Case, ...] = (
    Mlp(64, 2),
    Mlp(128),
    Mlp(200, 8, two_four=True),
    Mlp(256, activation="gelu"),
    Mlp(333, 5),
    Mlp(512),
    Mlp(512, two_four=True),
    Mlp(1000, 3, two_four=True, activation="tanh"),
    Mlp(2048, batches=BATCHES[:3]),
    Mlp(2048, two_four=True, batches=BATCHES[:3]),
    Mlp(4096, 3, two_four=True, batches=BATCHES[:3]),
    NetworkCase("residual", networks.Residual, FEATURES, 1, int8=True, batches=BATCHES),
    NetworkCase("conv1d", networks.temporal_convolution, 40, 50, int8=True, features_first=True),
    NetworkCase("deeplob", networks.DeepLob, 40, 100, int8=False, leading=(1,), batches=BATCHES[:2]),
    NetworkCase("lstm", partial(networks.RecurrentNet, nn.LSTM), 6, 60, int8=False),
    NetworkCase("gru", partial(networks.RecurrentNet, nn.GRU), 6, 60, int8=False),
    NetworkCase("gru-tick", StatefulGru, 6, 1, int8=True, batches=(1,), stateful=True),
    NetworkCase("gru-tick-fp32", StatefulGru, 6, 1, int8=False, batches=(1,), stateful=True),
    NetworkCase("transformer", networks.Transformer, 40, 32, int8=True),
    NetworkCase("bilinear", partial(networks.Bilinear, window=10), 40, 10, int8=False),
    NetworkCase("bin", partial(networks.NormalisedBilinear, window=10), 40, 10, int8=False, features_first=True),
)


def _full() -> list[Case]:
    both = (False, True)
    grid = [Mlp(width, 4, sparse) for width, sparse in product((64, 100, 128, 256, 512, 1024, 2048, 4096), both)]
    grid += [Mlp(512, depth, sparse) for depth, sparse in product((3, 6, 8), both)]
    grid += [Mlp(512, 4, sparse, activation) for activation, sparse in product(("gelu", "tanh"), both)]
    return list({case.name: case for case in (*grid, *DEFAULT)}.values())


def select(patterns: list[str], full: bool) -> list[Case]:
    """A pattern looks through the full matrix, so that any of its cases can be run alone."""
    if not patterns:
        return _full() if full else list(DEFAULT)
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in _full()):
            names = ", ".join(case.name for case in _full())
            raise BadInput(f"--only {pattern} matches no model of the matrix. They are: {names}")
    return [case for case in _full() if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
