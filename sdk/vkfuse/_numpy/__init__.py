"""NumPy's own functions and ufuncs on vkfuse arrays: lazy where there is a counterpart, else through the host."""

from vkfuse._numpy.functions import call_function
from vkfuse._numpy.ufuncs import call_ufunc

__all__ = ["call_function", "call_ufunc"]
