"""NumPy's own functions and ufuncs on vkfuse arrays: lazy where there is a counterpart, else through the host."""
