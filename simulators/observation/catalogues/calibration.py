"""Calibrate ellipticities: additive bias, shear response, distortion responsivity and selection response."""

from typing import NamedTuple

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.observation.catalogues.columns import SHEARS
from lensloop.simulators.observation.catalogues.selection import Catalogue, Rows
from lensloop.simulators.survey.geometry import broadcast_to_bins

_RESPONSE_TOLERANCE = 0.1
"""A configured response replaces a derived one only if they agree within this fraction."""


class Galaxies(NamedTuple):
    """Columns of shape (galaxy,). Positions are in degrees; e1 and e2 refer to +RA and +DEC."""

    ra: np.ndarray
    dec: np.ndarray
    e1: np.ndarray
    e2: np.ndarray
    weight: np.ndarray
    response: np.ndarray
    bin: np.ndarray


class Calibration:
    """The per-bin calibration of `catalogue`. Computing it takes up to two passes over the rows.

    Shear is (e - c) / ⟨(R + R_s)(1 + m)⟩, with the selection response R_s of Sheldon & Huff 2017 (arXiv:1702.02601).
    For distortions it is (e / 2ℛ - c) / ⟨1 + m⟩, with ℛ = 1 - ⟨e_rms²⟩ (Mandelbaum et al. 2018, arXiv:1705.06745).
    Means are weighted, over a redshift bin.

    Attributes:
        response_scale: (bin,). It multiplies the weighted mean of `Galaxies.response`.
        selection_response: R_s, (bin,), or None if no column that selects or weights galaxies has sheared counterparts.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._settings = catalogue, catalogue.settings
        settings, bin_count, roles = catalogue.settings, catalogue.bin_count, catalogue.columns.roles
        self._additive_bias = [
            broadcast_to_bins("observation.additive_bias", component, bin_count)
            for component in zip(*(settings.additive_bias or ()), strict=True)
        ]
        self.selection_response = self._compute_selection_response() if catalogue.columns.sheared_names else None
        self.response_scale = configured = broadcast_to_bins("observation.response", settings.response, bin_count)
        is_configured = set(settings.response) != {1}
        # The c of a distortion is in units of shear, so it is scaled by the responsivity before it is subtracted.
        self._bias_scale = configured if catalogue.columns.is_distortion else np.ones(bin_count)
        if "e_rms" in roles:
            self._bias_scale = derived = 2 * (1 - self._compute_bin_means("e_rms"))
            self.response_scale, source = configured if is_configured else derived, roles["e_rms"]
        elif "e1_1p" in roles and is_configured:
            derived, source = self._compute_bin_means("response"), roles["e1_1p"]
            self.response_scale = configured / derived
        else:
            return
        if is_configured and (np.abs(configured / derived - 1) > _RESPONSE_TOLERANCE).any():
            raise SimulatorError(
                f"observation.response is {list(settings.response)}, and would replace the response of "
                f"{derived.round(3).tolist()} that {source} gives; remove the key, or give the whole response"
            )

    def calibrate_rows(self, rows: Rows) -> Galaxies:
        """Return the galaxies of `rows`, with the additive bias subtracted and the sign flips applied."""
        components = []
        for index, flip in enumerate((self._settings.flip_e1, self._settings.flip_e2)):
            ellipticity = rows[f"e{index + 1}"]
            if f"c{index + 1}" in rows:
                ellipticity = ellipticity - rows[f"c{index + 1}"] * self._bias_scale[rows["bin"]]
            if self._additive_bias:
                ellipticity = ellipticity - self._additive_bias[index][rows["bin"]]
            components.append(-ellipticity if flip else ellipticity)
        response = self._compute_response(rows)
        if "m" in rows:
            response = response * (1 + rows["m"])
        e1, e2 = components
        return Galaxies(rows["ra"], rows["dec"], e1, e2, _get_weights(rows), response, rows["bin"])

    def _compute_response(self, rows: Rows) -> np.ndarray:
        """Return each galaxy's response, averaged over both components, plus its bin's selection response."""
        if "r11" in rows:
            response = (rows["r11"] + rows["r22"]) / 2
        elif "e1_1p" in rows:
            differences = rows["e1_1p"] - rows["e1_1m"] + rows["e2_2p"] - rows["e2_2m"]
            response = differences / (4 * self._settings.metacal_shear)
        else:
            response = rows["response"] if "response" in rows else np.ones(len(rows["ra"]))
        return response if self.selection_response is None else response + self.selection_response[rows["bin"]]

    def _compute_bin_means(self, quantity: str) -> np.ndarray:
        """Return the weighted mean, (bin,), of the response, or of e_rms² if `quantity` is "e_rms"."""
        sums = np.zeros((2, self._catalogue.bin_count))
        for _, rows in self._catalogue.iter_rows():
            sums += self._sum_by_bin(rows, rows["e_rms"] ** 2 if quantity == "e_rms" else self._compute_response(rows))
        return _divide_sums(sums)

    def _compute_selection_response(self) -> np.ndarray:
        """Return the change of each bin's mean unsheared ellipticity per unit shear of its selection and weights."""
        sums = {shear: np.zeros((2, self._catalogue.bin_count)) for shear in SHEARS}
        for shear, rows in self._catalogue.iter_sheared_selections():
            sums[shear] += self._sum_by_bin(rows, rows[f"e{shear[0]}"])
        means = {shear: _divide_sums(values) for shear, values in sums.items()}
        return (means["1p"] - means["1m"] + means["2p"] - means["2m"]) / (4 * self._settings.metacal_shear)

    def _sum_by_bin(self, rows: Rows, values: np.ndarray) -> np.ndarray:
        """Return Σ w `values` and Σ w, (2, bin)."""
        weights = _get_weights(rows)
        return np.array(
            [np.bincount(rows["bin"], terms, self._catalogue.bin_count) for terms in (weights * values, weights)]
        )


def _get_weights(rows: Rows) -> np.ndarray:
    return rows["weight"] if "weight" in rows else np.ones(len(rows["ra"]))


def _divide_sums(sums: np.ndarray) -> np.ndarray:
    """An empty bin gives NaN, which gridding reports as an empty bin."""
    return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)
