"""The types that a model declares for its values."""

from typing import NamedTuple

from vkfuse_plan.dtypes import DType


class Declared(NamedTuple):
    """Of a sequence, the dtype and shape are those of its tensors. None is whatever the model leaves open."""

    # As ONNX Runtime spells it, such as "seq(tensor(float))".
    text: str = ""
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    is_sequence: bool = False
    is_optional: bool = False
