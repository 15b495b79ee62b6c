"""Reading a graph into a workload, without running it."""
