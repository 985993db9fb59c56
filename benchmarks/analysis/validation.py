"""Time `lensloop validate` on a finished store, and compare some of its posteriors with those of a full refit."""

import argparse
import dataclasses
import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

from lensloop.orchestrator.campaign.history import build_round_request, read_stored_config
from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.suites.mocks import read_mocks
from lensloop.storage.reader import Store


def measure_refit_differences(store, vectors, result, count):
    """Refit the first `count` of `vectors`. Return the shifts of `result` in the refit's σ, and its width ratios."""
    request = build_round_request(store, read_stored_config(store), Step(store.manifest.rows, 0))
    shifts, ratios, names = [], [], result["parameters"]
    for vector, posterior in zip(vectors[:count], result["posteriors"], strict=False):
        task = dataclasses.replace(request.task, observed=vector)
        # As after `resume --config` with a new observation, there is no round to start from.
        refit = dataclasses.replace(request, task=task, previous_round=None).compute_result().attrs["posterior"]
        shifts.append([(posterior[name]["mean"] - refit[name]["mean"]) / refit[name]["std"] for name in names])
        ratios.append([posterior[name]["std"] / refit[name]["std"] for name in names])
    return np.array(shifts), np.array(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("mocks", help="near the observation, in a format that `validate` reads")
    parser.add_argument("--refits", type=int, default=8)
    options = parser.parse_args()
    command = [
        Path(sys.executable).with_name("lensloop"),
        "validate",
        options.store,
        "--mocks",
        options.mocks,
        "--json",
    ]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    usage, store = resource.getrusage(resource.RUSAGE_CHILDREN), Store(options.store)
    print(f"{result['count']} mocks, {len(result['outside'])} outside: {usage.ru_utime + usage.ru_stime:.1f} CPU s")
    if options.refits:
        vectors = read_mocks(options.mocks, read_stored_config(store), store.manifest.table_columns).vectors
        shifts, ratios = measure_refit_differences(store, vectors, result, options.refits)
        print(f"Largest shift of each mock, in σ: {abs(shifts).max(1).round(2).tolist()}")
        print(f"RMS shift {np.sqrt(np.mean(shifts**2)):.3f}σ; width ratios {ratios.min():.2f} to {ratios.max():.2f}")


if __name__ == "__main__":
    main()
