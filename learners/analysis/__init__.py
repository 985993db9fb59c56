"""Uses of a stored fit that need no training: other data vectors, other priors, and the evidence."""
