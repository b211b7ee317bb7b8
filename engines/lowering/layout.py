"""Bring a view into the order that an operation reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparsegate.engines.graph import Gather, Indices, Operation
from sparsegate.engines.lowering.node import Array, Node, View

MIXES_SAMPLES = "mixes the samples of a batch, or treats them differently"


def arranged(name: str, source: Operation, index: Indices) -> Operation:
    """An operation whose matrix is `source.flat[index]`."""
    if index.shape == (source.rows, source.width) and np.array_equal(index.ravel(), np.arange(source.size)):
        return source
    return Gather(name, (source,), index.shape[0], index.shape[1], index)


def by_time(source: Operation, index: Indices) -> Indices:
    """Sorted lanes as a matrix: a row for each row of the source that they start in, where they share out evenly."""
    _, counts = np.unique(index[:, 0] // source.width, return_counts=True)
    return index.reshape(len(counts) if (counts == counts[0]).all() else 1, -1)


@dataclass(frozen=True)
class Lanes:
    """A view cut into the vectors that a node works on one at a time, such as the inputs of a linear layer."""

    view: View
    index: Indices  # (lanes of one sample, *the axes of a lane), in the order of their places in the source
    rank: Indices  # shaped like the view's other axes: sample * len(index) + lane

    @classmethod
    def of(cls, node: Node, view: View, axes: Sequence[int]) -> "Lanes":
        moved = np.moveaxis(view.index, axes, range(-len(axes), 0))
        outer, inner = moved.shape[: -len(axes)], moved.shape[-len(axes) :]
        if not moved.size or np.prod(outer) % view.batch:
            raise node.refuse(MIXES_SAMPLES)
        lanes = moved.reshape(-1, int(np.prod(inner)))
        order = np.argsort(lanes[:, 0], kind="stable")
        samples = lanes[order].reshape(view.batch, -1) - np.arange(view.batch)[:, None] * view.of.size
        if (samples != samples[0]).any() or samples.min() < 0 or samples.max() >= view.of.size:
            raise node.refuse(MIXES_SAMPLES)
        return cls(view, samples[0].reshape(-1, *inner), np.argsort(order).reshape(outer))

    def rows(self, name: str) -> Operation:
        """An operation that holds the lanes one after another."""
        return arranged(name, self.view.of, by_time(self.view.of, self.index.reshape(len(self.index), -1)))

    def result(self, operation: Operation, shape: Sequence[int], axes: Sequence[int]) -> View:
        """The view of an operation that turns each lane into one of `shape`, whose axes go to `axes`."""
        size = operation.size // len(self.index)
        index = (self.rank[..., None] * size + np.arange(size)).reshape(*self.rank.shape, *shape)
        return View(operation, np.moveaxis(index, range(-len(axes), 0), axes), self.view.batch)


def compact(node: Node, view: View) -> View:
    """The same values, as a view that uses each value of its operation exactly once."""
    lanes = Lanes.of(node, View(view.of, view.index[..., None], view.batch), [-1])
    return View(lanes.rows(node.name), lanes.rank, view.batch, dtype=view.dtype)


def with_zeros(node: Node, view: View, index: Indices) -> View:
    """The same operation by another index, in which -1 stands for zero. The axes keep their order in memory."""
    known = index >= 0
    samples = np.where(known, index // view.of.size, -1)
    for axis in range(index.ndim):  # the batch's axis is the one that alone tells the sample
        owners = samples.max(tuple(other for other in range(index.ndim) if other != axis), keepdims=True)
        if owners.min() >= 0 and not owners.size % view.batch and ((samples == owners) | ~known).all():
            break
    else:
        raise node.refuse(MIXES_SAMPLES)
    # What is folded into the batch's axis is one more axis of a sample.
    numbers = np.arange(index.size).reshape(index.shape).take(np.argsort(owners.ravel(), kind="stable"), axis)
    split = numbers.reshape(*index.shape[:axis], view.batch, -1, *index.shape[axis + 1 :])
    places = np.where(known, index - owners * view.of.size, -1).ravel()[split]

    def stride(along: int) -> float:
        steps = abs(np.diff(places, axis=along))[
            np.minimum(np.delete(places, 0, along), np.delete(places, -1, along)) >= 0
        ]
        return float(np.median(steps)) if steps.size else view.of.width if places.shape[along] > 1 else 0

    others = sorted(set(range(split.ndim)) - {axis}, key=stride, reverse=True)
    rows = places.shape[others[0]] if stride(others[0]) >= view.of.width else 1
    own = per_sample(node, places.transpose(axis, *others).reshape(view.batch, rows, -1))
    operation = Gather(node.name, (view.of,), rows, own.shape[1], own)
    return replace(view, of=operation, index=np.argsort(split.transpose(axis, *others).ravel()).reshape(numbers.shape))


def in_order_of(view: View, values: Array) -> Array:
    """Values that broadcast against a compact view, laid out as its operation's matrix for each sample."""
    placed = np.empty(view.index.size, values.dtype)
    placed[view.index] = np.broadcast_to(values, view.index.shape)
    return placed.reshape(view.batch, view.of.rows, view.of.width)


def per_sample(node: Node, samples: Array) -> Array:
    if not all(np.array_equal(samples[0], other, equal_nan=True) for other in samples[1:]):
        raise node.refuse(MIXES_SAMPLES)
    return np.asarray(samples[0])


def positions(node: Node, index: Indices, source: Operation) -> Indices:
    """From a view's index with the batch as its first axis, the positions that every sample takes from itself."""
    offsets = np.arange(len(index)).reshape(-1, *[1] * (index.ndim - 1)) * source.size
    own = per_sample(node, index - offsets)
    if own.min() < 0 or own.max() >= source.size:
        raise node.refuse(MIXES_SAMPLES)
    return own
