"""Device memory, and the stream of submissions that a driver is given."""
