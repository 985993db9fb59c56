"""The view model's densities, forecast and throughput, against cases with known answers."""

import numpy as np
import pytest

from lensloop.orchestrator.state.forecast import fit_forecast
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.model.throughput import compute_recent_rate
from lensloop.storage.reader import Store
from tests.support.contours import compute_enclosed_fraction


@pytest.mark.parametrize("pair", [("omega_m", "sigma_8"), ("omega_m", "s_8"), ("s_8", "sigma_8")])
def test_transformed_grid_matches_samples_in_any_pair(two_parameter_store, pair):
    parameters = RunViewModel(Store(two_parameter_store)).parameters
    samples = Store(two_parameter_store).record("rounds/3", ["samples"])[0]["samples"][1]
    points = samples[:, [parameters.names.index(name) for name in pair]]
    for level in (0.68, 0.95):
        rings = parameters.get_density(3, pair).find_credible_region(level)
        assert compute_enclosed_fraction(rings, points) == pytest.approx(level, abs=0.025)


def test_forecast_interval_has_nominal_coverage():
    rng, counts = np.random.default_rng(0), np.geomspace(30, 200, 6)

    def is_covered(slope):
        errors = 0.6 * (counts / 200) ** slope * np.exp(rng.normal(0, 0.3, 6))
        low, _, high = fit_forecast(counts, errors, 0.3).required_counts
        return low < 200 * 0.5 ** (1 / slope) < high

    assert np.mean([*map(is_covered, rng.normal(-0.5, 0.2, 300).clip(max=-0.05))]) == pytest.approx(0.68, abs=0.09)
    assert np.mean([*map(is_covered, [-0.02] * 100)]) < 0.5


def test_constant_error_gives_infinite_forecast():
    assert np.isinf(fit_forecast(np.geomspace(1000, 20_000, 40), np.full(40, 0.9), 0.3).required_counts[1])


@pytest.mark.parametrize("phase", [0.01, 0.5, 0.99])
def test_rate_is_steady_with_synchronised_workers(phase):
    starts, running_starts = np.repeat(3600.0 * np.arange(8), 16), np.full(16, 8 * 3600.0)
    rate, partial_count = compute_recent_rate(starts, starts + 3600, running_starts, 3600, 3600 * (8 + phase))
    assert (rate * 3600, partial_count) == pytest.approx((16, 16 * phase), rel=0.01)
