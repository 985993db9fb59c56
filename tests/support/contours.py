"""Point-in-polygon tests for contours."""

import numpy as np
from matplotlib.path import Path


def compute_enclosed_fraction(rings, points):
    """Return the fraction of `points`, (point, 2), inside `rings` by the even-odd rule."""
    return np.mean(sum(Path(ring).contains_points(points) for ring in rings) % 2)
