"""Write the one self-contained ONNX file that every engine is built from."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from sparsegate.exporter.errors import Unexportable
from sparsegate.exporter.export.capture import capture, refusal, without_value_checks
from sparsegate.exporter.export.compare import check_export
from sparsegate.exporter.export.folding import fold_batch_norms
from sparsegate.exporter.export.recurrent import replace_recurrent
from sparsegate.exporter.export.rehearsal import rehearse
from sparsegate.exporter.export.tidy import tidy
from sparsegate.exporter.models.attention import explicit_attention
from sparsegate.parity.data.market import Floats

OPSET = 20
TRACED_BATCH = 7  # torch treats sizes 0 and 1 as constants


def export_onnx(model: nn.Module, examples: Floats, path: Path) -> None:
    """`model` returns (batch, outputs), as `load_model` arranges. Nothing is written unless the check passes."""
    reference = explicit_attention(model).cpu().eval()
    example = torch.tensor(examples[[row % len(examples) for row in range(TRACED_BATCH)]])
    prepared = fold_batch_norms(reference, example)
    with _quiet(), without_value_checks():
        rehearsal = rehearse(prepared, example)
        replace_recurrent(prepared)
        try:
            program = torch.onnx.export(
                capture(prepared, example, rehearsal),
                input_names=["features"],
                output_names=["outputs"],
                opset_version=OPSET,
                verbose=False,
            )
        except Unexportable:
            raise
        except Exception as error:
            raise refusal(model, error, rehearsal) from error
    assert program is not None
    tidy(program.model)
    graph = program.model_proto.SerializeToString(deterministic=True)
    quantized = any(node.op_type == "QuantizeLinear" for node in program.model.graph)
    check_export(reference, graph, examples, quantized)
    path.write_bytes(graph)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, and prints the partial graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
