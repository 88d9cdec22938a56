"""What is wrong with a model or a request, and the limits on a model."""

from vkfuse_plan.errors import Error

# Protobuf's own limit. A larger model keeps its weights in external files.
MAX_FILE_NBYTES = (1 << 31) - 1
# With all functions expanded.
MAX_NODES = 200_000
# Of graphs and functions inside each other.
MAX_DEPTH = 24


class InvalidModel(Error, ValueError):
    """The file is not a valid ONNX model."""


class InvalidArgument(Error, ValueError):
    """A request does not fit the model's inputs or outputs."""
