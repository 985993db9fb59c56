"""Particle-mesh integration in the frame that follows 2LPT (COLA: Tassev, Zaldarriaga & Eisenstein 2013).

With H0 = 1 and F = -∇∇⁻²δ, a particle obeys dx/da = p / (a³ E) and dp/da = 3/2 Ωm F / (a² E). Only the residual of p
relative to 2LPT is integrated, so large scales grow correctly for any number of steps.
"""

from collections.abc import Iterable, Iterator

import numba
import numpy as np
from scipy.integrate import solve_ivp

from lensloop.simulators.cosmology.matter_power import compute_dark_energy_density
from lensloop.simulators.models.nbody.mesh import Mesh
from lensloop.simulators.numerics import threads

_MIN_INITIAL_A, _MAX_INITIAL_A = 0.05, 0.1
"""The initial scale factor is 1 / step_count, clipped to this range. From earlier, the first step overshoots."""
_MOMENTUM_EXPONENT = -2.5
"""Within a step, the residual momentum is taken to vary as this power of a (their appendix A)."""
_GROWTH_INITIAL_A = 1e-3


class Expansion:
    """The expansion rate and growth factors of a flat universe with matter and dark energy.

    Args:
        omega_m: Matter density parameter today.
        w: Equation of state of dark energy today.
        wa: Its slope: w(a) = w + wa (1 - a).
    """

    def __init__(self, omega_m: float, w: float = -1.0, wa: float = 0.0) -> None:
        self.omega_m, self._w, self._wa = omega_m, w, wa
        initial_state = [
            _GROWTH_INITIAL_A,
            -3 / 7 * _GROWTH_INITIAL_A**2,
            _GROWTH_INITIAL_A,
            -6 / 7 * _GROWTH_INITIAL_A**2,
        ]
        self._growth_solution = solve_ivp(
            self._compute_derivatives,
            (np.log(_GROWTH_INITIAL_A), 0),
            initial_state,
            rtol=1e-7,
            atol=0,
            dense_output=True,
        ).sol

    def compute_hubble_rate[Times: (float, np.ndarray)](self, a: Times) -> Times:
        """Return E = H / H0 at the scale factors `a`."""
        return (
            self.omega_m * a**-3 + (1 - self.omega_m) * compute_dark_energy_density(1 / a, self._w, self._wa)
        ) ** 0.5

    def compute_growth(self, a: float) -> np.ndarray:
        """Return the growth factors (D1, D2) at the scale factor `a`, normalised to D1 = 1 today."""
        return self._growth_solution(np.log(a))[:2] / self._growth_solution(0)[0] ** np.array([1, 2])

    def _compute_derivatives(self, log_a: float, state: np.ndarray) -> list[float]:
        d1, d2, d1_rate, d2_rate = state
        matter_fraction = self.omega_m * np.exp(-3 * log_a) / self.compute_hubble_rate(np.exp(log_a)) ** 2
        friction = 0.5 - 1.5 * (self._w - self._wa * np.expm1(log_a)) * (1 - matter_fraction)
        accelerations = (
            1.5 * matter_fraction * d1 - friction * d1_rate,
            1.5 * matter_fraction * (d2 - d1**2) - friction * d2_rate,
        )
        return [d1_rate, d2_rate, *accelerations]


def evolve_particles(
    lpt_displacements: np.ndarray, mesh: Mesh, expansion: Expansion, step_count: int, scale_factors: Iterable[float]
) -> Iterator[np.ndarray]:
    """Integrate the particles, and yield their positions (3, particle) in [0, 1] at each output time.

    The same array is yielded each time.

    Args:
        lpt_displacements: 2LPT displacements in units of the box side, (order, axis, particle).
        mesh: The force mesh. The caller may overwrite it between outputs.
        expansion: The background cosmology.
        step_count: Number of steps, which are uniform in a and independent of the output times.
        scale_factors: Increasing output times, from 0.1 to 1.
    """
    side = round(lpt_displacements.shape[2] ** (1 / 3))
    # Between the nodes, the deposit is linear in a small displacement.
    coordinates = (np.arange(side) / side + 0.5 / mesh.side).astype(np.float32)
    positions = np.stack(np.meshgrid(coordinates, coordinates, coordinates, indexing="ij", copy=False)).reshape(3, -1)
    momenta = np.zeros_like(positions)
    # Deconvolve the windows of both deposit and interpolation. A finer mesh resolves the initial particle lattice,
    # whose spurious force this would amplify, so there only one window is deconvolved.
    cic_order = 2 if mesh.side == side else 1
    a_initial = min(max(1 / step_count, _MIN_INITIAL_A), _MAX_INITIAL_A)
    nodes = np.linspace(a_initial, 1, step_count + 1)
    midpoints = np.r_[a_initial, (nodes[:-1] + nodes[1:]) / 2]

    def apply_drift(factor: float, growth: np.ndarray) -> None:
        threads.run_parallel(
            _drift_particles,
            positions.shape[1],
            positions,
            momenta,
            lpt_displacements,
            *np.array([factor, *growth], "f4"),
        )

    apply_drift(0, expansion.compute_growth(a_initial))
    a_current, kick_count = a_initial, 0
    for a_output in scale_factors:
        while a_current < a_output:
            if a_current == nodes[kick_count]:
                kick_interval = np.diff(midpoints[kick_count : kick_count + 2] ** _MOMENTUM_EXPONENT)[0] / (
                    _MOMENTUM_EXPONENT * a_current ** (_MOMENTUM_EXPONENT - 1)
                )
                factor = (
                    1.5 * expansion.omega_m * kick_interval / (a_current**2 * expansion.compute_hubble_rate(a_current))
                )
                d1, d2 = expansion.compute_growth(a_current)
                mesh.deposit_particles(positions)
                mesh.solve_poisson(cic_order)
                mesh.kick_particles(positions, momenta, factor)
                lpt_factors = np.array([factor * d1, factor * (d2 - d1**2)], "f4")
                threads.run_parallel(_subtract_lpt_force, positions.shape[1], momenta, lpt_displacements, *lpt_factors)
                kick_count += 1
            a_next = min(a_output, nodes[kick_count])
            a = np.linspace(a_current, a_next, 129)
            drift_factor = np.trapezoid(
                (a / midpoints[kick_count]) ** _MOMENTUM_EXPONENT / (a**3 * expansion.compute_hubble_rate(a)), a
            )
            apply_drift(drift_factor, expansion.compute_growth(a_next) - expansion.compute_growth(a_current))
            a_current = a_next
        yield positions


@numba.njit(cache=True, nogil=True, fastmath=True)
def _subtract_lpt_force(
    start: int, stop: int, momenta: np.ndarray, lpt_displacements: np.ndarray, factor1: float, factor2: float
) -> None:
    for axis in range(3):
        p, psi1, psi2 = (
            momenta[axis, start:stop],
            lpt_displacements[0, axis, start:stop],
            lpt_displacements[1, axis, start:stop],
        )
        for i in range(len(p)):
            p[i] -= factor1 * psi1[i] + factor2 * psi2[i]


@numba.njit(cache=True, nogil=True, fastmath=True)
def _drift_particles(
    start: int,
    stop: int,
    positions: np.ndarray,
    momenta: np.ndarray,
    lpt_displacements: np.ndarray,
    factor: float,
    factor1: float,
    factor2: float,
) -> None:
    for axis in range(3):
        x, p = positions[axis, start:stop], momenta[axis, start:stop]
        psi1, psi2 = lpt_displacements[0, axis, start:stop], lpt_displacements[1, axis, start:stop]
        for i in range(len(x)):
            moved = x[i] + factor * p[i] + factor1 * psi1[i] + factor2 * psi2[i]
            x[i] = moved - np.floor(moved)
