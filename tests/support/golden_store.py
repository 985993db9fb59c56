"""Write the current format's reference store to tests/storage/formats/: `python -m tests.support.golden_store`.

Run it once, when a format is first released. Later releases must open the archive unchanged.
"""

import json
import tarfile

import numpy as np

import lensloop
from lensloop.storage.layout import FORMAT
from tests.support import cases, hosts

DIRECTORY = cases.ROOT / "tests" / "storage" / "formats"
POINTS = np.array([[0.3, 0.8, 0.0], [0.25, 0.9, 0.01], [0.5, 0.6, -0.01]])
"""(omega_m, sigma_8, m). The store of format 1 has no m."""
SUMMARY = """\
import numpy as np

def summarise(maps, params, seed):
    return (1 + params["m"]) * maps["map"] + 0.02 * np.random.default_rng(seed).standard_normal(12)
"""


def read_reference_values(store):
    """Return the values that every later release must read from `store`."""
    run = lensloop.open(store)
    rows, members = run.simulations, run.posterior.attrs["members"]
    count = rows.realisations.values[-1]
    log_evidence = -np.logaddexp.reduce([np.log(member["weight"]) - member["log_evidence"] for member in members])
    return {
        "status": {key: run.status()[key] for key in ("state", "round", "posterior")},
        "rows": {name: rows[name].values.tolist() for name in ("status", "seed", "origin", "message", "theta")},
        "summary": rows.summary.values[-1, :count].tolist(),
        **({"fast": rows.fast.values[-1, :count].tolist()} if "fast" in rows else {}),
        "map": run.maps(rows.sizes["simulation"] - 1)["map"].tolist(),
        "coverage": run.check()["coverage"]["p_value"],
        "log_likelihood": (run.likelihood.log_prob(POINTS[:, : rows.sizes["parameter"]]) - log_evidence).tolist(),
    }


def main():
    with hosts.make_short_directory() as directory:
        config, store = lensloop.init(directory), directory / "run.zarr"
        cases.replace_text(config, "simulations = 256", "simulations = 18")
        cases.replace_text(config, "[simulator]", '[simulator]\nsummarise = "summary.py:summarise"\nkeep_maps = true')
        cases.replace_text(config, "keep_maps = true", "keep_maps = true\nfast_draws = 2")
        cases.replace_text(config, "noise = 0.1", "m = { normal = [0.0, 0.01], fast = true }\nnoise = 0.1")
        (directory / "summary.py").write_text(SUMMARY)
        points = [{"omega_m": 0.3, "sigma_8": sigma_8, "m": 0.0} for sigma_8 in (0.7, 0.9)]
        summary = [lensloop.simulate(config, points[0], 1)["summary"][0], np.full(12, np.nan)]
        np.savez(directory / "suite.npz", summary=summary, **{name: [p[name] for p in points] for name in points[0]})
        lensloop.import_simulations(store, directory / "suite.npz", config=config)
        lensloop.resume(store, workers=1, simulations=20)
        (directory / "facts.json").write_text(json.dumps(read_reference_values(store)))
        with tarfile.open(DIRECTORY / f"{FORMAT}.tar.xz", "w:xz") as archive:
            for name in ("run.zarr", "facts.json", "run.toml", "simulator.py", "summary.py"):
                archive.add(directory / name, name)


if __name__ == "__main__":
    main()
