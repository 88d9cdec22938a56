"""From a graph to a plan, and from a composite or rowwise group back to primitive groups."""
