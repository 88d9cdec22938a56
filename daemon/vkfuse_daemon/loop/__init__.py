"""The serving process's event loop: from a greeting or a request to a client's turn."""
