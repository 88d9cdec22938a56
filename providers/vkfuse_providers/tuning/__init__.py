"""Choosing among the variants of a kernel: by shape, by timing them, or as the settings force."""

from vkfuse_providers.tuning.choices import FAMILIES, Choices
from vkfuse_providers.tuning.tuner import Timed, Tuner, settled

__all__ = ["FAMILIES", "Choices", "Timed", "Tuner", "settled"]
