"""Tools that take the same sampling step in turns, each in a process of its own."""
