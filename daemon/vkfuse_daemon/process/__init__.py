"""What the supervisor and the serving process both need."""
