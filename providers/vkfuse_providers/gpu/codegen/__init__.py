"""The parts from which kernels build their shaders and dispatches."""
