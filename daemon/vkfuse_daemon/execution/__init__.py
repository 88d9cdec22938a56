"""Defining and running plans for clients."""
