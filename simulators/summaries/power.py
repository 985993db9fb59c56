"""Band powers of the Kaiser–Squires maps, within and between redshift bins. On the sphere they are pseudo-C_ℓ."""

import itertools

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import Modes, compute_pixel_weights, get_mode_table, sum_pixels
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import PowerSettings, Weighting
from lensloop.simulators.survey import Survey

MIN_FLAT_SKY_ELL = 30.0
"""Below this, the flat sky and Limber's approximation fail."""
MAX_DEFAULT_ELL = 3000.0
"""Above this, baryonic feedback, which halofit omits, is not negligible."""
MIN_MODE_COUNT = 24
"""Per default band, after masking. With fewer modes the band power is far from Gaussian."""
RAW_BAND_COUNT = 18


class BandPowers:
    """The mean of Re(Ei Ej*) over the modes of each band, in units of C_ℓ, including noise and the pixel window.

    The raw estimator adds Re(Bi Bj*), which gives the power of the complex map.

    Args:
        survey: Provides the geometry and the galaxy counts.
        settings: The table `[summaries.power]`.

    Attributes:
        edges: Band edges in ℓ, (band + 1,).
        ell: Mean multipole of each band, (band,).
    """

    def __init__(self, survey: Survey, settings: PowerSettings) -> None:
        self._is_raw = settings.estimator == "raw"
        self.weighting: Weighting = "uniform" if self._is_raw else "inverse_variance"
        ell, multiplicity = (table.ravel() for table in get_mode_table(survey))
        # Sorted by ℓ, so that a band is a slice.
        order = np.argsort(ell, kind="stable")[np.count_nonzero(multiplicity == 0) :]
        ell, multiplicity = ell[order], multiplicity[order]
        self.edges = np.array(settings.edges or _compute_default_edges(survey, settings, ell, multiplicity))
        bounds = _find_band_starts(ell, self.edges)
        if (empty_bands := np.flatnonzero(np.diff(bounds) == 0)).size:
            low, high = self.edges[empty_bands[0] : empty_bands[0] + 2]
            raise SimulatorError(
                f"summaries.power: the band from ℓ = {low:g} to {high:g} contains no mode; "
                f"this survey has ℓ = {ell[0]:.0f} to {ell[-1]:.0f}. Widen the band, or set fewer bands"
            )
        mode_range = slice(bounds[0], bounds[-1])
        self._mode_indices, starts = order[mode_range], bounds[:-1] - bounds[0]
        mode_counts = np.add.reduceat(multiplicity[mode_range], starts)
        self.ell = np.add.reduceat((ell * multiplicity)[mode_range], starts) / mode_counts
        # Real and imaginary parts are interleaved.
        self._multiplicity, self._starts = np.repeat(multiplicity[mode_range], 2).astype(np.float32), 2 * starts

        self._pairs = list(itertools.combinations_with_replacement(range(survey.bins), 2))
        norm = np.sqrt(sum_pixels(compute_pixel_weights(survey, self.weighting) ** 2))
        # An a_ℓm is an integral over the sphere, and a flat mode an unnormalised sum over pixels.
        unit = survey.shape[0] if survey.nside else survey.pixel**2
        self._scale = np.array([unit / (norm[i] * norm[j] * mode_counts) for i, j in self._pairs])
        self._band_mask = _apply_scale_cuts(self._pairs, self.edges, settings)
        pair_ell_max = (self._band_mask * np.minimum(self.edges[1:], ell[-1])).max(axis=1)
        self.ell_max = np.array([pair_ell_max[[i in pair for pair in self._pairs]].max() for i in range(survey.bins)])
        if survey.nside and pair_ell_max.max() > sphere.RESOLVED_ELL_PER_NSIDE * survey.nside:
            raise SimulatorError(
                f"summaries.power: the bands extend to ℓ = {pair_ell_max.max():.0f}; expected ℓ up to "
                f"{sphere.RESOLVED_ELL_PER_NSIDE * survey.nside:.0f} at nside {survey.nside}. "
                "Lower the last edge, or raise nside"
            )
        digits = next(d for d in range(16) if len({f"{value:.{d}f}" for value in self.ell}) == len(self.ell))
        self.names = tuple(
            f"power/{i}-{j}/ell={value:.{digits}f}"
            for (i, j), band_mask in zip(self._pairs, self._band_mask, strict=True)
            for value in self.ell[band_mask]
        )

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the band powers of `modes`, (feature,), ordered by bin pair and then by band."""
        power = self._sum_bands(modes.e) + self._sum_bands(modes.b) if self._is_raw else self._sum_bands(modes.e)
        return (power * self._scale)[self._band_mask]

    def _sum_bands(self, modes: np.ndarray) -> np.ndarray:
        components = modes.reshape(len(modes), -1).take(self._mode_indices, axis=1).view(np.float32)
        weighted = components * self._multiplicity
        return np.array([np.add.reduceat(weighted[i] * components[j], self._starts) for i, j in self._pairs])


def _find_band_starts(ell: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return each edge's index in the sorted `ell`. The tolerance assigns a mode on an edge to the upper band."""
    return np.searchsorted(ell, edges * (1 - 1e-9))


def _compute_default_edges(
    survey: Survey, settings: PowerSettings, ell: np.ndarray, multiplicity: np.ndarray
) -> list[float]:
    """Return logarithmically spaced edges, merging bands that have too few modes."""
    resolved_ell = sphere.RESOLVED_ELL_PER_NSIDE * survey.nside if survey.nside else None
    if settings.estimator == "raw":
        low, high = settings.ell_min or ell[0], settings.ell_max or resolved_ell or ell[-1] * 1.0001
        band_count, min_mode_count = RAW_BAND_COUNT, 1.0
    else:
        nyquist = np.pi / survey.pixel
        pixel_count = survey.footprint.any(axis=0).sum() if resolved_ell else np.prod(survey.shape)
        # A low nside resolves few multipoles above MIN_FLAT_SKY_ELL, so its bands start lower.
        low = settings.ell_min or max(
            4 * nyquist / np.sqrt(pixel_count), min(MIN_FLAT_SKY_ELL, (resolved_ell or np.inf) / 2)
        )
        high = settings.ell_max or min(resolved_ell or 2 / 3 * nyquist, max(MAX_DEFAULT_ELL, 8 * low))
        # The number of bin pairs is quadratic in the number of bins, so tomography gets wider bands.
        band_count = max(round((2 if survey.bins < 3 else 1.5) * np.log2(high / low)), 1)
        min_mode_count = MIN_MODE_COUNT / survey.footprint.mean()
    if low >= high:
        raise SimulatorError(
            f"summaries.power: no band lies between ell_min = {low:.0f} and ell_max = {high:.0f}; set them "
            f"within this survey's ℓ = {ell[0]:.0f} to {ell[-1]:.0f}"
        )
    edges = np.geomspace(low, high, (settings.bands or band_count) + 1)
    if settings.bands:
        return edges.tolist()
    cumulative_counts = np.r_[0, np.cumsum(multiplicity)][_find_band_starts(ell, edges)]
    edge_indices = [0]
    for index in range(1, len(edges) - 1):
        if (
            min(
                cumulative_counts[index] - cumulative_counts[edge_indices[-1]],
                cumulative_counts[-1] - cumulative_counts[index],
            )
            >= min_mode_count
        ):
            edge_indices.append(index)
    return edges[[*edge_indices, -1]].tolist()


def _apply_scale_cuts(pairs: list[tuple[int, int]], edges: np.ndarray, settings: PowerSettings) -> np.ndarray:
    """Return a boolean (pair, band) array: whether each band lies entirely inside the pair's scale cut."""
    pair_indices = {f"{a}-{b}": row for row, (i, j) in enumerate(pairs) for a, b in ((i, j), (j, i))}
    band_mask = np.ones((len(pairs), len(edges) - 1), dtype=bool)
    for name, (low, high) in settings.cuts.items():
        if name not in pair_indices:
            raise SimulatorError(
                f'summaries.power.cuts: "{name}" is not a pair of redshift bins; '
                f'expected "0-0" to "{list(pair_indices)[-1]}"'
            )
        band_mask[pair_indices[name]] &= (edges[:-1] >= low * (1 - 1e-9)) & (edges[1:] <= high * (1 + 1e-9))
    if not band_mask.any():
        raise SimulatorError(
            f"summaries.power.cuts = {settings.cuts} leave no band; expected a range that contains two of the edges "
            f"{edges.round().tolist()}"
        )
    return band_mask
