"""Whether a failed build is the fault of the model or of the host, by TensorRT's error codes."""

from collections.abc import Set
from typing import Any


def model_is_at_fault(trt: Any, codes: Set[Any], on_gpu: bool) -> bool:
    """In doubt the host is blamed, which stops the build. Blaming the model would only skip the target."""
    if not codes:
        return False
    if on_gpu:  # a lack of memory comes under general codes too, such as INTERNAL_ERROR and UNSUPPORTED_STATE
        return codes <= {trt.ErrorCodeTRT.INVALID_ARGUMENT, trt.ErrorCodeTRT.INVALID_CONFIG}
    return codes.isdisjoint({trt.ErrorCodeTRT.FAILED_ALLOCATION, trt.ErrorCodeTRT.FAILED_INITIALIZATION})
