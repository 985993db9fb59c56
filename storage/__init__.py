"""The Zarr layout of a run, and chains on disk."""
