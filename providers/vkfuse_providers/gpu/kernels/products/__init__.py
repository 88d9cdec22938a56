"""Matrix products, and what is computed as one."""
