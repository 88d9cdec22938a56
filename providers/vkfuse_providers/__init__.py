"""The provider specification, and the built-in providers. They are registered like any plugin."""
