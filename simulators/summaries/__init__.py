"""Summary statistics of shear maps, one in each module. `registry.SUMMARIES` lists them."""
