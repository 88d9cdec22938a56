"""Reverse-mode gradients. The daemon knows nothing of them."""
