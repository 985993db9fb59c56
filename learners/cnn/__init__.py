"""The convolutional network that compresses each map to additional features."""
