"""ONNX's operators, as functions in vkfuse's own operations."""
