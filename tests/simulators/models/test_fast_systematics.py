"""A fast draw gives what a simulation at its parameters gives, and one seed gives nearby cosmologies the same noise."""

import numpy as np
import pytest

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.fast_stage import FastDraw
from lensloop.simulators.lensing import LensingSimulator, make_signal_generator
from lensloop.simulators.settings import ModelSettings, SummarySettings
from tests.support.inputs.external_maps import Z_EDGES, make_external_simulator, make_survey, sample_overdensities

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
FAST_RANGES = {"m1": (-0.1, 0.1), "dz1": (-0.1, 0.1), "dz2": (-0.1, 0.1), "a_ia": (-3, 3), "eta_ia": (-5, 5)}
FAST_VALUES = {"m1": 0.05, "dz1": -0.06, "dz2": 0.08, "a_ia": 2.0, "eta_ia": -2.0}
FLAT_GRID = {"pixels": 24, "pixel_arcmin": 50}
FLAT_SUMMARIES = {"power": {"edges": [20, 50, 90]}}
NBODY = {"model": "nbody", "shells": 6, "nbody": {"particles": 16, "box": 200, "steps": 5}}


@pytest.mark.parametrize("has_clustering", [False, True])
@pytest.mark.parametrize("grid", [{"nside": 16, "area_deg2": 8000}, FLAT_GRID], ids=["sphere", "flat"])
def test_external_draw_equals_slow_simulation(grid, has_clustering):
    output = {"delta": sample_overdensities(grid.get("nside", 64)), "z_edges": Z_EDGES}
    keys = {"survey": make_survey(**grid), "patches": 2, "source_clustering": has_clustering}
    keys["summaries"] = None if "nside" in grid else FLAT_SUMMARIES
    ranges, values = (FAST_RANGES, FAST_VALUES)
    if has_clustering:
        ranges, values = ranges | {"b_source": (0, 2)}, values | {"b_source": 1.5}
    fast = make_external_simulator(output, fast_ranges=ranges, **keys)
    maps, footprint = fast.maps(PARAMS, 0), fast.survey.footprint[0]
    render = fast.model.make_draw_renderer(maps, PARAMS)
    expected = make_external_simulator(output, **keys).maps(PARAMS | values, 0)["shear"][..., footprint]
    actual = render(PARAMS | values, np.array([1, 0]), None)[::-1][..., footprint]
    assert np.std(actual - expected) < 0.003 * expected.std()
    without_systematics = render(PARAMS | {"b_source": 0}, np.arange(2), None)[..., footprint]
    assert np.std(without_systematics - expected) > 0.1 * expected.std()
    if not has_clustering:
        assert len(maps["basis_weights"]) < 20
        with pytest.raises(SimulatorError, match="Restore the priors"):
            render(PARAMS | {"dz2": 0.45, "a_ia": 10}, np.arange(2), None)


@pytest.mark.parametrize(
    ("grid", "model"),
    [({"nside": 16}, {"model": "lognormal", "shells": 12}), ({"nside": 16}, {"model": "gaussian"}), (FLAT_GRID, {})],
)
def test_built_in_draws_have_power_of_their_parameters(grid, model):
    survey, settings = make_survey(**grid), ModelSettings(**model, patches=1)
    summaries = SummarySettings(**({"power": {"edges": [6, 24]}} if "nside" in grid else FLAT_SUMMARIES))
    fast = LensingSimulator(survey, settings, summaries, None, FAST_RANGES)
    slow = LensingSimulator(survey, settings, summaries)

    def compute_fast_power(params, seed):
        render = fast.model.make_draw_renderer(fast.maps(PARAMS, seed), PARAMS)
        # Without shells, the draw samples the field that `slow` does. With them, it adds an independent residual.
        rng = make_signal_generator(seed + 100 * ("shells" in model))
        return fast.observe(render(params, np.arange(1), rng)[0])

    params = PARAMS | FAST_VALUES
    expected = np.mean([slow.observe(slow.maps(params, seed)["shear"][0]) for seed in range(3)], axis=0)
    np.testing.assert_allclose(np.mean([compute_fast_power(params, seed) for seed in range(3)], 0), expected, rtol=0.08)
    assert not np.allclose(compute_fast_power(PARAMS, 0), expected, rtol=0.25, atol=0)


def test_draws_cycle_through_patches_and_apply_shear_bias():
    survey, summaries = make_survey(pixels=24, pixel_arcmin=10), SummarySettings(use=["power", "cnn"])
    settings = ModelSettings(realisations=6, patches=4)
    simulator = LensingSimulator(survey, settings, summaries, None, {"m1": (-0.5, 0.5)}, draw_count=3)
    maps = simulator.maps(PARAMS, 0)
    draws = [FastDraw(index, PARAMS | {"m1": 0.1 * index + 0.1}, 7 + index) for index in range(3)]
    rows = list(simulator.summarise_draws(maps, draws))
    for draw, actual, patches in zip(draws, rows, ([0, 1], [2, 3], [0, 1]), strict=True):
        expected = simulator.summarise({"shear": maps["shear"][patches]}, draw.params, draw.seed)[:2]
        np.testing.assert_array_equal(actual, expected)
    inputs = simulator.make_draw_network_maps(maps, draws)
    first_inputs = simulator.make_network_maps(maps, draws[0].params, draws[0].seed)
    np.testing.assert_array_equal(inputs["network_clean"], first_inputs["network_clean"])
    np.testing.assert_array_equal(inputs["network_noisy"][:2], first_inputs["network_noisy"][:2])
    assert len(inputs["network_noisy"]) == 6
    with pytest.raises(SimulatorError, match="sigma_8 cannot be fast"):
        LensingSimulator(survey, settings, summaries, None, {"sigma_8": (0.5, 1)})


@pytest.mark.parametrize(
    ("grid", "model"),
    [
        (FLAT_GRID, {"model": "gaussian"}),
        (FLAT_GRID, {"model": "lognormal"}),
        ({"nside": 16}, {"model": "gaussian"}),
        ({"nside": 16}, {"model": "lognormal"}),
        ({"nside": 16}, NBODY),
    ],
)
def test_one_seed_gives_nearby_cosmologies_same_phases_and_shape_noise(grid, model):
    summaries = SummarySettings(**({} if "nside" in grid else FLAT_SUMMARIES))
    simulator = LensingSimulator(make_survey(**grid), ModelSettings(**model, realisations=1), summaries)

    def simulate_signal_and_noise(params, seed):
        maps = simulator.maps(params, seed)
        return maps["shear"].ravel(), (
            next(simulator.iterate_noisy_shear(maps, params, seed))[1] - maps["shear"]
        ).ravel()

    # The light cone crosses fewer replicas of the N-body box at the second point.
    signal, noise = simulate_signal_and_noise(PARAMS, 1)
    nearby_signal, nearby_noise = simulate_signal_and_noise({"omega_m": 0.4, "sigma_8": 0.8}, 1)
    assert np.corrcoef(signal, nearby_signal)[0, 1] > 0.8
    np.testing.assert_allclose(noise, nearby_noise, atol=1e-7)
    if model["model"] != "nbody":
        assert all(
            abs(np.corrcoef(*pair)[0, 1]) < 0.3
            for pair in zip((signal, noise), simulate_signal_and_noise(PARAMS, 2), strict=True)
        )
