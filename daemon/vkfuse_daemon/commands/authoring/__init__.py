"""`vkfuse providers` and its subcommands: listing, writing and testing plugins."""
