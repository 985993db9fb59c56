"""Small external skies for tests: a survey, its simulator, and shells in the published suites' layouts."""

import healpy
import numpy as np

from lensloop.simulators.external import ExternalSimulator
from lensloop.simulators.settings import ExternalSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

SURVEY_KEYS = {
    "galaxies_per_arcmin2": 5,
    "shape_noise": 0.27,
    "smail": [{"z0": 0.45, "alpha": 4, "beta": 3}, {"z0": 0.7, "alpha": 6, "beta": 3}],
}
Z_EDGES = np.linspace(0, 1.8, 25)


def make_survey(**grid):
    return read_survey(SurveySettings(**SURVEY_KEYS | (grid or {"nside": 16})), ".")


def make_external_simulator(output, survey=None, summaries=None, fast_ranges=None, draw_count=1, **keys):
    """A simulator whose source returns `output`. It is shells unless `keys` say otherwise."""
    settings = ExternalSettings(**{"output": keys.pop("kind", "shells")} | keys)
    simulator = ExternalSimulator(
        survey or make_survey(), settings, SummarySettings(**summaries or {}), None, fast_ranges, draw_count
    )
    simulator.source = lambda params, seed: output
    return simulator


def sample_overdensities(nside=16, seed=0, shell_count=24):
    """Smooth lognormal shells, (shell, pixel), with zero means."""
    rng, ell = np.random.default_rng(seed), healpy.Alm.getlm(2 * nside)[0]
    alms = (rng.normal(size=(shell_count, len(ell), 2)) @ [1, 1j]) * 0.06 / (ell + 5) ** 0.8
    density = np.exp([healpy.alm2map(alm, nside) for alm in alms])
    return density / density.mean(axis=1, keepdims=True) - 1


def write_gower_street(directory, counts, z_edges=Z_EDGES):
    """Write `counts` (shell, pixel) as steps that run from the far shell to the near one, after two unusable steps."""
    directory.mkdir()
    z = np.r_[49.0, z_edges[-1] + 0.5, z_edges[::-1]]
    rows = np.column_stack([np.arange(1, len(z)), z[:-1], z[1:], -np.diff(z), 3000 * z[:-1]])
    header = "Step,z_far,z_near,delta_z,cmd_far(Mpc/h)"
    np.savetxt(directory / "z_values.txt", rows, ["%i"] + 4 * ["%.6f"], ",", header=header)
    np.save(directory / "run.00002.incomplete.npy", np.zeros(counts.shape[1], np.uint16))
    for step, values in enumerate(counts[::-1], 3):
        np.save(directory / f"run.{step:05d}.lightcone.npy", values)
    return directory


def write_cosmogrid(path, counts, z_edges=Z_EDGES):
    """Write `counts` (shell, pixel) as one compressed array, in a shuffled order."""
    shell_info = np.zeros(len(counts), [("shell_name", "U32"), ("lower_z", "f4"), ("upper_z", "f4")])
    shell_info["lower_z"], shell_info["upper_z"] = z_edges[:-1], z_edges[1:]
    order = np.random.default_rng(0).permutation(len(counts))
    np.savez_compressed(path, shells=counts[order], shell_info=shell_info[order])
    return path
