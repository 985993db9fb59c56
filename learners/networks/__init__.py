"""Density networks, their training loop and the optimiser."""
