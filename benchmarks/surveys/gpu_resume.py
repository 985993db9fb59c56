"""Whether rounds on a GPU are bit for bit the same in one learner process, and with a new process for each round.

Each process has its own compilation cache. One problem has the map network; the other has bimodal noise, which calls
for the members' networks. With `--gpus 0` the same runs on the CPU.
"""

import argparse
import contextlib
import os
import tempfile
import time

import held_out
import numpy as np

from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Simulations, Task
from lensloop.learners.settings import LearnerSettings
from lensloop.orchestrator.execution.learner import FitRequest, GpuCheckRequest, LearnerProcess
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings
from lensloop.simulators.summaries.network_input import NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY


def make_map_problem():
    """Return a task, and the simulations and maps of two rounds."""
    scenario, model = held_out.make_square_scenario(None), ModelSettings(realisations=16)
    summaries = SummarySettings(use=["power", "cnn"], **scenario.tables)
    theta, vectors, inputs = held_out.simulate_suite(scenario, model, summaries, 49, 0, 1)
    clean, noisy = ([maps[key] for maps in inputs] for key in (NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY))
    view = LensingSimulator(scenario.survey, model, summaries).summaries.network_summary
    return Task(scenario.space, vectors[-1, 0], 0, LearnerSettings(cnn={"steps": 500})), [
        (
            Simulations(theta[:count], vectors[:count], np.full(count, 16)),
            Maps(clean[:count], noisy[:count], noisy[-1][0], view.sample_noise, view.symmetries),
        )
        for count in (32, 48)
    ]


def make_bimodal_problem():
    """Return a task with three parameters, and the simulations of two rounds."""
    rng = np.random.default_rng(0)
    theta = rng.uniform(-1, 1, (400, 3))
    vectors = theta[:, None] + 0.05 * rng.standard_normal((400, 8, 3)) + 0.2 * rng.choice([-1, 1], (400, 8, 1))
    space = ParameterSpace({name: Parameter(uniform=(-1, 1)) for name in "abc"})
    rounds = [(Simulations(theta[:count], vectors[:count], np.full(count, 8)), None) for count in (200, 400)]
    return Task(space, np.zeros(3), 0), rounds


def run_rounds(task, rounds, previous, gpu_count):
    """Run `rounds` in one new process, and return their records."""
    records = [previous]
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
        with contextlib.closing(LearnerProcess(1, gpu_count)) as learner:
            if gpu_count:
                learner.run_request(GpuCheckRequest(gpu_count))
            for simulations, maps in rounds:
                records.append(
                    learner.run_request(FitRequest(task, simulations, simulations.theta[:0], 8, records[-1], maps))
                )
    return records[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["maps", "bimodal"])
    parser.add_argument("--gpus", type=int, default=1)
    args = parser.parse_args()
    task, rounds = make_map_problem() if args.problem == "maps" else make_bimodal_problem()
    start = time.perf_counter()
    first, unbroken = run_rounds(task, rounds, None, args.gpus)
    seconds, (resumed,) = time.perf_counter() - start, run_rounds(task, rounds[1:], first, args.gpus)
    different = [name for name, (_, x) in unbroken.arrays.items() if x.tobytes() != resumed.arrays[name][1].tobytes()]
    moments = {name: (round(p["mean"], 3), round(p["std"], 3)) for name, p in unbroken.attrs["posterior"].items()}
    print(
        f"{args.problem}, gpus = {args.gpus}: two rounds in {seconds:.0f} s; {len(different)} of "
        f"{len(unbroken.arrays)} arrays differ after resuming {different}; members' weights "
        f"{[member['size'] for member in unbroken.attrs['members']]}; posterior {moments}"
    )


if __name__ == "__main__":
    main()
