"""What a traced function reads besides its live arguments, and a quick test that none of it has changed.

While the function runs, `events` reports each instruction of the user's code, and `frames` repeats it on a shadow of
Python's stack. `record` notes each value from outside as a `Place`: the attribute, item or variable where it was found.
A place counts only once its value is used, which printing it or adding to a counter is not. `places` compiles those
that count into one function, which reads them again at each call and holds none of the user's arrays or objects.
"""
