"""Check an exported graph against the torch model that it came from."""

import numpy as np
import torch
from torch import nn

from sparsegate.engines.baseline import stock_session
from sparsegate.exporter.errors import Unexportable
from sparsegate.parity.data.market import Floats

ROWS = 32
BATCH_SIZES = (1, 2, 13, ROWS)
FLOAT_NOISE, ROUNDING_NOISE = 1e-5, 1e-3


def check_export(model: nn.Module, graph: bytes, examples: Floats, quantized: bool) -> None:
    """Raise Unexportable unless the graph gives the model's outputs at every batch size.

    Runtimes round differently, and under INT8 that sometimes moves an activation by a whole step. So the limits are
    measured on the model: its typical row may move as far as float noise in the features moves it. Under INT8 its worst
    row may move as far as a noise that is large enough to flip roundings.
    """
    features = examples[np.linspace(0, len(examples) - 1, ROWS).astype(np.int64)]
    expected = _run(model, features)
    if not np.isfinite(expected).all():
        raise Unexportable(
            f"{type(model).__name__} gives NaN or infinity on finite features. Check their scaling and order."
        )

    def shift(noise: float) -> Floats:
        draws = np.random.default_rng(0).standard_normal(features.shape, dtype=np.float32)
        whole = features == features.round()
        moved = (features * (1 + noise * np.where(whole, abs(draws), draws))).astype(np.float32)
        try:
            return _row_errors(_run(model, moved), expected)
        except (IndexError, RuntimeError):  # a small category stays itself, but a large one can leave its embedding
            return _row_errors(_run(model, np.where(whole, features, moved)), expected)

    floor, float_shift = 1e-4 * np.abs(expected).max(), shift(FLOAT_NOISE)
    typical_limit = floor + 4 * np.median(float_shift)
    worst_limit = floor + 4 * (shift(ROUNDING_NOISE) if quantized else float_shift).max()
    session = stock_session(graph, literal=True)  # fused integer kernels can saturate without VNNI
    for size in BATCH_SIZES:
        fault = f"The export of {type(model).__name__} differs from it at batch size {size}"
        advice = "Look for code in forward that depends on the batch size, or on anything but its input."
        try:
            parts = [session.run(None, {"features": features[at : at + size]})[0] for at in range(0, ROWS, size)]
            errors = _row_errors(np.concatenate(parts), expected)
        except Exception as error:
            raise Unexportable(f"{fault}: {error}. {advice}") from error
        for which, found, limit in (("median", np.median(errors), typical_limit), ("worst", errors.max(), worst_limit)):
            if not found <= limit:
                raise Unexportable(
                    f"{fault}: the {which} row is off by {found:.3g}, where {limit:.3g} is allowed. {advice}"
                )


@torch.no_grad()
def _run(model: nn.Module, features: Floats) -> Floats:
    outputs: Floats = model(torch.tensor(features, dtype=torch.float32)).numpy()
    return outputs


def _row_errors(outputs: Floats, expected: Floats) -> Floats:
    if outputs.shape != expected.shape:
        raise ValueError(f"its outputs have shape {outputs.shape}, not {expected.shape}")
    errors: Floats = np.abs(outputs - expected).max(axis=1)
    return errors
