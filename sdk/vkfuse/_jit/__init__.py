"""Tracing a function once and replaying its plan. Only `jit` is imported before a function is jitted."""
