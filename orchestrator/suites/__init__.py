"""Simulations that run outside lensloop: existing suites, and manual batches."""
