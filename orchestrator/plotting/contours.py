"""Chart layers and axes for the credible regions of a density."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from lensloop.orchestrator.formatting.labels import Label, make_text_label
from lensloop.orchestrator.plotting.chart import Area, Axis, Layer, Line, Range, compute_limits, join_paths, make_band
from lensloop.orchestrator.plotting.density import CREDIBLE_LEVELS, Density, Density1D

_OPACITIES = {0.997: 0.08, 0.95: 0.2, 0.68: 0.45}


def make_region_layers(
    density: Density, colour: str, name: str, opacity: float = 1, levels: Sequence[float] = CREDIBLE_LEVELS
) -> list[Layer]:
    """Make the filled credible regions of a density's first layer, with their outlines.

    Args:
        density: The density. A one-dimensional one is drawn in units of its peak.
        colour: A key of PALETTE.
        name: The legend entry.
        opacity: A factor on the fills' opacity. At 0, a one-dimensional density is a single line.
        levels: The credible levels, in descending order, from 0.997, 0.95 and 0.68.
    """
    if isinstance(density, Density1D) and not opacity:
        return [Line(density.x, density.relative_density[0], colour, name)]
    layers: list[Layer] = []
    for level in levels:
        label, alpha = name if level == levels[-1] else "", _OPACITIES[level] * opacity
        if isinstance(density, Density1D):
            mask, height = density.find_credible_mask(level), density.relative_density[0]
            runs = np.split(np.arange(len(mask)), np.flatnonzero(np.diff(mask)) + 1)
            rings = [make_band(density.x[run], 0, height[run], colour).rings[0] for run in runs if mask[run[0]]]
            layers.append(Area(rings, colour, label, alpha))
        else:
            rings = density.find_credible_region(level)
            layers += [Area(rings, colour, label, alpha), Line(*join_paths(rings), colour, width=1.1)]
    if isinstance(density, Density1D):
        layers.append(Line(density.x, density.relative_density[0], colour))
    return layers


def make_crosshair(point: Sequence[float], limits: Sequence[Range], colour: str, name: str) -> list[Layer]:
    """Make dashed lines through a point.

    Args:
        point: One coordinate for a vertical line, or two for a horizontal line as well.
        limits: The limits of the x and y axes.
        colour: A key of PALETTE.
        name: The legend entry.
    """
    vertical = Line([point[0]] * 2, limits[1], colour, name, 0.8, dashed=True)
    return [vertical, *(Line(limits[0], [y] * 2, colour, width=0.8, dashed=True) for y in point[1:])]


def make_density_axes(labels: Sequence[Label], limits: Sequence[Range]) -> tuple[Axis, Axis]:
    """Make the x and y axes, with `limits`, for a density whose one or two dimensions have `labels`."""
    y_axis = Axis(labels[1], limits[1]) if labels[1:] else Axis(make_text_label("Density"), limits[1], ticks={})
    return Axis(labels[0], limits[0]), y_axis


def compute_contour_limits(
    densities: Iterable[Density], bounds: Sequence[Range], *, all_layers: bool = False, point: Sequence[float] = ()
) -> list[Range]:
    """Compute x and y limits around the 95% regions. For one dimension, y is in units of the peak.

    Args:
        densities: Densities of the same parameters.
        bounds: Ranges of x and y that the limits must not exceed. The second is optional for one dimension.
        all_layers: Whether to include the layers after the first.
        point: A point to include, with one coordinate for each dimension.
    """
    x_values: list[ArrayLike] = [point[:1]]
    y_values: list[ArrayLike] = []
    for density in densities:
        for layer in range(len(density.density) if all_layers else 1):
            if isinstance(density, Density1D):
                x_values.append(density.x[density.density[layer] > 0.01 * density.density[layer].max()])
            else:
                x, y = join_paths(density.find_credible_region(CREDIBLE_LEVELS[0], layer))
                x_values.append(x)
                y_values.append(y)

    def clip_limits(values: list[ArrayLike], bound: Range) -> Range:
        low, high = compute_limits(*values, margin=0.15)
        return max(low, bound[0]), min(high, bound[1])

    return [
        clip_limits(x_values, bounds[0]),
        clip_limits([point[1:], *y_values], bounds[1]) if y_values else (0.0, 1.15),
    ]
