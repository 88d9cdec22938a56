"""The dispatches for each kind of group."""
