"""The parameter space: prior definitions, learning coordinates, sampling and density."""
