"""Initial conditions: a linear density field, and its displacements to second order (2LPT).

Lengths are in units of the box's side.
"""

import itertools
from collections.abc import Callable

import ducc0
import numpy as np

from lensloop.simulators.models.nbody.mesh import Mesh
from lensloop.simulators.numerics import threads


def sample_linear_field(
    side: int, box_side: float, power: Callable[[np.ndarray], np.ndarray], rng: np.random.Generator
) -> Mesh:
    """Return a mesh whose modes have random phases and fixed amplitudes.

    Random amplitudes would repeat in every replica of the box, and add spurious variance to the sky. The sky's cosmic
    variance comes from the phases.

    Args:
        side: Nodes per side.
        box_side: Side of the box in Mpc/h.
        power: A function from k in h/Mpc to the linear power in (Mpc/h)³.
        rng: Source of random numbers.
    """
    mesh = Mesh(side)
    mesh.values[:] = rng.standard_normal((side,) * 3, dtype=np.float32)
    mesh.transform_forward()
    mesh.modes *= 1 / np.maximum(np.abs(mesh.modes), 1e-20)
    mesh.apply_filter(np.r_[0, side**3 * np.sqrt(power(2 * np.pi / box_side * mesh.wavenumbers[1:]) / box_side**3)])
    # The Nyquist planes have no derivative.
    mesh.modes[side // 2] = mesh.modes[:, side // 2] = mesh.modes[..., side // 2] = 0
    return mesh


def compute_displacements(linear: Mesh) -> np.ndarray:
    """Return Ψ1 and Ψ2 as (order, axis, particle), for x = q + D1 Ψ1 + D2 Ψ2 with D2 ≈ -3/7 D1².

    Ψ1 = -∇φ with ∇²φ = δ, and ∇·Ψ2 = Σ_{i<j} (φ,ii φ,jj - φ,ij²) (Scoccimarro 1998, appendix D).

    Args:
        linear: A mesh whose `modes` are the linear δ. It is overwritten.
    """
    side = linear.side
    wavenumbers = (2 * np.pi * np.fft.fftfreq(side, 1 / side)).astype(np.float32)
    wavenumbers[side // 2] = 0
    wavevector = wavenumbers[:, None, None], wavenumbers[:, None], wavenumbers[: side // 2 + 1]
    green_function = np.r_[0, -((2 * np.pi * linear.wavenumbers[1:]) ** -2)]
    result = np.empty((2, 3, side, side, side), np.float32)
    buffer = Mesh(side).modes

    def compute_derivative(factor: np.ndarray, out: np.ndarray) -> np.ndarray:
        np.multiply(linear.modes, factor.astype(np.complex64), out=buffer)
        options = {
            "forward": False,
            "inorm": 2,
            "nthreads": threads.get_thread_count(),
            "allow_overwriting_input": True,
        }
        return ducc0.fft.c2r(buffer, lastsize=side, out=out, **options)

    linear.apply_filter(green_function)
    # The output buffer of Ψ2 temporarily stores the second derivatives.
    xx, yy, zz = (compute_derivative(-k * k, out) for k, out in zip(wavevector, result[1], strict=True))
    source = xx * yy
    xx += yy
    source += np.multiply(xx, zz, out=xx)
    for first, second in itertools.combinations(wavevector, 2):
        source -= np.square(compute_derivative(first * second, xx), out=xx)
    for k, out in zip(wavevector, result[0], strict=True):
        compute_derivative(-1j * k, out)
    linear.values[:] = source
    linear.transform_forward()
    linear.apply_filter(green_function)
    for k, out in zip(wavevector, result[1], strict=True):
        compute_derivative(1j * k, out)
    return result.reshape(2, 3, -1)
