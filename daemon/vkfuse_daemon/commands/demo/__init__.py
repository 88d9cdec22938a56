"""`vkfuse demo`: worker processes normalise images, then a PCA of their patches, on each provider."""
