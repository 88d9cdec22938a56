"""Runs a graph of steps: one by one, or as jitted stages."""
