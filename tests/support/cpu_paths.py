"""Every instruction set that can run here, and seeded layers to run on them."""

import ctypes
import mmap

import numpy as np

from sparsegate.engines import cpu
from sparsegate.engines.cpu import isa
from sparsegate.engines.cpu.codegen import Model
from sparsegate.engines.cpu.compiler import Compiled
from sparsegate.engines.engine import Options
from sparsegate.engines.graph import Activation, Dense, Graph, Input, Linear, Slide
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import MAIN, Tier


class EmulatedVnni(isa.Isa):
    """The 512-bit layouts and tiles, with vpdpbusd in generic IR and vpshufb as two halves."""

    shuffles = True

    def shuffle_bytes(self, table, indices):
        halves = range(32), range(32, 64)
        low, high = (isa.AVX2.shuffle_bytes(table.shuffle(half), indices.shuffle(half)) for half in halves)
        return low.shuffle(range(64), high)

    def dot_16(self, left, right):
        return isa.PORTABLE.dot_16(left, right)


PATHS = isa.available()
if isa.AVX2 in PATHS and isa.AVX512_VNNI not in PATHS:
    PATHS.append(EmulatedVnni("emulated-vnni", isa.AVX2.features, isa.AVX512_VNNI.lanes, isa.AVX512_VNNI.tile_rows))


def graph_of(layers):
    operations = [Input("features", (), 1, layers[0].weight.shape[1])]
    for own in layers:
        outputs, inputs = own.weight.shape
        operations.append(Dense(own.name, (operations[-1],), 1, outputs, Slide(1), Slide(1), inputs, own))
    return Graph((operations[0].width,), operations[-1].width, operations)


def graph_engine(graph, options, path=None, fine_rows=None):
    return Compiled([Model(graph, fine_rows)], options, [path or isa.chosen()]).engine()


def engine_of(layers, path=None, **options):
    return graph_engine(graph_of(layers), Options(**options), path)


def built(model, options):
    """Through the files, for this host's instruction set."""
    spec = EngineSpec((Tier(MAIN, model),), options, this_host_only=True)
    cpu.build_tiers(spec, model.parent)
    return cpu.load_tiers(spec, model.parent)


def two_of_four(weight, rng):
    groups = weight.reshape(-1, 4).copy()
    np.put_along_axis(groups, rng.random(groups.shape).argsort(1)[:, :2], 0, 1)
    return groups.reshape(weight.shape)


def layer(rng, inputs, outputs, kind="int8", activation="relu", alpha=0.125):
    """`kind` is float, int8 or 2:4. Scaled so that standard normal inputs give outputs like them."""
    bias, function = rng.normal(0, 0.2, outputs).astype(np.float32), Activation(activation, alpha)
    if kind == "float":
        weight = rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)
        return Linear(f"{inputs}-{outputs}", weight, None, bias, activation=function)
    weight = np.clip(np.rint(rng.normal(0, 45, (outputs, inputs))), -127, 127).astype(np.int8)
    weight = two_of_four(weight, rng) if kind == "2:4" and inputs % 4 == 0 else weight
    scale = (rng.uniform(1, 2, outputs) / 45 / inputs**0.5).astype(np.float32)
    multiplier = rng.uniform(0.5, 1.5, inputs).astype(np.float32)
    return Linear(f"{inputs}-{outputs}", weight, scale, bias, multiplier, float(rng.uniform(2, 8) / 127), function)


def passing(width, activation="identity", alpha=0.0):
    """A float layer that only applies an activation."""
    weight, bias = np.eye(width, dtype=np.float32), np.zeros(width, np.float32)
    return Linear("passing", weight, None, bias, activation=Activation(activation, alpha))


def row_by_row(engine, features):
    return np.concatenate([engine(row[None]) for row in features])


def before_a_guard_page(array):
    """A copy that ends where readable memory does, so that touching a byte past it kills the process."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    room = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = room[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
