"""Where a group runs, and the memory that it takes meanwhile."""
