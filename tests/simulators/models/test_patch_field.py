import numpy as np
import pytest
from scipy import stats

from lensloop.simulators.models.patch_field import PatchField

PIXEL = 1e-3
SHAPE = (24, 35)


def compute_toy_spectra(ell):
    """Return the packed spectra of two bins whose correlation decreases with ℓ."""
    auto = 2e-9 * (1 + (ell / 200) ** 2) ** -0.65
    return np.array([auto, 2 * auto * (0.6 + 0.35 / (1 + ell / 1000)), 4 * auto])


def sample_patches(field, box_count, seed=0):
    rng = np.random.default_rng(seed)
    kappa, shear = zip(*(field.sample_box(rng) for _ in range(box_count)), strict=True)
    return np.concatenate(kappa, dtype=float), np.concatenate(shear, dtype=float)


def integrate_correlation(lag, nyquist_count=1, spin=None, window=True):
    """Return the (pair,) correlation at a pixel `lag`, by summing over ℓ up to `nyquist_count` Nyquist frequencies."""
    steps = (np.arange(200 * nyquist_count) + 0.5) / 100 - nyquist_count
    y, x = np.meshgrid(steps * np.pi, steps * np.pi, indexing="ij")
    weight = np.cos(y * lag[0] + x * lag[1]) * (np.sinc(y / 2 / np.pi) * np.sinc(x / 2 / np.pi)) ** (2 * window)
    if spin:
        weight = weight * spin(2 * np.arctan2(y, x))
    return (compute_toy_spectra(np.hypot(y, x) / PIXEL) * weight).sum(axis=(1, 2)) / (200 * PIXEL) ** 2


def measure_correlation(maps, lag):
    first, second = maps[..., lag[0] :, lag[1] :], maps[..., : SHAPE[0] - lag[0], : SHAPE[1] - lag[1]]
    return np.array([(first[:, i] * second[:, j]).mean() for i, j in ((0, 0), (1, 0), (1, 1))])


@pytest.fixture(scope="module", params=[None, (0.02, 0.05), (0.006, 0.05)], ids=["gaussian", "lognormal", "extreme"])
def patches(request):
    """κ and shear of many patches. No lognormal field has these spectra with the extreme shifts."""
    return sample_patches(
        PatchField(SHAPE, PIXEL, compute_toy_spectra, request.param and np.array(request.param)), 1200
    )


def test_convergence_correlation_includes_pixel_window(patches):
    kappa = patches[0]
    for lag in ((0, 0), (0, 1), (2, 1), (0, 6)):
        assert (
            np.abs(measure_correlation(kappa, lag) - integrate_correlation(lag)) < 0.02 * integrate_correlation((0, 0))
        ).all()
    assert (measure_correlation(kappa, (0, 0)) < 0.85 * integrate_correlation((0, 0), window=False)).all()


@pytest.mark.parametrize(("component", "spin"), [(0, lambda a: np.cos(a) ** 2), (1, lambda a: np.sin(a) ** 2)])
def test_shear_correlation_includes_aliased_modes(patches, component, spin):
    shear = patches[1][:, :, component]
    variance = integrate_correlation((0, 0), 5, spin)
    for lag in ((0, 0), (0, 1), (1, 1), (4, 0)):
        assert (np.abs(measure_correlation(shear, lag) - integrate_correlation(lag, 5, spin)) < 0.025 * variance).all()
    assert (measure_correlation(shear, (0, 0)) - integrate_correlation((0, 0), 1, spin) > 0.025 * variance).all(), (
        "without sub-pixel modes"
    )


def test_shear_cross_correlation_has_spin_2_phase(patches):
    first, second = patches[1][:, 1, 0], patches[1][:, 1, 1]
    actual = (first[:, 1:, 2:] * second[:, :-1, :-2]).mean()
    assert actual == pytest.approx(integrate_correlation((1, 2), 5, lambda a: np.sin(2 * a) / 2)[2], rel=0.05)
    assert actual != pytest.approx(integrate_correlation((1, 2), 1, lambda a: np.sin(2 * a) / 2)[2], rel=0.05)


def test_patch_is_nonperiodic_and_includes_super_sample_modes(patches):
    kappa, shear = patches[0][:, 1], patches[1][:, 1]
    assert np.corrcoef(kappa[..., 0].ravel(), kappa[..., 1].ravel())[0, 1] > 0.4
    assert abs(np.corrcoef(kappa[..., 0].ravel(), kappa[..., -1].ravel())[0, 1]) < 0.03
    ell = (np.arange(400) + 0.5) * 5
    window = np.outer(*(np.sinc(ell * n * PIXEL / 2 / np.pi) for n in SHAPE)) ** 2
    variance = (compute_toy_spectra(np.hypot(ell[:, None], ell))[2] * window).sum() * (5 / np.pi) ** 2
    assert kappa.mean(axis=(1, 2)).var() == pytest.approx(variance, rel=0.1)
    # A periodic patch would have no mean shear.
    assert shear.mean(axis=(2, 3)).var(axis=0).sum() == pytest.approx(variance, rel=0.1)


def test_shear_is_tangential_around_mass(patches):
    kappa, shear = patches[0][:, 1, :-2, :-2], patches[1][:, 1]
    scale = 0.05 * kappa.var()
    assert (kappa * shear[:, 0, :-2, 2:]).mean() < -scale, "γ1 < 0 beside a mass along x"
    assert (kappa * shear[:, 0, 2:, :-2]).mean() > scale
    assert (kappa * shear[:, 1, 2:, 2:]).mean() < -scale, "γ2 < 0 where x and y both grow"


@pytest.mark.parametrize("shifts", [np.array([0.02, 0.04]), None])
def test_skewness_matches_analytic_value_only_for_lognormal_field(shifts):
    kappa = sample_patches(PatchField(SHAPE, PIXEL, compute_toy_spectra, shifts), 200)[0][:, 0].ravel()
    ratio = np.sqrt(integrate_correlation((0, 0))[0]) / 0.02
    assert (stats.skew(kappa) == pytest.approx(3 * ratio + ratio**3, rel=0.05)) == (shifts is not None)
    assert (kappa.min() > -0.02) == (shifts is not None)
    assert abs(kappa.mean()) < 2e-4


def test_identical_bins_give_identical_maps():
    field = PatchField(SHAPE, PIXEL, lambda ell: compute_toy_spectra(ell)[[0] * 6], np.full(3, 0.02))
    kappa = sample_patches(field, 5)[0]
    assert (kappa[:, 2] - kappa[:, 0]).std() < 0.01 * kappa.std()
