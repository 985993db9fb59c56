"""Selection of the next batch of simulations."""
