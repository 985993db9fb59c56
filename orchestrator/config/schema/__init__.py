"""The config's tables, one module for each group. `root` combines them."""
