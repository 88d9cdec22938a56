"""Handing an array's values to Python, NumPy and other libraries."""
