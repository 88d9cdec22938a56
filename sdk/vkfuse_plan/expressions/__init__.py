"""Building and reading graphs, beyond the constructors of `graph`."""
