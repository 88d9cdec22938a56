"""Traced and planned functions as data, which one process makes and all of a user's processes run."""
