"""Run sbi on one case of a lensing problem, and print its score and CPU time as JSON.

    PYTHON_WITH_SBI peer.py PROBLEM METHOD SIMULATIONS CASE [CASE ...]

sbi has its default networks and four rounds, and is handed the coordinates (√Ωm, S8), in which the prior is a box.
"""

import contextlib
import json
import sys
import tempfile
import time
import warnings

import numpy as np
import torch
from problem import OMEGA_M, S_8, load_problem
from sbi import inference, utils
from scores import score_posterior

BOX = np.array([np.sqrt(OMEGA_M), S_8]).T


def to_theta(points):
    root, s_8 = points.double().numpy().T
    return np.column_stack([root**2, s_8 * 0.3**0.5 / root])


def run_sbi(problem, observed, method, simulations, case):
    torch.manual_seed(case)
    prior = utils.BoxUniform(*torch.tensor(BOX, dtype=torch.float32))
    learner = {"snpe": inference.NPE, "snle": inference.NLE}[method](prior)
    # Band powers are near 1e-9, below the floor of sbi's standardisation.
    to_scaled_tensor = lambda data: torch.tensor(1e9 * np.array(data), dtype=torch.float32)  # noqa: E731
    seeds = iter(np.random.SeedSequence(case).spawn(simulations))
    posterior, points = prior, prior.sample((simulations // 4,))
    for size in [simulations // 4] * 3 + [40_000]:
        data = [problem.simulate(dict(zip(problem.names, row, strict=True)), next(seeds)) for row in to_theta(points)]
        learner.append_simulations(
            points, to_scaled_tensor(data), **({"proposal": posterior} if method == "snpe" else {})
        )
        posterior = learner.build_posterior(learner.train()).set_default_x(to_scaled_tensor(observed))
        # With two parameters, reweighting a dense design is as good as sbi's MCMC, and spares it that time.
        design = torch.quasirandom.SobolEngine(2, scramble=True).draw(2**17) * (prior.high - prior.low) + prior.low
        with torch.no_grad():
            points = design[torch.multinomial(posterior.potential(design).flatten().softmax(0), size, True)]
    return to_theta(points)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    name, method, simulations, *cases = sys.argv[1:]
    problem = load_problem(name)
    for case in map(int, cases):
        observed, start = problem.observation(case)[1], time.process_time()
        # sbi writes its training logs into the working directory.
        with tempfile.TemporaryDirectory() as logs, contextlib.chdir(logs), contextlib.redirect_stdout(sys.stderr):
            samples = run_sbi(problem, observed, method, int(simulations), case)
        row = {"problem": name.rpartition(":")[2], "method": f"sbi {method}", "simulations": int(simulations)}
        row |= {"case": case, "cpu": time.process_time() - start}
        print(json.dumps(row | score_posterior(problem, observed, samples)), flush=True)
