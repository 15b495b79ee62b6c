"""Running a model in horizontal bands without changing its result."""
