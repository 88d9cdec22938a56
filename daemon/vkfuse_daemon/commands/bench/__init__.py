"""`vkfuse bench`, and the crowd of processes that it shares with the benchmarks."""
