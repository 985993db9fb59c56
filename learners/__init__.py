"""Inference from simulations: estimate a posterior and propose the next batch."""
