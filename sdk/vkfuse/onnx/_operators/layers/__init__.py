"""The operators of neural networks' layers."""

# isort: off
from vkfuse.onnx._operators.layers import (
    activations, attention, convolutions, dropout, losses, microsoft_attention, microsoft_fused, microsoft_norms,
    microsoft_quantized, norms, packed_weights, pooling, products, quantized_products, quantizing, recurrent, regions,
    resizing, rotary, sampling,
)  # fmt: skip
from vkfuse.onnx._operators.values import Operators

_MODULES = (
    activations, attention, convolutions, dropout, losses, microsoft_attention, microsoft_fused, microsoft_norms,
    microsoft_quantized, norms, packed_weights, pooling, products, quantized_products, quantizing, recurrent, regions,
    resizing, rotary, sampling,
)  # fmt: skip

OPERATORS: Operators = {name: rows for module in _MODULES for name, rows in module.OPERATORS.items()}
