"""MatMul, Gemm and Einsum: a linear layer where one side is a matrix of weights, and otherwise a sum of products."""

import functools
import operator
import string
from collections import Counter
from dataclasses import replace

import numpy as np

from sparsegate.engines.lowering.arithmetic import affine
from sparsegate.engines.lowering.compute import broadcast_shape, moved, pointwise, reduction, shape_of
from sparsegate.engines.lowering.layers import linear, weight_of
from sparsegate.engines.lowering.node import Array, Node, Operand, Value, View


def matmul(node: Node) -> list[Value]:
    turned = [node.attributes.get(name) for name in ("transA", "transB")]
    if isinstance(node.inputs[1], View) or turned[0] or node.constant(1).ndim != 2:
        left, right = (moved(node.operand(at), np.transpose) if turned[at] else node.operand(at) for at in range(2))
        result = _matrix_product(node, left, right)
    else:
        view = node.view(rounded=True)
        result = linear(node, view, *weight_of(node, view, 0 if turned[1] else 1))
    alpha, beta = node.attributes.get("alpha", 1.0), node.attributes.get("beta", 1.0)
    if node.has(2) and isinstance(addend := node.operand(2), View):
        return [pointwise(node, lambda x, addend: x * alpha + addend * beta, result, addend)]
    if alpha == 1 and not node.has(2):
        return [replace(result, dtype=node.dtype)]
    return [affine(node, result, alpha, beta * node.constant(2, 0.0))]


def _matrix_product(node: Node, left: Operand, right: Operand) -> View:
    if len(shape_of(right)) == 1:
        return _dot(node, left, right)
    right = moved(right, lambda values: values.swapaxes(-1, -2))
    if len(shape_of(left)) == 1:
        return _dot(node, left, right)
    return _dot(node, moved(left, lambda values: values[..., None, :]), moved(right, lambda x: x[..., None, :, :]))


def _dot(node: Node, left: Operand, right: Operand) -> View:
    """Along the last axis. The others broadcast."""
    view, other = (left, right) if isinstance(left, View) else (right, left)
    assert isinstance(view, View)
    if not isinstance(other, View):
        shape = broadcast_shape(node, view.index.shape, shape_of(other))
        weight, index = (np.reshape(x, (1,) * (len(shape) - np.ndim(x)) + np.shape(x)) for x in (other, view.index))
        shared = tuple(slice(1 if size > 1 else None) for size in index.shape[:-1])
        if weight.shape[-1] == index.shape[-1] and (weight == weight[shared]).all():  # every lane meets all the weights
            weight = weight[shared]
            result = linear(node, replace(view, index=index), weight.reshape(-1, shape[-1]).astype(np.float32), None)
            outputs = np.arange(weight[..., 0].size).reshape(weight.shape[:-1])
            return replace(result, index=result.index[..., 0] + outputs)
    return reduction(node, "dot", operator.mul, view, other)


def fourier(node: Node) -> list[Value]:
    """DFT, as a linear layer on real and imaginary parts: a window is too short for an FFT to gain much."""
    view, inverse, one_sided = node.view(), node.attributes.get("inverse"), node.attributes.get("onesided")
    axis = int(node.constant(2, -2).item() if node.opset >= 20 else node.attributes.get("axis", 1)) % view.index.ndim
    index = np.moveaxis(view.index, axis, -2)
    size, parts = index.shape[-2:]
    basis = np.kron(np.eye(size), np.array([[1], [1j]])[:parts])
    length = int(node.constant(1).item()) if node.has(1) else None
    if inverse and one_sided:
        images = np.fft.irfft(basis, length)[..., None]
    else:
        spectra = (np.fft.ifft if inverse else np.fft.fft)(basis, length)
        images = np.stack([spectra.real, spectra.imag], -1)[:, : spectra.shape[1] // 2 + 1 if one_sided else None]
    weight = images.reshape(len(images), -1).T.round(15).astype(np.float32)
    result = linear(node, replace(view, index=index.reshape(*index.shape[:-2], -1)), weight, None)
    return [replace(result, index=np.moveaxis(result.index.reshape(*index.shape[:-2], *images.shape[1:]), -2, axis))]


def einsum(node: Node) -> list[Value]:
    operands = node.operands()
    labels, wanted = _labels(node.attributes["equation"], [len(shape_of(operand)) for operand in operands])
    first = next(at for at, operand in enumerate(operands) if isinstance(operand, View))
    result, own = operands.pop(first), labels.pop(first)
    for at, (other, theirs) in enumerate(zip(operands or [np.ones(())], labels or [""], strict=True)):
        both = dict.fromkeys(own + theirs)
        kept = "".join(label for label in both if label in wanted + "".join(labels[at + 1 :]))
        summed = "".join(label for label in both if label not in kept)
        pair = [
            moved(one, functools.partial(_aligned, its, kept + summed)) for one, its in ((result, own), (other, theirs))
        ]
        if summed:
            terms = broadcast_shape(node, *(shape_of(one)[len(kept) :] for one in pair))
            result = _dot(node, *(moved(one, functools.partial(_flattened, terms)) for one in pair))
        else:
            result = pointwise(node, operator.mul, *pair) if operands else pair[0]
        own = kept
    return [replace(moved(result, functools.partial(_aligned, own, wanted)), dtype=node.dtype)]


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Of each operand's axes and of the result's, with letters in place of the ellipsis."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    parts, spare = given.split(","), "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(label for label, n in Counter(given).items() if n == 1 and label.isalpha()))
    most = max(hidden)
    labels = [part.replace("...", spare[most - count : most]) for part, count in zip(parts, hidden, strict=True)]
    return labels, wanted.replace("...", spare[:most])


def _aligned(labels: str, wanted: str, values: Array) -> Array:
    """With the wanted axes, of size one where it has no such label. A repeated label takes the diagonal."""
    present = np.einsum(f"{labels}->{''.join(label for label in wanted if label in labels)}", values)
    return np.expand_dims(present, [axis for axis, label in enumerate(wanted) if label not in labels])


def _flattened(terms: tuple[int, ...], values: Array) -> Array:
    outer = values.shape[: -len(terms)]
    return np.broadcast_to(values, outer + terms).reshape(*outer, -1)
