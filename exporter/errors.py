"""The exporter's own errors. Those that the user can mend are BadInput as well."""

from sparsegate.parity.errors import BadInput


class ExporterError(Exception):
    """The root of every error that loading, compression and export define."""


class NoEffect(ExporterError, BadInput):
    """A recipe would leave this model as it is."""


class TooLarge(ExporterError, BadInput):
    """A checkpoint would take far more memory than its size suggests."""


class Unexportable(ExporterError, BadInput):
    """A `forward` cannot be written as ONNX, or its ONNX computes something else."""


class BrokenPattern(ExporterError, RuntimeError):
    """Weights that are recorded as 2:4 were not exported so. It is never the user's fault."""
