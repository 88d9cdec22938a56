"""This process's side of the conversation with the daemon."""
