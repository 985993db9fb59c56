"""Summarise the lines that `accuracy.py` and `peer.py` print, and plot accuracy against simulations."""

import argparse

import pandas as pd
from matplotlib.figure import Figure


def summarise_rows(rows):
    row = {"cases": len(rows), **rows[["distance", "width", "cpu"]].median(), "too narrow": (rows.width < 0.8).mean()}
    if (levels := rows.filter(["credibility"]).dropna()).size:
        row |= {f"in {level:.0%}": (levels.credibility < level).mean() for level in (0.68, 0.95)}
    return pd.Series(row | rows.filter(regex="^(passed|converged|pull)").astype(float).mean().to_dict())


def plot_accuracy(table, path):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="simulations", ylabel="total variation to the exact posterior")
    for method, rows in table.reset_index().groupby("method"):
        axes.plot(rows.simulations, rows.distance, "s--" if method.startswith("sbi") else "o-", label=method)
    ticks = table.reset_index().simulations.unique()
    axes.set_xticks(ticks, ticks.astype(str))
    axes.minorticks_off()
    axes.set_ylim(0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--cases", type=int, default=10**6, help="use only the cases below this number")
    parser.add_argument("--plot", help="the image file to write; the input files must be of one problem")
    options = parser.parse_args()
    rows = pd.json_normalize(pd.concat(pd.read_json(file, lines=True) for file in options.files).to_dict("records"))
    groups = rows[rows.case < options.cases].groupby(["problem", "method", "simulations"])
    table = pd.DataFrame({key: summarise_rows(group) for key, group in groups}).T.rename_axis(groups.keys)
    print(table.dropna(axis=1, how="all").round(3).to_string(na_rep=""))
    if options.plot:
        plot_accuracy(table, options.plot)
