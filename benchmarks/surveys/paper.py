"""The study of Jeffrey, Alsing & Lanusse 2021 on the MICE maps: its 74 cosmologies, then 74 that are acquired.

Each design is simulated once, with every summary. Each posterior is then learned from its own features alone.
An interrupted study resumes.
"""

import argparse
import contextlib
import dataclasses
import json
import tomllib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from network import score

import lensloop
from lensloop.learners.cnn.round import learn_map_round
from lensloop.learners.records import Record
from lensloop.learners.round import learn_round
from lensloop.orchestrator.campaign import Campaign, read_simulations, read_stored_config
from lensloop.orchestrator.campaign.cnn_inputs import read_cnn_inputs
from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.config_loading import load_config
from lensloop.simulators.io.text import read_table

ANALYSES = {
    "Power": (("power",), None),
    "Peaks": (("peaks",), None),
    "Power + peaks": (("power", "peaks"), None),
    "Network, MSE": (("cnn",), "mse"),
    "Network, VMIM": (("cnn",), "vmim"),
}
DESIGNS = {"fixed": "The paper's 74 cosmologies", "acquired": "74 acquired"}
PAPER_JOINT = 0.09
"""σ(S8) from power and peaks, read from the paper's figure. It found both networks slightly tighter."""
MICE_S8 = 0.8 * (0.25 / 0.3) ** 0.5


def simulate_design(config, store, design, workers):
    if design is not None and not store.exists():
        campaign = Campaign.create(store, load_config(config))
        campaign.ensure_schedule(1)
        steps = [Step(0, len(design)), Step(len(design), 0)]
        campaign.replace_steps(steps)
        campaign.add_round(steps[0], Record({"proposals": (("proposal", "parameter"), design)}, {}))
        campaign.close()
    if store.exists() and lensloop.status(store)["state"] == "finished":
        return lensloop.open(store).store
    return lensloop.run(config, store, workers=workers, resume=True).store


def select_features(inputs, kinds):
    return [name.partition("/")[0] in kinds for name in inputs.feature_names]


def analyse_store(store, kinds, loss):
    inputs, simulations = read_stored_config(store), read_simulations(store, store.manifest.rows)
    feature_mask = select_features(inputs, kinds)
    task = dataclasses.replace(inputs.task, observed=inputs.observed[feature_mask])
    simulations = dataclasses.replace(simulations, summary=simulations.summary[..., feature_mask])
    if loss:
        learner = task.learner.model_copy(update={"cnn": task.learner.cnn.model_copy(update={"loss": loss})})
        simulations, maps = read_cnn_inputs(store, inputs, simulations)
        record = learn_map_round(
            dataclasses.replace(task, learner=learner), simulations, simulations.theta[:0], 0, None, maps
        )
    else:
        record = learn_round(task, simulations, simulations.theta[:0], 0, None)
    moments = {name: [result["mean"], result["std"]] for name, result in record.attrs["posterior"].items()}
    return moments | {key: record.attrs["check"][key]["p_value"] for key in ("coverage", "fit")}


def evaluate_on_mocks(store, other):
    """Print the mean posterior width and coverage over the other design's rows, which are held out from the fit."""
    inputs = read_stored_config(store)
    simulations, mocks = (read_simulations(each, each.manifest.rows) for each in (store, other))
    rows = mocks.summary[:, ::4]
    truths, rows = mocks.theta.repeat(rows.shape[1], axis=0), np.concatenate(rows)
    for name, (kinds, loss) in ANALYSES.items():
        if not loss:
            feature_mask = select_features(inputs, kinds)
            scores = score(
                inputs.task, simulations.theta, simulations.summary[..., feature_mask], truths, rows[:, feature_mask]
            )[0]
            coverage = np.mean(scores[:, 2] < 0.68)
            print(
                f"{name}, on {len(rows)} mocks: σ(S8) = {scores[:, 1].mean():.4f}; the 68% region holds {coverage:.1%}"
            )


def plot_results(results, path):
    figure = Figure((8.5, 3.2), layout="constrained")
    widths, means = figure.subplots(1, 2, sharey=True)
    for offset, (design, label) in zip((-0.19, 0.19), DESIGNS.items(), strict=True):
        if len(results.get(design, ())) == len(ANALYSES):
            mean, width = np.array([results[design][name]["s_8"] for name in ANALYSES]).T
            rows = np.arange(len(ANALYSES)) + offset
            bars = widths.barh(rows, width, 0.36, label=label)
            widths.bar_label(bars, fmt="%.3f", label_type="center", color="white", fontsize=8)
            means.errorbar(mean, rows, xerr=width, fmt="o", markersize=4)
    widths.axvline(PAPER_JOINT, color="black", linestyle=":", label="The paper's power + peaks", zorder=0)
    means.axvline(MICE_S8, color="black", linestyle="--", linewidth=1, label="MICE")
    widths.set(xlabel="σ($S_8$)", yticks=range(len(ANALYSES)), yticklabels=list(ANALYSES), xmargin=0.15)
    widths.invert_yaxis()
    means.set(xlabel="$S_8$")
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of paper.toml's files, and paper_cosmologies.txt")
    parser.add_argument("out", type=Path, help="a directory for the stores, results.json and paper-study.png")
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("paper.toml"))
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    config, output_directory = tomllib.loads(args.config.read_text()), args.out.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    results_path = output_directory / "results.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    for design in DESIGNS:
        with contextlib.chdir(args.data):
            points = read_table("paper_cosmologies.txt")[1][:, :2] if design == "fixed" else None
            store = simulate_design(config, output_directory / f"{design}.zarr", points, args.workers)
        for name, analysis in ANALYSES.items():
            if name not in results.setdefault(design, {}):
                results[design][name] = analyse_store(store, *analysis)
                results_path.write_text(json.dumps(results, indent=1))
            result = results[design][name]
            print(
                f"{design:9}{name:15}",
                *("{} = {:.3f} ± {:.3f} ".format(key, *result[key]) for key in ("s_8", "omega_m", "sigma_8")),
                f"coverage p = {result['coverage']:.2g}, fit p = {result['fit']:.2g}",
                flush=True,
            )
        plot_results(results, output_directory / "paper-study.png")
    evaluate_on_mocks(*(lensloop.open(output_directory / f"{design}.zarr").store for design in DESIGNS))


if __name__ == "__main__":
    main()
