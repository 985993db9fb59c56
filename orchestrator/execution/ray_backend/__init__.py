"""The Ray backend. No module outside this package imports Ray."""
