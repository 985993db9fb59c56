"""A DES Y3-like sphere with 16 parameters and 64 external simulations: the bias of S8 over independent mocks."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

import lensloop
from benchmarks.simulators.external import top_hat_shells
from benchmarks.usage import build_lensloop_command, measure_command
from lensloop.orchestrator.config_loading import load_config
from lensloop.simulators.runner import create_survey_simulator

TRUTH = {"omega_m": 0.3, "sigma_8": 0.8, "w": -1.0, "h": 0.7, "n_s": 0.965, "omega_b": 0.048, "a_ia": 0.5, "eta_ia": 0}
WIDTHS = {"m1": 0.009, "m2": 0.008, "m3": 0.008, "m4": 0.008, "dz1": 0.018, "dz2": 0.015, "dz3": 0.011, "dz4": 0.017}
CONFIG = """\
seed = {seed}
[parameters]
omega_m = {{ uniform = [0.15, 0.49] }}
sigma_8 = {{ uniform = [0.45, 1.3] }}
s_8 = {{ bounds = [0.6, 1.0] }}
w = {{ uniform = [-1.4, -0.6] }}
h = {{ uniform = [0.64, 0.76] }}
n_s = {{ uniform = [0.93, 1.0] }}
omega_b = {{ uniform = [0.04, 0.056] }}
a_ia = {{ uniform = [-3, 3], fast = true }}
eta_ia = {{ uniform = [-5, 5], fast = true }}
{calibration}
nside = {nside}
[simulator]
python = "top_hat_shells.py:simulate"
output = "shells"
matched_seeds = true
fast_draws = {fast_draws}
[survey]
nside = {nside}
mask = "{mask}"
galaxies_per_arcmin2 = 1.48
shape_noise = [0.24, 0.26, 0.26, 0.30]
redshifts = {redshift_list}
[observation]
mock = {{ {mock} }}
[budget]
simulations = 64
"""


def write_mocks(config, path, mock_count, nside):
    """Write mocks at `TRUTH`, each with its own sky and noise, and with calibration errors from their priors."""
    spec = load_config(config).simulator_spec
    spec.fast_ranges.clear()
    spec.table.update(patches=1, realisations=1)
    simulator, rng = create_survey_simulator(spec, source=top_hat_shells.simulate), np.random.default_rng(0)
    points = [TRUTH | {name: rng.normal(0, width) for name, width in WIDTHS.items()} for _ in range(mock_count)]
    summary = [simulator(point | {"nside": nside}, seed)[0] for seed, point in enumerate(points)]
    np.savez(path, summary=summary, **{name: [point[name] for point in points] for name in points[0]})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("mask", type=lambda path: Path(path).resolve())
    parser.add_argument("redshifts", nargs=4, type=lambda path: str(Path(path).resolve()))
    for name, default in (("nside", 128), ("fast-draws", 32), ("mocks", 100), ("workers", 1), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    config, store, mocks = (args.output_directory / name for name in ("run.toml", "run.zarr", "mocks.npz"))
    args.output_directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(top_hat_shells.__file__, args.output_directory)
    calibration = "\n".join(f"{name} = {{ normal = [0, {width}], fast = true }}" for name, width in WIDTHS.items())
    mock = ", ".join(f"{name} = {value}" for name, value in TRUTH.items())
    config.write_text(
        CONFIG.format(**vars(args), calibration=calibration, mock=mock, redshift_list=json.dumps(args.redshifts))
    )
    print(
        measure_command(build_lensloop_command("run", config, "--store", store, "--workers", args.workers)), flush=True
    )
    write_mocks(config, mocks, args.mocks, args.nside)
    posteriors = lensloop.validate(store, mocks)["posteriors"]
    means, widths = np.array([[each["s_8"]["mean"], each["s_8"]["std"]] for each in posteriors]).T
    errors, scale = means - 0.8, widths.mean()
    print(
        f"S8 over {len(means)} mocks: bias {errors.mean():+.4f} ± {errors.std() / np.sqrt(len(means)):.4f}, or "
        f"{errors.mean() / scale:+.2f}σ; σ = {scale:.4f}; scatter {errors.std():.4f}; "
        f"{np.sum(np.abs(errors) < widths)} within 1σ and {np.sum(np.abs(errors) < 2 * widths)} within 2σ"
    )


if __name__ == "__main__":
    main()
