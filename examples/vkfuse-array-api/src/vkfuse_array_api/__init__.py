"""A device on any library of the array API standard, 2024.12 or later. Two plugins share it: `array-api` and `cupy`."""
