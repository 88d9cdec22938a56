"""The rows for scientific programs."""
