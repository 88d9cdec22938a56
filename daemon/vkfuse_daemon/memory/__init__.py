"""Moving arrays: to and from clients, and between the device and the host."""
