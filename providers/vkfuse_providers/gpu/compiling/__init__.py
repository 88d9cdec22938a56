"""From a shader's text to a built kernel, without holding up the event loop."""
