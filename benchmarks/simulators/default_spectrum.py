"""The default spectrum against pyccl's route through CAMB, and its cost against the halofit spectrum's."""

import time
import tomllib
from pathlib import Path

import numpy as np
import pyccl

from lensloop.simulators.cosmology.line_of_sight import LineOfSight
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
FIDUCIAL = {"omega_m": 0.3, "sigma_8": 0.8, "h": 0.7, "w": -1.0, "wa": 0.0, "m_nu": 0.0}
VARIATIONS = [
    {},
    {"m_nu": 0.3},
    {"w": -0.8, "wa": -0.9},
    {"log10_t_agn": 8.0},
    {"omega_m": 0.12, "sigma_8": 1.3, "h": 0.6},
    {"omega_m": 0.7, "sigma_8": 0.4},
]
Z = np.linspace(0, 2, 401)
N_OF_Z = np.exp(-0.5 * ((Z - np.array([[0.5], [1.0]])) / 0.12) ** 2)
ELL = np.array([30.0, 100, 300, 1000, 1500, 3000, 10_000])


def compute_pyccl_spectra(params):
    np.int = int  # noqa: NPY001  (pyccl 3.3 uses this removed alias for massive neutrinos)
    options = {"halofit_version": "mead2020", "dark_energy_model": "ppf", "kmax": 50}
    if "log10_t_agn" in params:
        options |= {"halofit_version": "mead2020_feedback", "HMCode_logT_AGN": params["log10_t_agn"]}
    cosmology = pyccl.Cosmology(
        Omega_c=params["omega_m"] - 0.044 - params["m_nu"] / 93.14 / params["h"] ** 2,
        Omega_b=0.044,
        h=params["h"],
        n_s=0.95,
        sigma8=params["sigma_8"],
        w0=params["w"],
        wa=params["wa"],
        m_nu=params["m_nu"],
        mass_split="equal",
        matter_power_spectrum="camb",
        extra_parameters={"camb": options},
    )
    tracers = [pyccl.WeakLensingTracer(cosmology, dndz=(Z, n)) for n in N_OF_Z]
    return [
        pyccl.angular_cl(cosmology, tracers[i], tracers[j], ELL, limber_integration_method="spline")
        for i, j in ((0, 0), (1, 0), (1, 1))
    ]


def measure_cost_ratio(name, repeat_count=7):
    """Print the median CPU time of a shipped config's simulations, each at a new cosmology, with both spectra."""
    tables = tomllib.loads((CONFIG_DIRECTORY / f"{name}.toml").read_text())
    survey, summaries = read_survey(SurveySettings(**tables["survey"]), "."), SummarySettings(**tables["summaries"])
    simulators = [
        LensingSimulator(survey, ModelSettings(**tables["simulator"], spectrum=spectrum), summaries)
        for spectrum in ("hmcode", "halofit")
    ]
    seconds = np.empty((repeat_count, 2))
    for repeat, column in np.ndindex(seconds.shape):
        start = time.process_time()
        simulators[column]({"omega_m": 0.2 + 0.03 * repeat, "sigma_8": 0.8}, repeat)
        seconds[repeat, column] = time.process_time() - start
    print(f"{name}: {np.median(seconds, axis=0).round(3)} s, median ratio {np.median(np.divide(*seconds.T)):.2f}")


def main():
    for variation in VARIATIONS:
        params = FIDUCIAL | variation
        default, halofit = (
            LineOfSight(params, Z, N_OF_Z, name).compute_spectra(1e4)(ELL) for name in ("hmcode", "halofit")
        )
        error = np.abs(default / compute_pyccl_spectra(params) - 1).max()
        print(f"{variation}: {error:.2%} from pyccl; halofit over the default {(halofit / default)[2].round(3)}")
    for name in ("demo", "des_sv"):
        measure_cost_ratio(name)


if __name__ == "__main__":
    main()
