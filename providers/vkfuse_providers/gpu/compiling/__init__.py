"""From a shader's text to a pipeline, without holding up the event loop."""
