"""Finding the installed plugins, and opening their providers."""
