"""The N-body map model, and the choice of its box."""

import math
from typing import TYPE_CHECKING

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.models.protocol import MapRequest
from lensloop.simulators.models.shell_model import ShellModel
from lensloop.simulators.models.shells.matter import MatterShells
from lensloop.simulators.models.shells.size import Box
from lensloop.simulators.settings import NbodySettings
from lensloop.simulators.survey import Survey

if TYPE_CHECKING:
    from lensloop.simulators.cosmology.line_of_sight import LineOfSight

MIN_BOX_SIDE = 64.0
"""In Mpc/h."""


class NbodyModel(ShellModel):
    """Shells on the light cone of a COLA particle-mesh simulation.

    Args:
        request: The survey, the settings and the resolution that is needed.
    """

    def __init__(self, request: MapRequest) -> None:
        self._box = _choose_box(request.survey, request.settings.nbody, request.ell_max)
        super().__init__(request, self._box)

    def sample_shells(self, line_of_sight: LineOfSight, rng: np.random.Generator) -> MatterShells:
        """Return the shells of a simulation at the cosmology of `line_of_sight`, with random numbers from `rng`."""
        # These import Numba and pyccl, which are not needed to validate a config.
        from lensloop.simulators.models.nbody.lightcone import Z_MAX, LightCone
        from lensloop.simulators.models.shells.windows import Shells

        shells = Shells(line_of_sight, self.settings.shells, Z_MAX)
        cone = LightCone(shells, self._box, self.settings.nbody)
        return MatterShells(shells, self.rings, cone.sample_shells(self.rings, rng), cone.compute_power_fraction)


def _estimate_lens_distances(survey: Survey) -> np.ndarray:
    """Return half the distance to each bin's mean redshift at Ωm = 0.3, in Mpc/h, where its kernel peaks."""
    z = np.linspace(0, np.trapezoid(survey.n_of_z * survey.z, survey.z), 64)
    return np.trapezoid(2997.92 / np.sqrt(0.3 * (1 + z) ** 3 + 0.7), z, axis=0) / 2


def _choose_box(survey: Survey, settings: NbodySettings, ell_max: np.ndarray) -> Box:
    """Return a box that resolves `ell_max` (bin,): k up to the particles' Nyquist frequency and half the mesh's."""
    mesh = settings.mesh or 2 * settings.particles
    k_max_times_side = math.pi * min(settings.particles, mesh / 2)
    distances = _estimate_lens_distances(survey)
    limiting_bin = int(np.argmax(ell_max / distances))
    max_side = k_max_times_side * distances[limiting_bin] / ell_max[limiting_bin]
    # A larger box contains more massive clusters and needs fewer replicas, so it is preferred while it has twice the
    # required resolution.
    oversampled_side, critical_side = min(max_side / 2, 4 * settings.particles), min(max_side, 2 * settings.particles)
    side = settings.box or math.floor(max(oversampled_side, critical_side, settings.particles, MIN_BOX_SIDE))
    if side > max_side:
        ell = math.floor(ell_max[limiting_bin] * max_side / side)
        raise SimulatorError(
            f"simulator.nbody: {settings.particles}³ particles and a mesh of {mesh}³ in {side:g} Mpc/h resolve "
            f"k < {k_max_times_side / side:.2f} h/Mpc, which is ℓ < {ell} for redshift bin {limiting_bin}, but the "
            f"summaries need ℓ = {ell_max[limiting_bin]:.0f}; raise particles and mesh by a factor of "
            f"{side / max_side:.2f}, or set summaries.power.ell_max to at most {ell} and "
            f"summaries.peaks.smoothing_arcmin to at least {math.ceil(2 * 10800 / math.pi / max(ell, 1))}"
        )
    return Box(side, settings.particles, mesh)
