"""A periodic mesh: cloud-in-cell density, Fourier filters, forces, and sums along rays.

Lengths are in units of the box's side, and wavenumbers in units of its fundamental. Node (i, j, k) lies at
(i, j, k) / side. Everything is float32.
"""

import ducc0
import numba
import numpy as np
from numba import float32, int32, uint32, uint64

from lensloop.simulators.models.nbody.stencil import contract_stencil
from lensloop.simulators.numerics import threads

_LOWER_GHOSTS, _UPPER_GHOSTS = 2, 4
"""Ghost nodes, so that no inner loop wraps an index. The gradient reaches 2 below and 3 above a particle's cell, and
a position just under 1 can round up to the cell after the last."""
_BLOCK_SIZE = 256
"""Number of consecutive particles or rays whose cells are located in one vectorised loop."""
_compile_kernel = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


class Mesh:
    """A real field `values` (side, side, side) and its Fourier `modes` (side, side, side // 2 + 1).

    Args:
        side: Nodes per side.
        buffer_mesh: A mesh at least as large, whose memory is reused.
    """

    def __init__(self, side: int, buffer_mesh: Mesh | None = None) -> None:
        self.side = side
        # The spare row of modes keeps strides off powers of two, which would cause cache conflicts.
        real_shape, fourier_shape = (side + _LOWER_GHOSTS + _UPPER_GHOSTS,) * 3, (side, side + 1, side // 2 + 1)
        self._padded: np.ndarray = _allocate_array(real_shape, np.float32, buffer_mesh._padded if buffer_mesh else None)
        self._modes: np.ndarray = _allocate_array(
            fourier_shape, np.complex64, buffer_mesh._modes if buffer_mesh else None
        )
        self.values = self._padded[
            _LOWER_GHOSTS:-_UPPER_GHOSTS, _LOWER_GHOSTS:-_UPPER_GHOSTS, _LOWER_GHOSTS:-_UPPER_GHOSTS
        ]
        self.modes = self._modes[:, :side]
        self._abs_frequencies = np.minimum(np.arange(side), side - np.arange(side))
        self.wavenumbers = np.sqrt(np.arange(3 * (side // 2) ** 2 + 1))
        """Every |n| that may occur. A table over these is indexed by n²."""

    def deposit_particles(self, positions: np.ndarray) -> None:
        """Set `values` to 1 + δ of the particles at `positions` (3, particle), by cloud-in-cell assignment."""
        mass = np.float32(self.side**3 / positions.shape[1])
        # Each thread owns a range of planes, so the summation order at a node is independent of the thread count.
        threads.run_parallel(
            _deposit_planes, len(self._padded), self._padded, positions, mass, chunk_count=threads.get_thread_count()
        )
        for axis in range(3):
            planes = self._padded.swapaxes(0, axis)
            planes[_LOWER_GHOSTS : _LOWER_GHOSTS + 2] += planes[-_UPPER_GHOSTS : -_UPPER_GHOSTS + 2]

    def transform_forward(self) -> None:
        """Set `modes` to the Fourier transform of `values`."""
        ducc0.fft.r2c(self.values, out=self.modes, nthreads=threads.get_thread_count())

    def transform_inverse(self) -> None:
        """Set `values` to the inverse Fourier transform of `modes`, which are overwritten."""
        ducc0.fft.c2r(
            self.modes,
            lastsize=self.side,
            forward=False,
            inorm=2,
            out=self.values,
            nthreads=threads.get_thread_count(),
            allow_overwriting_input=True,
        )
        for axis in range(3):
            planes = self._padded.swapaxes(0, axis)
            planes[:_LOWER_GHOSTS] = planes[-_UPPER_GHOSTS - _LOWER_GHOSTS : -_UPPER_GHOSTS]
            planes[-_UPPER_GHOSTS:] = planes[_LOWER_GHOSTS : _LOWER_GHOSTS + _UPPER_GHOSTS]

    def apply_filter(self, table: np.ndarray, cic_order: int = 0) -> None:
        """Multiply `modes` by an isotropic filter, in place.

        Args:
            table: The filter at each of `wavenumbers`.
            cic_order: Number of cloud-in-cell windows to deconvolve.
        """
        deconvolution = self._compute_cic_window() ** -cic_order
        threads.run_parallel(
            _filter_planes, self.side, self._modes, self._abs_frequencies**2, table.astype(np.float32), deconvolution
        )

    def measure_power(self, cic_order: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of P(k) / box³ and the mode count at each of `wavenumbers`. Shot noise is included.

        Args:
            cic_order: Number of cloud-in-cell windows to deconvolve.
        """
        sums, counts = np.zeros((2, len(self.wavenumbers)))
        _accumulate_power(
            self._modes, self._abs_frequencies**2, self._compute_cic_window() ** (-2 * cic_order), sums, counts
        )
        counts[0] = sums[0] = 0
        return sums / self.side**6, counts

    def solve_poisson(self, cic_order: int = 0) -> None:
        """Replace the density in `values` by the potential φ, with ∇²φ = δ, deconvolving `cic_order` windows."""
        self.transform_forward()
        self.apply_filter(np.r_[0, -((2 * np.pi * self.wavenumbers[1:]) ** -2)], cic_order)
        self.transform_inverse()

    def kick_particles(self, positions: np.ndarray, momenta: np.ndarray, factor: float) -> None:
        """Add the force -∇φ, from four-point differences and cloud-in-cell interpolation, to the momenta.

        Args:
            positions: Particle positions, (3, particle).
            momenta: Particle momenta, (3, particle); updated in place.
            factor: Multiplies the force.
        """
        scale = np.float32(-factor * self.side / 12)
        threads.run_parallel(_kick_range, positions.shape[1], self._padded, positions, momenta, scale)

    def integrate_rays(
        self, directions: np.ndarray, frame: np.ndarray, radii: np.ndarray, weights: np.ndarray, sums: np.ndarray
    ) -> None:
        """Add Σ_r weights[j, r] · values(origin + radii[r] · rotation @ direction) to sums[j], with periodic wrapping.

        Args:
            directions: Unit vectors of the rays, (3, ray).
            frame: The rotation matrix, followed by the origin as a column, (3, 4).
            radii: Distances of the samples, (sample,).
            weights: Weights of the samples, (2, sample).
            sums: Accumulators, (2, ray); updated in place.
        """
        float32_arrays = [np.ascontiguousarray(array, dtype=np.float32) for array in (frame, radii, weights)]
        threads.run_parallel(_integrate_range, directions.shape[1], self._padded, directions, *float32_arrays, sums)

    def _compute_cic_window(self) -> np.ndarray:
        return (np.sinc(self._abs_frequencies / self.side) ** 2).astype(np.float32)


def _allocate_array(shape: tuple[int, ...], dtype: type, memory: np.ndarray | None) -> np.ndarray:
    return np.zeros(shape, dtype) if memory is None else memory.reshape(-1)[: np.prod(shape)].reshape(shape)


@numba.njit(cache=True, fastmath=True)
def _locate_cell(position: float, side: float) -> tuple[int, float]:
    """Return the padded index of the lower node, unsigned to avoid Numba's sign check, and the upper node's weight."""
    scaled = position * side
    lower_node = np.floor(scaled)
    return uint64(uint32(int32(lower_node) + int32(_LOWER_GHOSTS))), scaled - lower_node


@_compile_kernel
def _deposit_planes(range_start: int, range_stop: int, padded: np.ndarray, positions: np.ndarray, mass: float) -> None:
    padded[range_start:range_stop] = 0
    flat, row_stride, one = padded.reshape(-1), uint64(len(padded)), uint64(1)
    side, low, high = float32(len(padded) - _LOWER_GHOSTS - _UPPER_GHOSTS), uint64(range_start), uint64(range_stop)
    for p in range(positions.shape[1]):
        i, x = _locate_cell(positions[0, p], side)
        if i + one < low or i >= high:
            continue
        j, y = _locate_cell(positions[1, p], side)
        k, z = _locate_cell(positions[2, p], side)
        for plane, plane_mass in ((i, mass - mass * x), (i + one, mass * x)):
            if low <= plane < high:
                index, upper = (plane * row_stride + j) * row_stride + k, plane_mass * y
                lower = plane_mass - upper
                flat[index] += lower - lower * z
                flat[index + one] += lower * z
                flat[index + row_stride] += upper - upper * z
                flat[index + row_stride + one] += upper * z


@_compile_kernel
def _filter_planes(
    range_start: int,
    range_stop: int,
    modes: np.ndarray,
    squared_frequencies: np.ndarray,
    table: np.ndarray,
    deconvolution: np.ndarray,
) -> None:
    for i in range(range_start, range_stop):
        for j in range(len(squared_frequencies)):
            line, row_table, factor = (
                modes[i, j].view(np.float32),
                table[squared_frequencies[i] + squared_frequencies[j] :],
                deconvolution[i] * deconvolution[j],
            )
            for k in range(modes.shape[2]):
                gain = row_table[uint64(k * k)] * factor * deconvolution[k]
                line[2 * k] *= gain
                line[2 * k + 1] *= gain


@_compile_kernel
def _accumulate_power(
    modes: np.ndarray, squared_frequencies: np.ndarray, deconvolution: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> None:
    side = len(squared_frequencies)
    for i in range(side):
        for j in range(side):
            for k in range(modes.shape[2]):
                mode, index = modes[i, j, k], uint64(squared_frequencies[i] + squared_frequencies[j] + k * k)
                multiplicity = 1 if k == 0 or 2 * k == side else 2
                sums[index] += (
                    multiplicity
                    * (mode.real**2 + mode.imag**2)
                    * deconvolution[i]
                    * deconvolution[j]
                    * deconvolution[k]
                )
                counts[index] += multiplicity


@numba.njit(cache=True, fastmath=True)
def _compute_cic_weights(t: float) -> tuple[float, float]:
    return float32(1) - t, t


@numba.njit(cache=True, fastmath=True)
def _compute_gradient_weights(t: float) -> tuple[float, ...]:
    """Return the weights of nodes -2 to 3 in 8 (f₊₁ - f₋₁) - (f₊₂ - f₋₂), interpolated between nodes 0 and 1."""
    s, eight = float32(1) - t, float32(8)
    return s, t - eight * s, -eight * t, eight * s, eight * t - s, -t


@_compile_kernel
def _kick_range(
    range_start: int, range_stop: int, padded: np.ndarray, positions: np.ndarray, momenta: np.ndarray, factor: float
) -> None:
    flat, row_stride, two = padded.reshape(-1), uint64(len(padded)), uint64(2)
    side, plane_stride = float32(len(padded) - _LOWER_GHOSTS - _UPPER_GHOSTS), row_stride * row_stride
    cells, fractions, gradients = (
        np.empty(_BLOCK_SIZE, np.uint64),
        np.empty((3, _BLOCK_SIZE), "f4"),
        np.empty((3, _BLOCK_SIZE), "f4"),
    )
    for start in range(range_start, range_stop, _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, range_stop - start)
        cells[:] = 0
        for axis in range(3):
            position = positions[axis, start:]
            for p in range(size):
                node, fractions[axis, p] = _locate_cell(position[p], side)
                cells[p] = cells[p] * row_stride + node
        for p in range(size):
            index, x, y, z = cells[p], fractions[0, p], fractions[1, p], fractions[2, p]
            gradients[0, p] = contract_stencil(
                flat,
                index - two * plane_stride,
                plane_stride,
                row_stride,
                _compute_gradient_weights(x),
                _compute_cic_weights(y),
                _compute_cic_weights(z),
            )
            gradients[1, p] = contract_stencil(
                flat,
                index - two * row_stride,
                row_stride,
                plane_stride,
                _compute_gradient_weights(y),
                _compute_cic_weights(x),
                _compute_cic_weights(z),
            )
            gradients[2, p] = contract_stencil(
                flat,
                index - two,
                plane_stride,
                row_stride,
                _compute_cic_weights(x),
                _compute_cic_weights(y),
                _compute_gradient_weights(z),
            )
        for axis in range(3):
            momentum = momenta[axis, start:]
            for p in range(size):
                momentum[p] += factor * gradients[axis, p]


@_compile_kernel
def _integrate_range(
    range_start: int,
    range_stop: int,
    padded: np.ndarray,
    directions: np.ndarray,
    frame: np.ndarray,
    radii: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    flat, row_stride = padded.reshape(-1), uint64(len(padded))
    side, plane_stride = float32(len(padded) - _LOWER_GHOSTS - _UPPER_GHOSTS), row_stride * row_stride
    rotated, fractions = np.empty((3, _BLOCK_SIZE), "f4"), np.empty((3, _BLOCK_SIZE), "f4")
    cells, values = np.empty(_BLOCK_SIZE, np.uint64), np.empty(_BLOCK_SIZE, "f4")
    for start in range(range_start, range_stop, _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, range_stop - start)
        x, y, z = directions[0, start:], directions[1, start:], directions[2, start:]
        for axis in range(3):
            for p in range(size):
                rotated[axis, p] = frame[axis, 0] * x[p] + frame[axis, 1] * y[p] + frame[axis, 2] * z[p]
        for r in range(len(radii)):
            cells[:] = 0
            for axis in range(3):
                origin, radius = frame[axis, 3], radii[r]
                for p in range(size):
                    position = origin + radius * rotated[axis, p]
                    node, fractions[axis, p] = _locate_cell(position - np.floor(position), side)
                    cells[p] = cells[p] * row_stride + node
            for p in range(size):
                u, v, w = (
                    _compute_cic_weights(fractions[0, p]),
                    _compute_cic_weights(fractions[1, p]),
                    _compute_cic_weights(fractions[2, p]),
                )
                values[p] = contract_stencil(flat, cells[p], plane_stride, row_stride, u, v, w)
            for j in range(2):
                total, weight = sums[j, start:], weights[j, r]
                for p in range(size):
                    total[p] += weight * values[p]
