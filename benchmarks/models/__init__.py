"""The rows that run well-known models from ONNX files, which they make from seeded random weights."""
