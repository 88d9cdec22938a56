"""Each kind of group in NumPy, one block at a time."""
