"""The statistics on several scales, against analytic results and implementations in NumPy, SciPy and healpy."""

import dataclasses
import itertools

import healpy
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.settings import SummarySettings, SurveySettings
from lensloop.simulators.summaries.multiscale import kernels
from lensloop.simulators.summaries.pipeline import SummaryPipeline
from lensloop.simulators.survey import read_survey

STATISTICS = ["cdf", "moments", "wavelet_peaks", "l1_norm", "scattering"]


def make_survey(bin_count=2, shape_noise=0.3, galaxies_per_arcmin2=2, **grid):
    smail = [{"z0": 0.3 + 0.2 * index} for index in range(bin_count)]
    values = {"shape_noise": shape_noise, "galaxies_per_arcmin2": galaxies_per_arcmin2, "smail": smail}
    return read_survey(SurveySettings(**values, **grid), ".")


def compute_low_pass(ell, cutoff):
    return np.piecewise(
        ell * 1.0, [ell <= cutoff / 2, ell >= cutoff], [1, 0, lambda x: np.sin(np.pi / 2 * np.log2(x / cutoff)) ** 2]
    )


class FlatReference:
    def __init__(self):
        survey = make_survey(pixels=(45, 64), pixel_arcmin=4)
        counts = np.random.default_rng(1).poisson(20, (2, 45, 64)) * 1.0
        counts[:, :9, :20] = counts[0, 30:, 50:] = 0
        self.survey, self.ell_max = dataclasses.replace(survey, counts=counts), 1800
        ell_y, ell_x = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n, survey.pixel) for n in (45, 64)), indexing="ij")
        self.ell, self.angle = np.hypot(ell_y, ell_x), np.arctan2(ell_y, ell_x)

    def invert_shear(self, shear):
        modes = np.fft.fft2(shear[0] + 1j * shear[1]) * np.exp(-2j * self.angle) * (self.ell > 0)
        return self.analyse_map(np.fft.ifft2(modes).real)

    def analyse_map(self, values):
        return np.fft.fft2(values)

    def synthesise_map(self, modes, harmonic=0):
        values = np.fft.ifft2(modes * np.exp(1j * harmonic * self.angle))
        return values if harmonic else values.real

    def mark_peaks(self, values):
        return values == ndimage.maximum_filter(values, 3, mode="constant", cval=np.inf)


class SphereReference:
    def __init__(self):
        survey = make_survey(nside=32)
        theta, phi = healpy.pix2ang(32, np.arange(12 * 32**2))
        counts = survey.counts * (1.5 + np.cos(phi)) * (theta > 1) * (theta < 2.5) * (phi > [[1], [2]])
        self.survey, self.ell_max = dataclasses.replace(survey, counts=counts), 48
        self.ell = healpy.Alm.getlm(64)[0]

    def invert_shear(self, shear):
        ell = np.maximum(self.ell, 2)
        return -healpy.map2alm_spin(shear, 2, 64)[0] * np.sqrt(ell * (ell + 1) / ((ell + 2) * (ell - 1)))

    def analyse_map(self, values):
        return healpy.map2alm(values, 64, iter=0)

    def synthesise_map(self, modes, harmonic=0):
        if not harmonic:
            return healpy.alm2map(modes, 32)
        return np.array([1, 1j]) @ healpy.alm2map_spin([modes, 0 * modes], 32, harmonic, 64)

    def mark_peaks(self, values):
        neighbours = healpy.get_all_neighbours(32, np.arange(len(values)))
        return values > np.append(values, -np.inf)[neighbours].max(axis=0)


@pytest.fixture(scope="module", params=[FlatReference, SphereReference])
def reference(request):
    """A geometry with an uneven mask, its noise-level shear with a skewed distribution, and that shear's E modes."""
    reference = request.param()
    survey = reference.survey
    values = np.random.default_rng(0).exponential(size=(2, 2, *survey.shape)) - 1
    reference.shear = (values + 0.5 * values[::-1]) * survey.noise[:, None]
    weights = [counts / counts[counts > 0].mean() for counts in survey.counts]
    reference.modes = np.array([reference.invert_shear(s * w) for s, w in zip(reference.shear, weights, strict=True)])
    reference.low_passes = [compute_low_pass(reference.ell, reference.ell_max / 2**scale) for scale in range(4)]
    reference.wavelets = [fine - coarse for fine, coarse in itertools.pairwise(reference.low_passes)]
    return reference


def measure_features(reference, name, **table):
    """Return the summary, and its features by name."""
    table = {"ell_max": reference.ell_max, "scales": 3} | table
    pipeline = SummaryPipeline(reference.survey, SummarySettings(use=name, **{name: table}))
    return pipeline.by_name[name], dict(zip(pipeline.names, pipeline(reference.shear), strict=True))


def list_combinations(reference, summary):
    """Return the label, the modes and the footprint of each default combination."""
    footprints = [*reference.survey.footprint, reference.survey.footprint.any(axis=0)]
    modes = [*reference.modes, np.tensordot(summary.combinations.weights[2], reference.modes, 1)]
    return list(zip(["0", "1", "0+1"], modes, footprints, strict=True))


def test_moments_match_reference(reference):
    expected, footprint = {}, reference.survey.footprint.any(axis=0)
    for scale in range(3):
        maps = [reference.synthesise_map(modes * reference.low_passes[scale])[footprint] for modes in reference.modes]
        for indices in ("00", "01", "11", "000", "001", "011", "111"):
            product = np.prod([maps[int(index)] - maps[int(index)].mean() for index in indices], axis=0)
            expected[f"moments/{'-'.join(indices)}/scale={scale}"] = product.mean()
    assert measure_features(reference, "moments")[1] == pytest.approx(expected, rel=2e-3, abs=0)
    assert measure_features(reference, "moments", ell_max=0.95 * reference.ell_max)[1] != pytest.approx(
        expected, rel=0.02, abs=0
    )
    within_bins = {name: value for name, value in expected.items() if "0-1" not in name}
    assert measure_features(reference, "moments", cross_bins=False)[1] == pytest.approx(within_bins, rel=2e-3, abs=0)


@pytest.mark.parametrize("name", ["wavelet_peaks", "l1_norm"])
def test_histograms_match_reference(reference, name):
    (summary, actual), expected = measure_features(reference, name), {}
    for index, (label, modes, footprint) in enumerate(list_combinations(reference, summary)):
        for scale, wavelet in enumerate(reference.wavelets):
            values = reference.synthesise_map(modes * wavelet)
            weights = footprint * (np.abs(values) if name == "l1_norm" else reference.mark_peaks(values) * 1.0)
            totals = np.histogram(values, summary.edges[scale, index], weights=weights)[0]
            expected |= {f"{name}/{label}/scale={scale}/{interval}": total for interval, total in enumerate(totals)}
    assert np.count_nonzero(list(expected.values())) > len(expected) / 4
    assert actual == pytest.approx(expected, rel=1e-4)
    assert measure_features(reference, name, ell_max=0.95 * reference.ell_max)[1] != pytest.approx(expected, rel=0.02)


def test_cdf_matches_integral_of_pixel_counts(reference):
    (summary, actual), expected = measure_features(reference, "cdf"), {}
    for index, (label, modes, footprint) in enumerate(list_combinations(reference, summary)):
        for scale in range(3):
            values = reference.synthesise_map(modes * (reference.ell < reference.ell_max / 2**scale))[footprint]
            edges = np.minimum(summary.edges[scale, index], values.max())
            for interval, (low, high) in enumerate(itertools.pairwise(edges)):
                heights = np.linspace(low, high, 20_000)
                counts = len(values) - np.searchsorted(np.sort(values), heights, side="right")
                expected[f"cdf/{label}/scale={scale}/{interval}"] = np.trapezoid(counts, heights)
    assert np.count_nonzero(list(expected.values())) > len(expected) / 2
    assert actual == pytest.approx(expected, rel=1e-3)
    assert measure_features(reference, "cdf", ell_max=0.95 * reference.ell_max)[1] != pytest.approx(expected, rel=0.02)


def test_scattering_matches_reference(reference):
    (summary, actual), expected = measure_features(reference, "scattering", harmonics=[0, 1, 2]), {}
    for (label, modes, footprint), harmonic, first in itertools.product(
        list_combinations(reference, summary), range(3), range(3)
    ):
        name = f"scattering/{label}/m={harmonic}/scale={first}"
        modulus = np.abs(reference.synthesise_map(modes * reference.wavelets[first], harmonic))
        expected[name] = modulus[footprint].mean()
        modulus_modes = reference.analyse_map((modulus - expected[name]) * footprint)
        for second in range(first + 1, 3):
            coefficients = reference.synthesise_map(modulus_modes * reference.wavelets[second], harmonic)
            expected[f"{name}-{second}"] = np.abs(coefficients)[footprint].mean()
    assert actual == pytest.approx(expected, rel=1e-4)
    assert actual["scattering/0/m=1/scale=0-1"] != pytest.approx(expected["scattering/0/m=2/scale=0-1"], rel=1e-2)


@pytest.mark.parametrize("grid", [{"pixels": 384, "pixel_arcmin": 2}, {"nside": 128}])
def test_gaussian_noise_has_analytic_statistics(grid):
    survey = make_survey(shape_noise=1, galaxies_per_arcmin2=1e-5, **grid)
    pipeline = SummaryPipeline(survey, SummarySettings(use=STATISTICS, **{name: {"scales": 1} for name in STATISTICS}))
    shear = np.random.default_rng(0).normal(size=(2, 2, *survey.shape)) * survey.noise[:, None]
    features = dict(zip(pipeline.names, pipeline(shear), strict=True))
    ell_max, pixel_count, noise = pipeline.ell_max[0], np.prod(survey.shape), survey.noise.max() * survey.pixel
    ell = np.linspace(0, ell_max, 2000)
    low_pass = compute_low_pass(ell, ell_max)
    wavelet = low_pass - compute_low_pass(ell, ell_max / 2)
    rms, gradient_rms, curvature_rms, smoothed_rms = (
        noise * np.sqrt(np.trapezoid(ell * window**2, ell) / (2 * np.pi))
        for window in (wavelet, wavelet * ell, wavelet * ell**2, low_pass)
    )
    assert features["moments/0-0/scale=0"] == pytest.approx(smoothed_rms**2, rel=0.03)
    assert abs(features["moments/0-0-0/scale=0"]) < 0.05 * smoothed_rms**3
    # The modulus has a Rayleigh distribution. That of a real wavelet would have a mean 10% lower.
    assert features["scattering/0/m=1/scale=0"] == pytest.approx(np.sqrt(np.pi) / 2 * rms, rel=0.02)
    l1_norm = [features[f"l1_norm/0/scale=0/{interval}"] for interval in range(6)]
    expected = pixel_count * rms * np.abs(np.diff(stats.norm.pdf([-np.inf, -2, -1, 0, 1, 2, 3])))
    np.testing.assert_allclose(l1_norm, expected, rtol=0.1)
    # ∫ (1 − Φ(t)) dt from t to ∞ is φ(t) − t (1 − Φ(t)).
    heights, step_rms = np.arange(-2, 3), noise * ell_max / np.sqrt(4 * np.pi)
    expected = -pixel_count * step_rms * np.diff(stats.norm.pdf(heights) - heights * stats.norm.sf(heights))
    np.testing.assert_allclose([features[f"cdf/0/scale=0/{interval}"] for interval in range(4)], expected, rtol=0.04)
    # The density of maxima of a two-dimensional Gaussian field (Longuet-Higgins 1957). Pixels miss shallow ones.
    density = (curvature_rms / gradient_rms) ** 2 / (8 * np.sqrt(3) * np.pi)
    peak_count = sum(features[f"wavelet_peaks/0/scale=0/{interval}"] for interval in range(6))
    assert 0.88 < peak_count / (density * pixel_count * survey.pixel**2) < 1.02


def test_multipoles_above_ell_max_are_ignored():
    survey, rng = make_survey(pixels=32, pixel_arcmin=4), np.random.default_rng(0)
    pipeline = SummaryPipeline(survey, SummarySettings(use=STATISTICS))
    shear = rng.normal(size=(2, 2, 32, 32)) * survey.noise[:, None]
    above, below = (0.05 * np.cos(2 * np.pi * cycles * np.arange(32) / 32) for cycles in (11, 9))
    np.testing.assert_allclose(pipeline(shear + above), pipeline(shear), rtol=1e-3)
    assert not np.allclose(pipeline(shear + below), pipeline(shear), rtol=1e-2)


def test_combination_weights_favour_deep_and_dense_bins():
    survey = make_survey(3, galaxies_per_arcmin2=[2, 2, 0.2], pixels=32, pixel_arcmin=4)
    table = {"combinations": [[1, 0], [1, 2]], "scales": 1}
    summary = SummaryPipeline(survey, SummarySettings(use="l1_norm", l1_norm=table)).by_name["l1_norm"]
    assert summary.combinations.labels == ["0+1", "1+2"]
    # A Smail distribution's mean redshift is proportional to z0.
    ratios = np.array([[0.3**0.8, 0.5**0.8, 0], [0, 0.5**0.8, 0.7**0.8 / 10]])
    np.testing.assert_allclose(summary.combinations.weights, ratios / ratios.sum(1, keepdims=True), rtol=0.02)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(3, 70), st.integers(3, 70), st.integers(0, 2**31))
def test_kernels_match_numpy_on_maps_with_ties(row_count, column_count, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(-6, 7, (row_count, column_count)).astype(np.float32)
    mask = np.pad(rng.random((row_count - 2, column_count - 2)) < 0.8, 1)
    neighbour_maxima = ndimage.maximum_filter(values, footprint=[[1, 1, 1], [1, 0, 1], [1, 1, 1]])
    arguments, edges = (values.ravel(), mask.ravel().view(np.uint8)), np.float32([-np.inf, -2, 0, 3, np.inf])
    is_peak = kernels.mark_flat_peaks(*arguments, column_count)
    np.testing.assert_array_equal(is_peak, (mask & (values > neighbour_maxima)).ravel())
    np.testing.assert_array_equal(kernels.count_by_height(values[mask], edges), np.histogram(values[mask], edges)[0])
    expected = np.histogram(values, edges, weights=np.abs(values) * mask)[0]
    np.testing.assert_array_equal(kernels.sum_magnitudes_by_height(*arguments, edges), expected)
    expected = [np.sum(values[mask].clip(low, high) - low) for low, high in itertools.pairwise(edges[1:])]
    np.testing.assert_array_equal(kernels.sum_excess_by_height(*arguments, edges[1:]), expected)


@pytest.mark.parametrize(
    ("table", "pattern"),
    [
        ({"ell_max": 3000}, "ell_max = 3000 is not resolved.*at most 2700"),
        ({"scales": 6}, "scales = 6.*Lower scales"),
        ({"ell_max": 50}, "ell_max = 50.*raise ell_max"),
        ({"combinations": [[0, 2]]}, r"contains \[0, 2\].*from 0 to 1"),
        ({"combinations": [[0, 1], [1, 0]]}, "distinct lists"),
        ({"combinations": [[1, 1]]}, "distinct bins"),
    ],
)
def test_settings_incompatible_with_survey_are_rejected(table, pattern):
    with pytest.raises(SimulatorError, match=f"summaries.l1_norm.*{pattern}"):
        SummaryPipeline(make_survey(pixels=32, pixel_arcmin=4), SummarySettings(use="l1_norm", l1_norm=table))


def test_tables_are_validated_and_round_trip_through_json():
    summaries = SummarySettings(use=STATISTICS, scattering={"harmonics": 2}, l1_norm={"combinations": [[0, 1]]})
    assert SummarySettings.model_validate_json(summaries.model_dump_json()) == summaries
    with pytest.raises(pydantic.ValidationError, match="thresholds"):
        SummarySettings(wavelet_peaks={"thresholds": [2, 1]})
