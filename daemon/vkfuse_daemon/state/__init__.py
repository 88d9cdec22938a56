"""What the daemon knows of its clients, their arrays and its own work."""
