"""From a model's file to a graph of steps, and its weights."""
