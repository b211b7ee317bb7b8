"""What can go wrong in building, loading and calling an engine."""


class EngineError(Exception):
    """The root of this package's errors."""


class BadFeatures(EngineError, ValueError):
    """An engine was given the wrong shape or columns, a value that is not finite, or one that overflows the model."""


class BadRelease(EngineError, ValueError):
    """A release or ONNX file is missing, changed, ungated or of a newer format."""


class Unsupported(EngineError, ValueError):
    """This target cannot serve this model. The message names the layer and the reason."""


class HostLacks(EngineError, RuntimeError):
    """This host lacks hardware or a library, or computes differently from the host that was gated."""


class Refused(EngineError, RuntimeError):
    """A rule of the gate stops a release, apart from the comparison of outputs."""
