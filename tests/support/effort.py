"""Sizes and counts that `--thorough` raises."""

# Set by conftest.py before any test is imported.
is_thorough = False


def pick(*, quick, thorough):
    return thorough if is_thorough else quick
