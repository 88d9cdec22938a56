"""The calculus: for each primitive, how the gradient of its result gives those of its arguments.

For complex numbers a rule takes and gives dL/dx - i dL/dy, with which a holomorphic function's rule is its real one.
`grad` conjugates once at the end.
"""
