"""Skies built from concentric matter shells, and their projection onto flat or spherical surveys."""
