"""Numerical routines that are independent of the other learner modules."""
