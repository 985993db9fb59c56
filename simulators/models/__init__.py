"""Map models: noiseless convergence and shear from parameters. `registry.MODELS` lists them."""
