"""From a plan's bytes to a provider and a task for each group. It knows of no client."""
