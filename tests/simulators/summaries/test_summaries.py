import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.settings import SummarySettings, SurveySettings
from lensloop.simulators.summaries.peaks import find_peak_heights
from lensloop.simulators.summaries.pipeline import SummaryPipeline
from lensloop.simulators.survey import read_survey


def make_survey(pixels=(48, 63), pixel_arcmin=4.0, bins=2, density=2.0):
    smail = [{"z0": 0.3 + 0.2 * index} for index in range(bins)]
    values = {"pixels": pixels, "pixel_arcmin": pixel_arcmin, "galaxies_per_arcmin2": density, "smail": smail}
    return read_survey(SurveySettings(shape_noise=0.3, **values), ".")


def make_uneven_survey(shape):
    counts = np.random.default_rng(1).poisson(20, (2, *shape)).astype(float)
    counts[:, :9, :20] = 0
    return dataclasses.replace(make_survey(shape), counts=counts)


def sample_noise(survey, seed=0):
    return np.random.default_rng(seed).normal(size=(survey.bins, 2, *survey.shape)) * survey.noise[:, None]


def make_pipeline(survey, **values):
    return SummaryPipeline(survey, SummarySettings(**values))


def test_gaussian_lens_is_recovered_from_analytic_shear():
    y, x = np.mgrid[-48:48, -60:61] + 0.5
    r2 = (x**2 + y**2) / (2 * 3.0**2)
    kappa = np.exp(-r2)
    shear = -((1 - kappa) / r2 - kappa) * np.exp(2j * np.arctan2(y, x))
    survey = make_survey(kappa.shape, bins=1)
    e, b = mass_maps(survey, np.array([[shear.real, shear.imag]]))
    assert np.abs(e[0] - kappa + kappa.mean())[10:-10, 10:-10].max() < 0.01
    assert np.abs(b[0, 10:-10, 10:-10]).max() < 0.01
    e, b = mass_maps(survey, np.array([[-shear.imag, shear.real]]))
    assert np.abs(e).max() < 0.02 < 0.9 < b.max(), "a 45° rotation converts E to B"
    assert mass_maps(survey, np.array([[shear.real, -shear.imag]]))[0].max() < 0.5


@pytest.mark.parametrize("shape", [(48, 63), (45, 64)])
@pytest.mark.parametrize("estimator", ["weighted", "raw"])
def test_band_powers_match_complex_fft_reference(shape, estimator):
    survey, edges = make_uneven_survey(shape), [100, 400, 900, 2000]
    shear = sample_noise(survey) + sample_noise(survey)[::-1] * survey.footprint[:, None]
    weights = survey.counts if estimator == "weighted" else survey.footprint
    ly, lx = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n, survey.pixel) for n in shape), indexing="ij")
    kappa = np.fft.ifft2(np.fft.fft2(weights * (shear[:, 0] + 1j * shear[:, 1])) * np.exp(-2j * np.arctan2(ly, lx)))
    modes = np.fft.fft2(kappa.real if estimator == "weighted" else kappa)
    modes *= survey.pixel / np.sqrt((weights**2).sum(axis=(1, 2)))[:, None, None]
    band = np.digitize(np.hypot(ly, lx), edges)
    expected = [
        (modes[i] * modes[j].conj()).real[band == k].mean() for i, j in ((0, 0), (0, 1), (1, 1)) for k in (1, 2, 3)
    ]
    actual = make_pipeline(survey, power={"estimator": estimator, "edges": edges})(shear)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_inverse_variance_weighting_reduces_noise_power():
    counts = np.where(np.arange(64) % 16 < 8, 2.0, np.full((1, 64, 64), 50.0))
    survey = dataclasses.replace(make_survey(64, bins=1), counts=counts)
    weighted, raw = (make_pipeline(survey, power={"estimator": e, "edges": [300, 2000]}) for e in ("weighted", "raw"))
    power = np.mean(
        [[weighted(sample_noise(survey, s))[0], raw(sample_noise(survey, s))[0] / 2] for s in range(30)], axis=0
    )
    expected = (0.3 * survey.pixel) ** 2 * np.array([counts.sum() / (counts**2).sum(), (1 / counts).mean()])
    np.testing.assert_allclose(power, expected, rtol=0.03)
    assert power[0] < power[1] / 10


@pytest.mark.parametrize(
    ("pixels", "pixel", "expected_ell_max"), [(256, 4.5, 1600), (80, 1, 3000), ((40, 300), 10, 720)]
)
def test_default_bands_scale_with_patch_and_pixel_size(pixels, pixel, expected_ell_max):
    survey = make_survey(pixels, pixel, bins=1)
    power = make_pipeline(survey).by_name["power"]
    assert power.edges[0] >= 2 * np.pi / (max(survey.shape) * survey.pixel)
    assert (
        power.edges[-1] == pytest.approx(expected_ell_max, rel=0.5)
        and power.edges[-1] <= 2.001 / 3 * np.pi / survey.pixel
    )
    assert 4 <= len(set(power.names)) == len(power.ell) <= 12
    assert ((power.edges[:-1] < power.ell) & (power.ell < power.edges[1:])).all()


def test_scale_cuts_drop_partially_covered_bands():
    survey, edges = make_survey(), [100, 400, 900, 2000]
    uncut = make_pipeline(survey, power={"edges": edges})
    cut = make_pipeline(survey, power={"edges": edges, "cuts": {"0-0": [0, 1000], "1-0": [400, 2000]}})
    kept_indices = [0, 1, 4, 5, 6, 7, 8]
    assert cut.names == tuple(uncut.names[index] for index in kept_indices)
    assert cut.names[2].startswith("power/0-1/ell=")
    np.testing.assert_array_equal(cut(sample_noise(survey)), uncut(sample_noise(survey))[kept_indices])


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        ({"power": {"edges": [1, 2, 500]}}, "from ℓ = 1 to 2 contains no mode"),
        ({"power": {"ell_min": 9000}}, "no band"),
        ({"power": {"ell_max": 10}}, "no band"),
        ({"power": {"cuts": {"1-2": [0, 500]}}}, '"1-2" is not a pair'),
        ({"power": {"cuts": {pair: [0, 5] for pair in ("0-0", "0-1", "1-1")}}}, "leave no band"),
        ({"use": "peaks", "peaks": {"smoothing_arcmin": 600}}, "leaves no peaks"),
    ],
)
def test_settings_incompatible_with_survey_are_rejected(values, pattern):
    with pytest.raises(SimulatorError, match=pattern):
        make_pipeline(make_survey(), **values)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(3, 20), st.integers(3, 20), st.integers(0, 2**31))
def test_peaks_match_maximum_filter(rows, columns, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 12, (rows, columns)).astype(float)
    inside = np.pad(rng.random((rows - 2, columns - 2)) < 0.8, 1)
    neighbour_maxima = ndimage.maximum_filter(values, footprint=[[1, 1, 1], [1, 0, 1], [1, 1, 1]])
    np.testing.assert_array_equal(find_peak_heights(values, inside), values[inside & (values > neighbour_maxima)])


def test_peak_counts_match_real_space_smoothing():
    survey, edges = make_uneven_survey((48, 63)), [-0.01, 0, 0.01, 0.02, 0.5]
    shear = sample_noise(survey)
    actual = make_pipeline(survey, use="peaks", peaks={"smoothing_arcmin": 8, "weighting": "uniform", "edges": edges})(
        shear
    )

    def count_peaks(sigma):
        e = ndimage.gaussian_filter(mass_maps(survey, shear)[0], (0, sigma, sigma), mode="wrap", truncate=8)
        peak = ((e == ndimage.maximum_filter(e, (1, 3, 3))) & survey.footprint)[:, 1:-1, 1:-1]
        return [n for i in range(2) for n in np.histogram(e[i, 1:-1, 1:-1][peak[i]], edges)[0]]

    assert actual.tolist() == count_peaks(2) != count_peaks(1.5)


def test_default_peak_edges_scale_with_noise_rms():
    for density in (0.01, 0.3):
        survey = make_survey(256, bins=1, density=density)
        peaks = make_pipeline(survey, use="peaks")
        rms = mass_maps(survey, sample_noise(survey), 8)[0].std()
        assert peaks.by_name["peaks"].edges[0, 2] == pytest.approx(rms, rel=0.05)
        assert (peaks(sample_noise(survey)) > 0).all()
