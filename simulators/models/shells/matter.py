"""The record that a shell model passes to the renderer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lensloop.simulators.numerics import sphere

if TYPE_CHECKING:
    from lensloop.simulators.cosmology.line_of_sight import PowerFraction
    from lensloop.simulators.models.shells.windows import Shells


class SplitField(NamedTuple):
    """An overdensity that is the sum of a map on part of the sphere and a field on all of it.

    Attributes:
        remainder: The map, (pixel,).
        linear_alm: The field's a_ℓm, (mode,).
    """

    remainder: np.ndarray
    linear_alm: np.ndarray


type Overdensities = Iterable[tuple[int, np.ndarray | SplitField]]


@dataclass(frozen=True, eq=False)
class MatterShells:
    """The matter of one simulation.

    Attributes:
        shells: The radial windows, and the line of sight that they are defined on.
        rings: The grid of the maps.
        overdensities: Each shell's index and δ (pixel,), in any order. It is iterated once, so a generator keeps only
            one shell in memory.
        power_fraction: The fraction of the matter power that the shells contain. The rest is added as a Gaussian field.
            With None nothing is added, not even the modes that the pixels alias.
    """

    shells: Shells
    rings: sphere.Rings
    overdensities: Overdensities
    power_fraction: PowerFraction | None = lambda _: 1.0
