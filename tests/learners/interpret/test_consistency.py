"""The consistency checks raise no false alarms on valid chains."""

import numpy as np
import pytest

from lensloop.learners.interpret.consistency import find_discrepant_part, find_outlier_rows
from lensloop.learners.interpret.samples import Samples
from tests.support.inputs import chains


@pytest.mark.parametrize(("part_count", "step_count"), [(2, 400), (4, 2000), (32, 150)])
def test_slowly_mixing_parts_agree_unless_shifted(part_count, step_count):
    for seed in range(0, 1000, 100):
        values = [chains.sample_markov(step_count, seed + i, autocorrelation=0.9)[0] for i in range(part_count)]
        assert find_discrepant_part([*map(Samples.from_unweighted, values)]) is None
        values[1][:, 2] += 5 * chains.STD[2]
        assert find_discrepant_part([*map(Samples.from_unweighted, values)]) == (1, 2)


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tails_and_minor_modes_are_not_outliers(seed):
    rng = np.random.default_rng(seed)
    values = np.c_[rng.lognormal(0, 2, 3000), rng.standard_t(5, 3000), rng.normal(30 * (rng.random(3000) < 0.03))]
    weights = rng.geometric(0.3, 3000).astype(float)
    assert not find_outlier_rows(Samples(values, weights)).size
    values[7, 1] = 60
    assert find_outlier_rows(Samples(values, weights)).tolist() == [7]
