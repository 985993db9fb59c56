"""Readers of external samplers' chains. Nothing is written, unpickled or evaluated."""
