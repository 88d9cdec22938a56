"""What a client and the daemon send each other, and the checks on it."""
