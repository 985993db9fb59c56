"""Posterior estimation on a grid or by sampling, and the posterior of a stored round."""
