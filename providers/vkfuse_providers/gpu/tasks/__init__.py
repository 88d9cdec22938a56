"""Programs as the tasks that the daemon runs."""
