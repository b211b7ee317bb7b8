"""That the check of our TensorRT calls finds planted faults. `.ci/check-tensorrt` runs it on the source."""

import ast

import pytest
from tensorrt_calls import check, names_defined


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("trt.TensorIOMode.INPUT", "trt.TensorIOMode.IN"),
        ("trt.Runtime(logger)", "trt.Runtime()"),
        ("context.execute_async_v3(stream)", "context.execute_async_v4(stream)"),
        ("context.execute_async_v3(stream_handle=1)", "context.execute_async_v3(stream=1)"),
        ("objects[2].set_input_shape(name, shape)", "objects[2].set_input_shape(shape)"),
        ("engine.num_io_tensors", "engine.num_io_tensors()"),
        ("inspector.execution_context = 1", "engine.num_io_tensors = 1"),
        ("a.num_io_tensors, b.execute_async_v3(1)", "a.num_io_tensors, a.execute_async_v3(1)"),
        ("backend.network_from_onnx_bytes(b, strongly_typed=1)", "backend.network_from_onnx_bytes(b, typed=1)"),
    ],
)
def test_a_wrong_name_or_call_is_found(right, wrong):
    bindings = pytest.importorskip("tensorrt_rtx")
    header = "import tensorrt as trt\nfrom polygraphy.backend import trt as backend\n"
    faults = [check(ast.parse(header + line), bindings, names_defined([]))[1] for line in (right, wrong)]
    assert list(map(len, faults)) == [0, 1], faults
