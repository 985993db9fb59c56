"""Compression of a data vector to a few summaries."""
