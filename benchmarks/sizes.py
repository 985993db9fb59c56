"""CPU time and peak memory of each API call and command, with one size ten times as large as usual.

    python -m benchmarks.sizes [CASE ...] [--calls NAME ...] [--directory DIRECTORY]

Each API call runs in a fork of a process that has imported lensloop, so its time has few imports; `commands` has all.
Memory is the peak resident size of the largest process. A DIRECTORY keeps the inputs, to repeat single calls.
"""

import argparse
import contextlib
import importlib
import logging
import os
import resource
import subprocess
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import lensloop
from benchmarks.usage import become_subreaper, build_lensloop_command

PRELOADED_MODULES = ("xarray", "getdist", "matplotlib.figure", "scipy.stats", "pandas", "camb", "pyccl")
LIMIT_BYTES, LIMIT_CPU_SECONDS = 2 * 10**9, 20
STORE = "run.zarr"
FIDUCIAL = {"omega_m": 0.3, "sigma_8": 0.8}
LENSING_CONFIG = """
[parameters]
omega_m = {{ uniform = [0.1, 0.8] }}
sigma_8 = {{ uniform = [0.2, 1.9] }}
[simulator]
model = "lognormal"
{simulator}
[budget]
simulations = {budget}
[survey]
smail = {{ z0 = 0.5 }}
{survey}
[observation]
{observation}
"""
MOCK_NOISE = "galaxies_per_arcmin2 = 10\nshape_noise = 0.27\n"


def measure_call(function):
    """Call `function` in a fork. Return its exit status, and the CPU seconds and peak MB of it and its descendants."""
    if not (pid := os.fork()):
        exit_status = 0
        try:
            become_subreaper()
            function()
        except Exception:
            traceback.print_exc()
            exit_status = 1
        psutil.wait_procs(psutil.Process().children(), timeout=10)
        os._exit(exit_status)
    _, status, usage = os.wait4(pid, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def write_suite(parameter_count=2, feature_count=100, simulation_count=500, draw_count=1, mock_count=50):
    """Write a suite of a linear model, its config, mocks and a chain. With several draws, one parameter is fast."""
    rng, names = np.random.default_rng(0), [f"p{index}" for index in range(parameter_count)]
    slopes = rng.standard_normal((parameter_count, feature_count)) * 10 / np.sqrt(feature_count)
    theta = np.repeat(rng.uniform(-1, 1, (simulation_count, 1, parameter_count)), draw_count, axis=1)
    theta[..., -1] = rng.uniform(-1, 1, theta.shape[:2])
    columns = dict(zip(names, theta[:, 0].T, strict=True)) | ({names[-1]: theta[..., -1]} if draw_count > 1 else {})
    np.savez("suite.npz", summary=rng.normal(theta @ slopes), seed=np.arange(simulation_count), **columns)
    truths = rng.uniform(-0.2, 0.2, (mock_count, parameter_count))
    np.savez("mocks.npz", summary=rng.normal(truths @ slopes), **dict(zip(names, truths.T, strict=True)))
    np.savetxt("observed.txt", rng.standard_normal(feature_count))
    np.savetxt("chain.txt", rng.normal(0.1, 0.1, (5000, 2)), header="p0 p1")
    priors = [f"{name} = {{ uniform = [-1, 1], fast = {str(np.ndim(columns[name]) > 1).lower()} }}" for name in names]
    tables = ["[parameters]", *priors, '[observation]\nvector = "observed.txt"\n[budget]\nsimulations = 0']
    Path("run.toml").write_text("\n".join(tables))
    Path("batches.toml").write_text("\n".join(tables).replace("simulations = 0", f"simulations = {simulation_count}"))


def build_store(round_count):
    from tests.support.store_builder import StoreBuilder

    with StoreBuilder(Path(STORE).absolute(), budget=50 * round_count) as builder:
        builder.run_batches([50] * round_count).add_round(0)


def write_lensing_config(survey, simulator="", observation="mock = { omega_m = 0.3, sigma_8 = 0.8 }", budget=128):
    text = LENSING_CONFIG.format(survey=survey, simulator=simulator, observation=observation, budget=budget)
    Path("run.toml").write_text(text)


def write_patch_config(side, **options):
    write_lensing_config(f"{MOCK_NOISE}pixels = {side}\npixel_arcmin = 1.5", **options)


def write_sphere_config(shell_count=20, nside=256):
    write_lensing_config(f"{MOCK_NOISE}nside = {nside}", f"shells = {shell_count}")


def write_catalogue_config(galaxy_count):
    from benchmarks.surveys.gridding import write_catalogue

    write_catalogue(Path("galaxies.fits"), galaxy_count, "tiles")
    write_lensing_config("nside = 128", observation='catalogue = "galaxies.fits"')


def write_chains(sample_count):
    rng = np.random.default_rng(0)
    for name, centre, width in (("first", 0, 1), ("second", 1.5, 1), ("prior", 0, 10)):
        np.savetxt(f"{name}.txt", rng.normal(centre, width, (sample_count, 4)), fmt="%.6g", header="a b c d")


def evaluate_likelihood():
    likelihood = lensloop.open(STORE).likelihood
    likelihood.log_prob(np.random.default_rng(0).normal(0, 0.1, (10_000, len(likelihood.names))))


def run_command(command):
    subprocess.run(build_lensloop_command(*command.split()), check=True, stdout=subprocess.DEVNULL)


def require_refusal(write_input, *command):
    """Run `command` on the input that `write_input` writes, under the caps. Raise unless it exits with status 2."""
    write_input()
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_BYTES, LIMIT_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (LIMIT_CPU_SECONDS, LIMIT_CPU_SECONDS))
    result = subprocess.run(build_lensloop_command(*command or ("run", "run.toml", "--store", STORE)))
    if result.returncode != 2 or Path(STORE).exists():
        raise RuntimeError(f"exit status {result.returncode}; expected 2, and no store")


def write_sparse_vector(length):
    write_suite()
    np.lib.format.open_memmap("observed.npy", "w+", shape=(length,))
    Path("run.toml").write_text(Path("run.toml").read_text().replace("observed.txt", "observed.npy"))


READ_CALLS = {
    "status": lambda: lensloop.status(STORE),
    "check": lambda: lensloop.check(STORE),
    "Run.simulations": lambda: lensloop.open(STORE).simulations.load(),
    "Run.round": lambda: lensloop.open(STORE).round().load(),
    "Posterior.to_getdist": lambda: lensloop.open(STORE).posterior.to_getdist(),
    "Posterior.to_arviz": lambda: lensloop.open(STORE).posterior.to_arviz(),
    "Run.plot": lambda: lensloop.open(STORE).plot("corner.png"),
    "report": lambda: lensloop.report(STORE, "report.html"),
}
SUITE_CALLS = {
    "propose": lambda: lensloop.propose("batches.zarr", "batch.txt", config="batches.toml"),
    "import_simulations": lambda: lensloop.import_simulations(STORE, "suite.npz", config="run.toml"),
    "import_simulations, again": lambda: lensloop.import_simulations(STORE, "suite.npz"),
    "resume": lambda: lensloop.resume(STORE, progress=False),
    **READ_CALLS,
    "export": lambda: lensloop.export(STORE, "exported"),
    "Likelihood.log_prob": evaluate_likelihood,
    "constraints": lambda: lensloop.constraints(STORE),
    "components": lambda: lensloop.components(STORE),
    "combine": lambda: lensloop.combine(STORE, "chain.txt"),
    "analyse": lambda: lensloop.analyse(STORE, "fixed", parameters={"p0": 0}),
    "compare": lambda: lensloop.compare(STORE, "fixed"),
    "validate": lambda: lensloop.validate(STORE, "mocks.npz"),
    "validate, held out": lambda: lensloop.validate(STORE),
}
MAP_CALLS = {
    "simulate": lambda: lensloop.simulate("run.toml", FIDUCIAL, 1),
    "inspect": lambda: lensloop.inspect("run.toml"),
}
CHAIN_CALLS = {
    "read_samples": lambda: lensloop.read_samples("first.txt"),
    "tension": lambda: lensloop.tension("first.txt", "second.txt"),
    "components": lambda: lensloop.components("first.txt", prior="prior.txt"),
}
COMMANDS = (
    "--help",
    "init starter",
    "simulate starter/run.toml --at omega_m=0.3 --at sigma_8=0.8 --seed 1 --out one.npz",
    "propose batches.zarr --out batch.txt --config batches.toml",
    f"import {STORE} suite.npz --config run.toml",
    *(f"{name} {STORE}" for name in ("resume", "status", "check", "constraints", "components")),
    f"export {STORE} --chain exported",
    f"report {STORE} --out report.html",
    f"combine {STORE} chain.txt",
    f"tension {STORE} chain.txt",
    f"analyse {STORE} fixed --parameters p0=0",
    f"compare {STORE} fixed",
    f"validate {STORE} --mocks mocks.npz",
)
IMPORT_COMMAND = ("import", STORE, "suite.npz", "--config", "run.toml")
REFUSALS = {
    "31 parameters": (partial(write_suite, parameter_count=31), *IMPORT_COMMAND),
    "5,001 features": (partial(write_suite, feature_count=5001, simulation_count=20), *IMPORT_COMMAND),
    "a vector of 6 GB": (partial(write_sparse_vector, 750_000_000), *IMPORT_COMMAND),
    "1,000,001 simulations": (partial(write_patch_config, 64, budget=1_000_001),),
    "4,097 fast draws": (partial(write_patch_config, 64, simulator="fast_draws = 4097"),),
    "10,001 realisations": (partial(write_patch_config, 64, simulator="realisations = 10001"),),
    "100,000² pixels": (partial(write_patch_config, 100_000),),
    "nside 16,384": (partial(write_sphere_config, nside=16_384),),
    "100,000 shells": (partial(write_sphere_config, 100_000),),
}
CASES = {
    "commands": (write_suite, {command.split()[0]: partial(run_command, command) for command in COMMANDS}),
    "usual": (write_suite, SUITE_CALLS),
    "parameters-20": (partial(write_suite, parameter_count=20), SUITE_CALLS),
    "features-1000": (partial(write_suite, feature_count=1000), SUITE_CALLS),
    "simulations-5000": (partial(write_suite, simulation_count=5000), SUITE_CALLS),
    **{f"draws-{n}": (partial(write_suite, simulation_count=64, draw_count=n), SUITE_CALLS) for n in (32, 320)},
    "mocks-500": (
        partial(write_suite, mock_count=500),
        {name: SUITE_CALLS[name] for name in ("import_simulations", "resume", "validate")},
    ),
    **{f"rounds-{n}": (partial(build_store, n), READ_CALLS) for n in (10, 100)},
    **{f"pixels-{n}": (partial(write_patch_config, n), MAP_CALLS) for n in (256, 810)},
    **{f"shells-{n}": (partial(write_sphere_config, n), MAP_CALLS) for n in (20, 200)},
    **{
        f"galaxies-{n}": (partial(write_catalogue_config, n), {"inspect": MAP_CALLS["inspect"]}) for n in (10**6, 10**7)
    },
    **{f"samples-{n}": (partial(write_chains, n), CHAIN_CALLS) for n in (50_000, 500_000)},
    "limits": (lambda: None, {name: partial(require_refusal, *case) for name, case in REFUSALS.items()}),
}


def measure_case(name, directory, call_names):
    """Print the cost of each call of the case `name`, or only of `call_names`. Write its inputs in `directory` once."""
    write_inputs, calls = CASES[name]
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(directory):
        if is_new:
            measure_call(write_inputs)
        for call_name, call in calls.items():
            if not call_names or call_name in call_names:
                status, seconds, megabytes = measure_call(call)
                print(
                    f"{name}: {call_name}: {seconds:.2f} CPU s, {megabytes:.0f} MB{', FAILED' * bool(status)}",
                    flush=True,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--calls", nargs="+")
    parser.add_argument("--directory", type=Path)
    arguments = parser.parse_args()
    # The only other thread is that of PyArrow's allocator, jemalloc, which has handlers for fork.
    warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
    logging.getLogger("lensloop").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary_directory:
        # A child's peak starts at its parent's size, so commands go before the imports.
        for name in sorted(arguments.cases or CASES, key=lambda name: name not in ("commands", "limits")):
            if name not in ("commands", "limits"):
                for module in PRELOADED_MODULES:
                    importlib.import_module(module)
                for attribute in dir(lensloop):
                    getattr(lensloop, attribute)
            measure_case(name, Path(arguments.directory or temporary_directory, name).absolute(), arguments.calls)


if __name__ == "__main__":
    main()
