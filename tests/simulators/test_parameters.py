import pytest

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.parameters import check_parameters
from lensloop.simulators.settings import ModelSettings

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
PRIOR = {"omega_m": (0.1, 0.8), "sigma_8": (0.2, 1.9), "s_8": (0.45, 1.05), "m1": (-0.12, 0.12), "h": (0.7, 0.7)}


def test_s_8_bounds_restrict_validated_prior_range():
    check_parameters(ModelSettings(), PRIOR)
    wide = PRIOR | {"sigma_8": (0.0, 5.0)}
    check_parameters(ModelSettings(), wide)
    with pytest.raises(SimulatorError, match=r"sigma_8 ranges from 0\.27\d+ to 3\.46"):
        check_parameters(ModelSettings(), wide | {"s_8": (0.45, 2.0)})


@pytest.mark.parametrize(
    ("ranges", "pattern"),
    [
        (PRIOR | {"ns": (1, 1)}, "parameters.ns is unknown.*did you mean n_s"),
        ({"Omega_m": (0.3, 0.3), "sigma_8": (0.5, 1)}, "did you mean omega_m"),
        ({"omega_m": (0.1, 0.5)}, "sigma_8 is missing"),
        (PRIOR | {"omega_m": (0.0, 0.8)}, "omega_m ranges from 0.0168"),
        (PRIOR | {"h": (70, 70)}, "h is 70"),
        (PRIOR | {"omega_b": (0.03, 0.1)}, "baryons"),
        (PRIOR | {"m3": (0, 0)}, "m3 is unknown"),
    ],
)
def test_invalid_parameter_error_names_cause(ranges, pattern):
    with pytest.raises(SimulatorError, match=pattern):
        check_parameters(ModelSettings(), ranges, bin_count=2)


@pytest.mark.parametrize(
    ("model", "overrides", "pattern"),
    [
        ({"model": "nbody"}, {"m_nu": 0.1}, "no neutrinos"),
        ({}, {"m_nu": 0.9, "omega_m": 0.06}, "expected Ων of at most"),
        ({}, {"eta_ia": 1}, "add a_ia"),
        ({}, {"b_source": 1}, "set simulator.source_clustering"),
        ({"source_clustering": True}, {}, "needs parameters.b_source"),
        ({"model": "nbody", "nbody": {"correction": False}}, {"log10_mc": 14}, "through the correction"),
        ({}, {"dz3": 0.01}, "dz3 is unknown"),
        ({}, {"log10_mc": 14, "log10_t_agn": 7.8}, "both apply baryonic feedback"),
        ({"spectrum": "halofit"}, {"log10_t_agn": 7.8}, "parameter of HMcode"),
        ({}, {"w": -0.5, "wa": 0.6}, r"w \+ wa is 0.1"),
        ({}, {"w": 0}, "w is 0"),
    ],
)
def test_ineffective_parameters_are_rejected(model, overrides, pattern):
    with pytest.raises(SimulatorError, match=pattern):
        check_parameters(
            ModelSettings(**model), {name: (v, v) for name, v in (PARAMS | overrides).items()}, bin_count=2
        )
