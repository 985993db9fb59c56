"""HEALPix shells on the past light cone of an evolving, replicated box. Lengths are in Mpc/h."""

import itertools
import math
from collections.abc import Iterable, Iterator

import ducc0
import numpy as np
from scipy.spatial.transform import Rotation

from lensloop.simulators.models.nbody.cola import Expansion, evolve_particles
from lensloop.simulators.models.nbody.initial import compute_displacements, sample_linear_field
from lensloop.simulators.models.nbody.mesh import Mesh
from lensloop.simulators.models.shells.size import Box
from lensloop.simulators.models.shells.windows import Shells
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import NbodySettings

Z_MAX = 4.0
"""Matter beyond this redshift is nearly linear, and is modelled by the residual Gaussian field."""
_RAY_STEP_CELLS = 1.25
"""Distance between a ray's samples, in cells. Longer steps alias interpolation errors into the map."""
_MIN_MESH_SIDE = 16
_MAX_REFERENCE_PARTICLES = 256
_REFERENCE_SNAPSHOT_COUNT = 5
_MAX_BAND_COUNT = 24


class LightCone:
    """The light cone of one cosmology.

    Args:
        shells: Radial windows of the output shells.
        box: Size and resolution of the periodic box.
        settings: The table `[simulator.nbody]`.
    """

    def __init__(self, shells: Shells, box: Box, settings: NbodySettings) -> None:
        self._shells, self._line_of_sight, self._box, self._settings = shells, shells.line_of_sight, box, settings
        self._expansion = Expansion(*(self._line_of_sight.cosmology[name] for name in ("Omega_m", "w0", "wa")))
        self._nyquist = np.pi * box.mesh / box.side
        # Light passes the far shells first.
        self._scale_factors = np.interp(
            shells.radii[::-1] - shells.spacing / 2, self._line_of_sight.chi, self._line_of_sight.a
        )

    def sample_shells(self, rings: sphere.Rings, rng: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each shell's index and overdensity δ (pixel,), from the farthest inwards.

        The interval between two shell centres uses the snapshot at its midpoint. Particles are deposited on a mesh
        whose cells match the pixel width there, and each pixel's ray is integrated through the mesh and its replicas.

        Args:
            rings: The HEALPix pixels of the maps.
            rng: Source of the initial conditions and of the replicas' orientations.
        """
        shells, side, directions = self._shells, self._box.side, rings.compute_directions()
        bands, gains = (
            self.compute_transfer()
            if self._settings.correction
            else (np.zeros(1), np.ones((len(self._scale_factors), 1)))
        )
        # The box is rotated and translated after each box length, so that no ray crosses the same structure twice.
        # The number of frames depends on the cosmology. With their own stream, it changes no other random number.
        frame_rng = rng.spawn(1)[0]
        frames = [
            np.column_stack([Rotation.random(rng=frame_rng).as_matrix(), frame_rng.random(3)])
            for _ in range(math.ceil(shells.max_distance / side) + 1)
        ]
        force_mesh, sums = Mesh(self._box.mesh), np.zeros((2, rings.pixel_count), np.float32)
        snapshots = self._run_simulation(self._box, force_mesh, self._scale_factors, rng)
        for index, positions, gain in zip(reversed(range(len(gains))), snapshots, gains, strict=True):
            near, far = index * shells.spacing, (index + 1) * shells.spacing
            pixel_width = (near + far) / 2 * sphere.get_pixel_side(rings.nside)
            mesh = Mesh(
                min(2 * ducc0.fft.good_size(max(math.ceil(side / pixel_width), _MIN_MESH_SIDE) // 2), force_mesh.side),
                force_mesh,
            )
            k = 2 * np.pi / side * mesh.wavenumbers
            mesh.deposit_particles(positions)
            mesh.transform_forward()
            # Modes beyond the sky's band limit could only alias.
            k_max = min(rings.lmax / max(near, far / 3), np.pi * mesh.side / side)
            mesh.apply_filter(np.interp(k, bands, gain) * (k > 0) * (k < k_max), cic_order=2)
            mesh.transform_inverse()
            replica_boundaries = side * np.arange(near // side + 1, far / side)
            for start, stop in itertools.pairwise([near, *replica_boundaries, far]):
                sample_count = max(math.ceil((stop - start) * mesh.side / (side * _RAY_STEP_CELLS)), 1)
                radii = start + (np.arange(sample_count) + 0.5) * (stop - start) / sample_count
                # The shell at the observer has zero weight in any kernel.
                weights = (
                    np.vstack([0 * radii, shells.compute_windows(radii)])[index : index + 2]
                    * (stop - start)
                    / sample_count
                )
                mesh.integrate_rays(directions, frames[int(radii[0] / side)], radii / side, weights, sums)
            yield index, sums[1].copy()
            sums[1], sums[0] = sums[0], 0

    def compute_transfer(self) -> tuple[np.ndarray, np.ndarray]:
        """Return wavenumbers in h/Mpc, and the amplitude factor (time, k) that corrects the mean power to the model's.

        It is measured on reference runs with this cosmology and resolution and fixed seeds. It does not depend on a
        simulation's own modes, so cosmic variance is preserved. The references are pairs with opposite initial
        density, whose scatter partly cancels (Angulo & Pontzen 2016).
        """
        scale = min(_MAX_REFERENCE_PARTICLES / self._box.particles, 1)
        box = Box(self._box.side * scale, round(self._box.particles * scale), round(self._box.mesh * scale))
        mesh, scale_factors = (
            Mesh(box.mesh),
            np.linspace(self._scale_factors[0], self._scale_factors[-1], _REFERENCE_SNAPSHOT_COUNT),
        )
        k = 2 * np.pi / box.side * np.maximum(mesh.wavenumbers, 1)
        edges = np.linspace(0, self._nyquist, min(_MAX_BAND_COUNT, box.mesh // 4) + 1)
        measured, expected = np.zeros((2, len(scale_factors), len(edges) - 1))
        for run_index in range(self._settings.references):
            snapshots = self._run_simulation(
                box, mesh, scale_factors, np.random.default_rng(run_index // 2), (-1) ** run_index
            )
            for row, positions in enumerate(snapshots):
                mesh.deposit_particles(positions)
                mesh.transform_forward()
                sums, counts = mesh.measure_power()
                measured[row] += np.histogram(k, edges, weights=sums * box.side**3)[0]
                expected[row] += np.histogram(
                    k, edges, weights=counts * self._line_of_sight.power(k, scale_factors[row])
                )[0]
        bands = np.histogram(k, edges, weights=counts * k)[0] / np.histogram(k, edges, weights=counts)[0]
        log_gain = np.log(expected / measured) / 2
        columns = [np.interp(self._scale_factors, scale_factors, column) for column in log_gain.T]
        return np.r_[0, bands], np.exp(np.column_stack([0 * self._scale_factors, *columns]))

    def compute_power_fraction(self, ell: np.ndarray) -> np.ndarray | float:
        """Return the fraction (ℓ, cell) of the projected non-linear power in the shells, at multipoles `ell` (ℓ, 1).

        The shells omit matter beyond the last one, modes outside the box's range, and correlations across replica
        boundaries. Without the correction the result is 1, so no residual power is added.
        """
        if not self._settings.correction:
            return 1.0
        line_of_sight, side = self._line_of_sight, self._box.side
        # A slab of thickness L sees the modes along the line of sight through the window sinc²(k L / 2).
        k_transverse, radial_frequency = np.geomspace(1e-4, self._nyquist, 200), (np.arange(1024) + 0.5) / 16
        k = np.hypot(k_transverse[:, None], 2 * np.pi / side * radial_frequency)
        # The constant mode's Fourier cell, as a sphere, is empty.
        power = line_of_sight.power(k, 0.75) * (k > (6 * np.pi**2) ** (1 / 3) / side)
        fraction = np.minimum(
            np.average(power, axis=1, weights=np.sinc(radial_frequency) ** 2) / line_of_sight.power(k_transverse, 0.75),
            1,
        )
        return np.interp((ell + 0.5) / line_of_sight.chi, k_transverse, fraction, right=0) * (
            line_of_sight.chi < self._shells.max_distance
        )

    def _run_simulation(
        self, box: Box, mesh: Mesh, scale_factors: Iterable[float], rng: np.random.Generator, sign: int = 1
    ) -> Iterator[np.ndarray]:
        lpt_displacements = compute_displacements(
            sample_linear_field(box.particles, box.side, lambda k: self._line_of_sight.linear(k, 1.0), rng)
        )
        lpt_displacements[0] *= sign
        return evolve_particles(lpt_displacements, mesh, self._expansion, self._settings.steps, scale_factors)
