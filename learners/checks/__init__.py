"""Validation of a posterior from the existing simulations."""
