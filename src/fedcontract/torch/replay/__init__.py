"""Recording the kernels of a step once for each shape, and replaying them in one call."""
