"""What a group's results should be, and how far from that they may be. It shares no arithmetic with a provider.

Values are NumPy's in a wider dtype, rounded after each operation. Beside each runs the error that docs/numerics.md
allows so far, so a cancellation or a comparison that rounding could tip widens the bound for that element alone.
"""

from vkfuse_providers.oracle.estimate import Estimate, Values, are_equal
from vkfuse_providers.oracle.groups import expected, expected_at, satisfies_equations

__all__ = ["Estimate", "Values", "are_equal", "expected", "expected_at", "satisfies_equations"]
