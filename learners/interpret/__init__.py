"""Tension statistics and covariant components of posterior samples."""
