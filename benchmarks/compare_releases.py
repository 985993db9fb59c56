"""Check that two installations give bit-identical runs: `python -m benchmarks.compare_releases OLD NEW`.

OLD and NEW are `lensloop` executables. Each runs a seeded Python, command and built-in simulator with the real learner.
The exit status is 1 if a simulation, an observation, an array of a round or a posterior differs.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from lensloop.storage.reader import Store

SIMULATOR = """\
import sys
import numpy as np

def simulate(params, seed):
    mean = params["sigma_8"] ** 2 * np.geomspace(0.5, 2, 6) ** params["omega_m"]
    return mean * (1 + 0.05 * np.random.default_rng(seed).standard_normal(6))

if __name__ == "__main__":
    omega_m, sigma_8, seed, output = sys.argv[1:]
    np.savetxt(output, simulate({"omega_m": float(omega_m), "sigma_8": float(sigma_8)}, int(seed)))
"""
CONFIG = """\
seed = 1
[parameters]
omega_m = { uniform = [0.2, 0.5] }
sigma_8 = { uniform = [0.6, 1.0] }
[observation]
mock = { omega_m = 0.3, sigma_8 = 0.8 }
[budget]
simulations = 18
[simulator]
"""
SIMULATOR_TABLES = {
    "python": 'python = "simulator.py:simulate"',
    "command": f'command = ["{sys.executable}", "simulator.py", '
    '"{omega_m}", "{sigma_8}", "{seed}", "{output}"]',
    "built-in": 'model = "lognormal"\n[survey]\nredshifts = "nz.txt"\ngalaxies_per_arcmin2 = 10\nshape_noise = 0.26\n'
    "pixel_arcmin = 4\npixels = 32",
}


def run_case(executable, directory, simulator_table):
    """Run `executable` in the new `directory` with the given `simulator_table`, and return the results by name."""
    directory.mkdir()
    (directory / "simulator.py").write_text(SIMULATOR)
    redshifts = np.linspace(0.05, 2, 40)
    np.savetxt(directory / "nz.txt", np.c_[redshifts, redshifts**2 * np.exp(-((redshifts / 0.5) ** 1.5))], header="z n")
    (directory / "run.toml").write_text(f"{CONFIG}{simulator_table}\n")
    command = [executable, "run", "run.toml", "--store", "run.zarr", "--workers", "1"]
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    store = Store(directory / "run.zarr")
    results = {name: store.column(name) for name in ("theta", "seed", "status", "round")}
    results |= {"summary": store.summaries()[0], "observed": store.record("configs/0")[0]["observed"][1]}
    for index in range(len(store.manifest.rounds)):
        arrays, attrs = store.record(f"rounds/{index}")
        results |= {f"rounds/{index}/{name}": values for name, (_, values) in arrays.items()}
        results[f"rounds/{index}/attrs"] = np.array(repr([attrs.get("posterior"), attrs.get("check")]))
    return {name: (values.dtype, values.shape, values.tobytes()) for name, values in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executables", nargs=2, type=lambda path: Path(path).absolute())
    executables, has_differences = parser.parse_args().executables, False
    with tempfile.TemporaryDirectory() as directory:
        for kind, table in SIMULATOR_TABLES.items():
            old, new = (
                run_case(executable, Path(directory, f"{kind}-{index}"), table)
                for index, executable in enumerate(executables)
            )
            different = [name for name in old if old[name] != new.get(name)]
            has_differences |= bool(different)
            print(f"{kind}: {len(old) - len(different)} of {len(old)} arrays are identical", flush=True)
            for label, names in (("different or missing", different), ("only in NEW", sorted(new.keys() - old.keys()))):
                if names:
                    print(f"  {label}: {', '.join(names)}", flush=True)
    sys.exit(has_differences)


if __name__ == "__main__":
    main()
