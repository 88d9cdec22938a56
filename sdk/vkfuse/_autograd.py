"""Reverse-mode gradients. They are ordinary graph nodes, so backward passes fuse like any other work."""

from vkfuse._tape import held, with_gradient

__all__ = ["held", "with_gradient"]
