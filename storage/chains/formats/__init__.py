"""One reader for each sampler's output format."""
