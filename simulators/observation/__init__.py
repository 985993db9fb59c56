"""Observed shear, from maps or catalogues, and its validation."""
