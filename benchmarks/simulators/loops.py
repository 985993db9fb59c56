"""End-to-end runs of `lensloop run`, on data with known S8.

python -m benchmarks.simulators.loops --help
"""

import argparse
import json
import subprocess
import tomllib
from pathlib import Path

import numpy as np

from benchmarks.usage import build_lensloop_command, measure_command
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

PRIOR = """
seed = {seed}
[budget]
simulations = {simulations}
[parameters]
omega_m = {{ uniform = [0.1, 0.8] }}
sigma_8 = {{ uniform = [0.2, 1.9] }}
s_8 = {{ bounds = [0.45, 1.05] }}
"""
MICE = """
[simulator]
spectrum = "halofit"
{model}
[survey]
counts = "{counts}"
pixel_arcmin = 4.5
shape_noise = 0.2865
redshifts = "{redshifts}"
[summaries]
use = ["power", "peaks"]
{scales}
[observation]
shear = ["{g1}", "{g2}"]
"""
MODELS = {
    "lognormal": {"model": 'model = "lognormal"', "scales": ""},
    "nbody": {
        "model": 'model = "nbody"\npatches = 8\nnbody = { box = 256, particles = 64 }',
        "scales": "power.ell_max = 700\npeaks.smoothing_arcmin = 10",
    },
}
NUISANCES = """
a_ia = { uniform = [-3, 3] }
m1 = { normal = [-0.006, 0.009] }
m2 = { normal = [-0.02, 0.008] }
m3 = { normal = [-0.024, 0.008] }
m4 = { normal = [-0.037, 0.008] }
dz1 = { normal = [0, 0.018] }
dz2 = { normal = [0, 0.015] }
dz3 = { normal = [0, 0.011] }
dz4 = { normal = [0, 0.017] }
"""
Y3 = """
[simulator]
spectrum = "halofit"
model = "lognormal"
shells = 12
[survey]
nside = {nside}
area_deg2 = 4143
galaxies_per_arcmin2 = 1.48
shape_noise = 0.26
redshifts = {redshifts}
[observation]
vector = "mean.txt"
"""
TRUTH = {"omega_m": 0.3, "sigma_8": 0.8, "a_ia": 1.5, "m1": -0.006, "m2": -0.02, "m3": -0.024, "m4": -0.037}
"""The shear biases equal their prior means. The data barely constrain them, so other values would offset S8."""


def run_cli(*arguments):
    return subprocess.run(build_lensloop_command(*arguments), check=True, stdout=subprocess.PIPE, text=True).stdout


def run_case(args, name, text, truth):
    config, store = args.output_directory / f"{name}.toml", args.output_directory / f"{name}.zarr"
    config.write_text(PRIOR.format(**vars(args)) + text)
    usage = measure_command(build_lensloop_command("run", config, "--store", store, "--workers", args.workers))
    s_8 = json.loads(run_cli("status", store, "--json"))["posterior"]["s_8"]
    pull = (s_8["mean"] - truth) / s_8["std"]
    print(f"{name}: S8 = {s_8['mean']:.4f} ± {s_8['std']:.4f}, {pull:+.1f}σ from {truth:.3f}; {usage}")
    print(run_cli("check", store, "--json"), flush=True)


def run_systematics_cases(args):
    """The observation is the mean of many mocks, so that a posterior's offset is its bias."""
    text = Y3.format(nside=args.nside, redshifts=json.dumps([str(path) for path in args.redshifts]))
    tables = tomllib.loads(text)
    survey = read_survey(SurveySettings(**tables["survey"]), ".")
    simulator = LensingSimulator(survey, ModelSettings(**tables["simulator"]), SummarySettings())
    rows = np.concatenate([simulator(TRUTH, seed) for seed in range(args.mocks)])
    np.savetxt(args.output_directory / "mean.txt", rows.mean(axis=0))
    run_case(args, "marginalised", NUISANCES + text, 0.8)
    run_case(args, "ignored", text, 0.8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="for the configs and the stores")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=1)
    cases = parser.add_subparsers(dest="case", required=True)
    mice = cases.add_parser("mice", help="power and peaks of the MICE maps")
    for name in ("counts", "redshifts", "g1", "g2"):
        mice.add_argument(name, type=lambda path: Path(path).resolve())
    mice.add_argument("--model", choices=MODELS, default="lognormal")
    mice.add_argument("--simulations", type=int, default=256)
    y3 = cases.add_parser("y3", help="DES Y3-like mocks with alignments and biases, marginalised and ignored")
    y3.add_argument("redshifts", nargs=4, type=lambda path: Path(path).resolve())
    y3.add_argument("--nside", type=int, default=128)
    y3.add_argument("--mocks", type=int, default=16, help="skies, of four footprints each")
    y3.add_argument("--simulations", type=int, default=192)
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    if args.case == "mice":
        run_case(args, args.model, MICE.format(**vars(args) | MODELS[args.model]), 0.8 * np.sqrt(0.25 / 0.3))
    else:
        run_systematics_cases(args)


if __name__ == "__main__":
    main()
