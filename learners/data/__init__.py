"""The training set, its standardisation and folds, and a Gaussian emulator of the data vector."""
