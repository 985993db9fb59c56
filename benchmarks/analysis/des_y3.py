"""DES Y3, observed: the posterior from the Gower Street simulations, beside that of Jeffrey et al. 2024.

DATA.npz holds the compressed summaries of arXiv:2403.02314, from github.com/NiallJeffrey/desy3unblinding: `observed`
(summary,), `theta` (simulation, 3) with Ωm, S8 and w, and `summary` (simulation, mock, summary).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lensloop

PARAMETERS = {
    "omega_m": {"uniform": [0.15, 0.49]},
    "s_8": {"uniform": [0.5, 1.0]},
    "w": {"uniform": [-1.0, -1 / 3]},
}
PUBLISHED = {"omega_m": (0.283, 0.027, 0.020), "s_8": (0.804, 0.017, 0.025)}
"""The value, and the distances to the lower and upper ends of the 68% interval."""


def fit_suite(data, directory):
    """Import the arrays `data` into a new store in `directory`, and fit them."""
    store = directory / "des_y3.zarr"
    np.savetxt(directory / "observed.txt", data["observed"])
    np.savez(directory / "suite.npz", summary=data["summary"], **dict(zip(PARAMETERS, data["theta"].T, strict=True)))
    observation = {"vector": str(directory / "observed.txt")}
    config = {"parameters": PARAMETERS, "observation": observation, "budget": {"simulations": 0}}
    lensloop.import_simulations(store, directory / "suite.npz", config=config)
    lensloop.propose(store, directory / "batch.txt")  # With no budget this makes the final fit, and needs no Ray.
    return lensloop.open(store)


def compare_with_published(samples):
    """Return each parameter's mean, its shift in the published σ, and the ratio of the 68% intervals' widths."""
    result = {}
    for name, (value, below, above) in PUBLISHED.items():
        column, width = samples.samples[:, samples.index[name]], below + above
        ordered, count = np.sort(column), round(0.68 * len(column))
        result[name] = {
            "mean": column.mean(),
            "std": column.std(),
            "shift": (column.mean() - value) / (width / 2),
            "width_ratio": np.min(ordered[count:] - ordered[:-count]) / width,
        }
    return result


def draw_figure(samples, validation):
    """Draw the contours of `samples` with the published intervals, and the coverage in `validation`."""
    figure = Figure((8.5, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    density = samples.get2DDensity("omega_m", "s_8", smooth_scale_2D=0.3)
    levels = [*density.getContourLevels([0.95, 0.68]), np.inf]
    left.contourf(density.x, density.y, density.P, levels, colors=["#b5d3f2", "#1f6fc4"])
    (x, *x_errors), (y, *y_errors) = PUBLISHED.values()
    left.errorbar(x, y, np.c_[y_errors], np.c_[x_errors], "ko", capsize=3, label="Jeffrey et al. 2024, 68%")
    left.set(xlabel=r"$\Omega_\mathrm{m}$", ylabel="$S_8$", title="lensloop: 68% and 95%", xlim=(0.2, 0.42))
    left.set_ylim(0.72, 0.89)
    left.legend(loc="lower right", framealpha=1)
    for key, colour in (("68", "#1f6fc4"), ("95", "#d55e00")):
        entries = [validation["coverage"][name][key] for name in PARAMETERS]
        fractions, errors = ([entry[field] for entry in entries] for field in ("fraction", "error"))
        right.errorbar([r"$\Omega_\mathrm{m}$", "$S_8$", "$w$"], fractions, errors, fmt="o", color=colour, capsize=3)
        right.axhline(int(key) / 100, color=colour, linestyle="--", linewidth=0.8)
    right.set(ylabel="Coverage", title=f"{validation['count']} held-out cosmologies", xlim=(-0.5, 2.5), ylim=(0.5, 1))
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA.npz")
    parser.add_argument("output_directory", type=Path, help="gets the store des_y3.zarr and the figure des_y3.png")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    run = fit_suite(np.load(options.data), options.output_directory)
    samples, check, validation = run.posterior.to_getdist(), run.check(), lensloop.validate(run.store.location)
    draw_figure(samples, validation).savefig(options.output_directory / "des_y3.png", dpi=130)
    result = compare_with_published(samples) | {
        "w_68_upper_limit": np.quantile(samples.samples[:, samples.index["w"]], 0.68),
        "coverage_p_value": check["coverage"]["p_value"],
    }
    result |= {key: check[key] for key in ("publishable", "reasons", "errors")}
    print(json.dumps(result | {key: validation[key] for key in ("count", "coverage", "bias")}))


if __name__ == "__main__":
    main()
