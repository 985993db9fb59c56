import itertools
import tomllib
from pathlib import Path

import ducc0
import numpy as np
import pydantic
import pytest
from scipy import ndimage, stats

from lensloop.simulators.cosmology.matter_power import compute_matter_power, make_cosmology
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.models.nbody.cola import Expansion, evolve_particles
from lensloop.simulators.models.nbody.initial import compute_displacements, sample_linear_field
from lensloop.simulators.models.nbody.mesh import Mesh
from lensloop.simulators.numerics import threads
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
FLAT_GRID = {"pixels": 48, "pixel_arcmin": 20}


def make_simulator(nbody, survey=FLAT_GRID, summaries=None, **model):
    settings = SurveySettings(
        galaxies_per_arcmin2=2, shape_noise=0.3, smail={"z0": 0.5, "alpha": 4, "beta": 3}, **survey
    )
    model = ModelSettings(**{"model": "nbody", "nbody": nbody, "shells": 8} | model)
    return LensingSimulator(read_survey(settings, "."), model, SummarySettings(**summaries or {}))


def test_deposit_and_forces_match_numpy_reference():
    side, rng = 12, np.random.default_rng(0)
    positions = rng.random((3, 700), dtype=np.float32)
    positions[:, :2] = [0, 1]
    scaled, density = positions.astype(float) * side, np.zeros((side,) * 3)
    for corner in itertools.product((0, 1), repeat=3):
        nodes = np.floor(scaled) + np.array(corner)[:, None]
        np.add.at(density, tuple(nodes.astype(int) % side), np.prod(1 - np.abs(scaled - nodes), axis=0) * side**3 / 700)
    mesh, momenta = Mesh(side), np.zeros_like(positions)
    mesh.deposit_particles(positions)
    np.testing.assert_allclose(mesh.values, density, atol=1e-4)

    k = np.array(np.meshgrid(*[2 * np.pi * np.fft.fftfreq(side)] * 3, indexing="ij"))
    potential = -np.fft.fftn(density - 1) / np.maximum((k**2).sum(axis=0), 1e-3) / side
    fields = np.fft.ifftn(-1j * (8 * np.sin(k) - np.sin(2 * k)) / 6 * potential, axes=(1, 2, 3)).real
    mesh.solve_poisson()
    mesh.kick_particles(positions, momenta, 1)
    expected = [ndimage.map_coordinates(field, scaled, order=1, mode="grid-wrap") for field in fields]
    np.testing.assert_allclose(momenta, expected, atol=1e-6)
    assert np.abs(momenta.sum(axis=1)).max() < 1e-5 * np.abs(momenta).sum(), "momentum is conserved"


def test_ray_integration_matches_periodic_interpolation():
    rng, mesh = np.random.default_rng(0), Mesh(8)
    mesh.values[:] = rng.standard_normal((8, 8, 8))
    mesh.transform_forward()
    mesh.transform_inverse()
    directions, frame = rng.standard_normal((3, 300), dtype=np.float32), rng.standard_normal((3, 4))
    radii, weights, sums = np.array([0.3, 2.5]), rng.random((2, 2)), np.zeros((2, 300), np.float32)
    mesh.integrate_rays(directions, frame, radii, weights, sums)
    points = [8 * (frame[:, 3:] + r * frame[:, :3] @ directions) for r in radii]
    expected = weights @ [ndimage.map_coordinates(mesh.values, at, order=1, mode="grid-wrap") for at in points]
    np.testing.assert_allclose(sums, expected, atol=2e-4)


def test_growth_factor_matches_pyccl():
    first, second = Expansion(0.25, -0.7).compute_growth(0.5)
    assert first == pytest.approx(
        make_cosmology({"omega_m": 0.25, "sigma_8": 1, "w": -0.7}).growth_factor(0.5), rel=1e-3
    )
    assert first != pytest.approx(Expansion(0.25).compute_growth(0.5)[0], rel=1e-2)
    assert second == pytest.approx(-3 / 7 * first**2, rel=0.01)


def test_2lpt_displacements_match_analytic_plane_waves():
    mesh, q = Mesh(16), 2 * np.pi * np.array(np.meshgrid(*[np.arange(16) / 16] * 3, indexing="ij")).reshape(3, -1)
    mesh.values[:] = (np.cos(q[0]) + np.cos(q[1])).reshape(16, 16, 16)
    mesh.transform_forward()
    first, second = 2 * np.pi * compute_displacements(mesh)
    np.testing.assert_allclose(first, [-np.sin(q[0]), -np.sin(q[1]), 0 * q[2]], atol=1e-5)
    np.testing.assert_allclose(
        2 * second, [np.sin(q[0]) * np.cos(q[1]), np.cos(q[0]) * np.sin(q[1]), 0 * q[2]], atol=1e-5
    )


def test_evolution_preserves_linear_growth_and_adds_nonlinear_power():
    linear, halofit = compute_matter_power(make_cosmology(PARAMS), "halofit")

    def measure_power_ratio(box, low, high, theory):
        field, mesh = sample_linear_field(48, box, lambda k: linear(k, 1.0), np.random.default_rng(0)), Mesh(96)
        mesh.deposit_particles(next(evolve_particles(compute_displacements(field), mesh, Expansion(0.3), 10, [1.0])))
        mesh.transform_forward()
        (sums, counts), k = mesh.measure_power(), 2 * np.pi / box * mesh.wavenumbers
        band = (k > low) & (k < high)
        return sums[band].sum() * box**3 / (counts[band] * theory(k[band], 1.0)).sum()

    assert measure_power_ratio(800, 0, 0.04, linear) == pytest.approx(1, abs=0.02)
    assert measure_power_ratio(128, 0.4, 0.7, halofit) == pytest.approx(0.9, abs=0.15)
    assert measure_power_ratio(128, 0.4, 0.7, linear) > 2


def test_corrected_patches_have_halofit_power_and_positive_skewness():
    summaries = {"power": {"edges": [60, 120, 200]}}
    nbody, gaussian = (
        make_simulator({"particles": 32, "box": 256}, summaries=summaries),
        make_simulator({}, FLAT_GRID, summaries, model="gaussian"),
    )
    alignment_params = PARAMS | {"a_ia": 1.5}

    def measure_power_and_skewness(model, params, seed_count):
        maps = [model.maps(params, seed) for seed in range(seed_count)]
        power = np.mean([model.observe(shear) for m in maps for shear in m["shear"]], axis=0)
        return power, stats.skew([m["kappa"] for m in maps], axis=None)

    (actual, nbody_skewness), (expected, gaussian_skewness) = (
        measure_power_and_skewness(nbody, alignment_params, 4),
        measure_power_and_skewness(gaussian, alignment_params, 4),
    )
    np.testing.assert_allclose(actual, expected, rtol=0.08)
    assert not np.allclose(actual, measure_power_and_skewness(gaussian, PARAMS, 2)[0], rtol=0.08, atol=0)
    assert nbody_skewness > 0.15 > abs(gaussian_skewness)


@pytest.mark.parametrize("survey", [FLAT_GRID, {"nside": 32, "area_deg2": 9000}])
def test_result_is_independent_of_thread_count(survey, monkeypatch):
    summaries = {"use": ["power", "peaks"], "power": {"ell_max": 48, "ell_min": 20}, "peaks": {"smoothing_arcmin": 150}}
    model, original_pool_size, results = (
        make_simulator({"particles": 16}, survey, summaries, patches=2),
        ducc0.misc.thread_pool_size(),
        [],
    )
    try:
        for count in (1, 3):
            ducc0.misc.resize_thread_pool(count)
            monkeypatch.setattr(threads, "get_thread_count", lambda count=count: count)
            results.append(model(PARAMS, 5))
    finally:
        ducc0.misc.resize_thread_pool(original_pool_size)
    np.testing.assert_array_equal(*results)
    assert not np.array_equal(model(PARAMS, 6), results[0])


def test_default_box_shrinks_with_ell_max_until_unresolvable():
    fine = {"pixels": 128, "pixel_arcmin": 2}
    assert make_simulator({}, summaries={"power": {"ell_max": 200}}).size.box.side == 512
    assert make_simulator({}, fine, {"power": {"ell_max": 700}}).size.box.side == 256
    assert 128 < make_simulator({}, fine, {"power": {"ell_max": 1500}}).size.box.side < 256
    with pytest.raises(SimulatorError, match=r"resolve k < 3\.14 .* need ℓ = 3000"):
        make_simulator({}, fine)
    with pytest.raises(SimulatorError, match=r"resolve k < 0\.79 .*smoothing_arcmin to at least 13"):
        make_simulator({"box": 256, "mesh": 128}, fine, {"use": "peaks"})


def test_invalid_sizes_are_rejected_before_simulation():
    with pytest.raises(SimulatorError, match=r"needs about \d+\.\d GB, and this machine has"):
        make_simulator({"particles": 2048, "mesh": 4096})
    with pytest.raises(SimulatorError, match=r"needs about .* this machine has"):
        make_simulator({"particles": 2048, "mesh": 4096}, memory_gb=2000).maps(PARAMS, 0)
    with pytest.raises(SimulatorError, match=r"memory_gb is 0\.2 GB"):
        make_simulator({}, memory_gb=0.2)
    with pytest.raises(SimulatorError, match="too curved"):
        make_simulator({}, {"pixels": 64, "pixel_arcmin": 60})
    with pytest.raises(pydantic.ValidationError, match="1, 2, 3 or 4 times"):
        make_simulator({"mesh": 200})
    with pytest.raises(pydantic.ValidationError, match='needs model = "nbody"'):
        make_simulator({"box": 100}, model="lognormal")


@pytest.mark.parametrize(("name", "bins", "gigabytes"), [("des_sv", 1, 0), ("des_y3", 4, 1), ("paper_nbody", 1, 52)])
def test_example_configs_have_expected_bins_and_memory(name, bins, gigabytes):
    tables = tomllib.loads((Path(__file__).parents[3] / "configs" / f"{name}.toml").read_text())
    survey = read_survey(SurveySettings(**tables["survey"]), ".")
    size = LensingSimulator(survey, ModelSettings(**tables["simulator"]), SummarySettings(**tables["summaries"])).size
    assert (survey.bins, round(size.memory_bytes / 1e9) if size else 0) == (bins, gigabytes)
