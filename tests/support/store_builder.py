"""Build stores in any state, round by round, without a learner or Ray. Their posteriors are known Gaussians."""

import dataclasses
import json
import time

import numpy as np

from lensloop.learners.numerics import cells
from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.config_loading import load_config
from lensloop.storage.outcome import Outcome
from lensloop.storage.writer import Writer
from tests.support.stub_learner.stub_rounds import make_check

COSMOLOGY_PARAMETERS = ("omega_m", "sigma_8")
TEN_PARAMETERS = (*COSMOLOGY_PARAMETERS, "a_ia", "m1", "m2", "m3", "dz1", "dz2", "dz3", "feedback")
MARKUP_NAMES = (r"<img src=x onerror='hit=1'>", r"$\input{x} 50% a_b^{ & #1", "[bold]θ/é")
MARKUP_MESSAGE = "</script><script>hit=1</script> <a href='x'>link</a> \x1b]0;title\x07\x1b[2J [/red] {{ 7*7 }}"
MEMBER_COUNT, FEATURE_COUNT = 4, 40
POSTERIOR_MOMENTS = {"omega_m": (0.3, 0.04), "s_8": (0.8, 0.02)}
"""The posterior's mean and standard deviation. Any other parameter has 0 and 0.15, inside a prior from -1 to 1."""
_PRIORS = {"omega_m": [0.1, 0.8], "sigma_8": [0.2, 1.9]}


class StoreBuilder:
    """Writes a store as a driver would. The caller decides when rows finish and when a round is stored."""

    def __init__(self, path, names=COSMOLOGY_PARAMETERS, budget=200, workers=4, scale=1.0, location=None):
        self.names, self.workers, self.scale, self.rng = list(names), workers, scale, np.random.default_rng(0)
        self.axes = ["s_8" if name == "sigma_8" else name for name in names]
        self.centre, self.std = np.array([POSTERIOR_MOMENTS.get(axis, (0, 0.15 * scale)) for axis in self.axes]).T
        self.prior = np.array([_PRIORS.get(name, [-scale, scale]) for name in names], float)
        config_directory = path.with_name(f"{path.name}.config")
        config_directory.mkdir()
        (config_directory / "simulator.py").write_text("def simulate(params, seed): ...\n")
        quoted = [json.dumps(name, ensure_ascii=False) for name in names]
        truth = self._convert_to_parameters(self.centre[None])[0]
        lines = [
            "seed = 1\n[parameters]",
            *(f"{name} = {{ uniform = {prior} }}" for name, prior in zip(quoted, self.prior.tolist(), strict=True)),
            "s_8 = { bounds = [0.1, 2.5] }" * ("s_8" in self.axes),
            f'[simulator]\npython = "simulator.py:simulate"\n[budget]\nsimulations = {budget}\n[observation.mock]',
            *(f"{name} = {value}" for name, value in zip(quoted, truth, strict=True)),
        ]
        (config_directory / "run.toml").write_text("\n".join(lines))
        self.mean = np.geomspace(1e-8, 1e-10, FEATURE_COUNT)
        observed = self.mean * (1 + 0.1 * self.rng.standard_normal(FEATURE_COUNT))
        self.inputs = dataclasses.replace(load_config(config_directory / "run.toml"), observed=observed)
        self.writer = Writer.create(location or path, names, budget, encode_config_record(self.inputs))
        self.path, self.trials = path, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.writer.close("finished" if self.writer.manifest.finished else "interrupted")

    def add_round(self, size):
        """Store a fit of the finished rows, if any, and propose `size` rows. A `size` of 0 ends the run."""
        training_count = int(np.count_nonzero(self.writer.columns["status"]))
        arrays, attrs = self._make_fit_record(training_count, final=not size) if training_count else ({}, {})
        theta = self.rng.uniform(*self.prior.T, (size, len(self.names)))
        if training_count:
            near = self._convert_to_parameters(abs(self.centre + 2 * self.std * self.rng.standard_normal(theta.shape)))
            theta[:, :2] = near[:, :2].clip(*self.prior[:2].T)
        seeds = self.writer.manifest.rows + np.arange(size)
        self.writer.add_round(arrays, attrs, training_count, theta, seeds, finished=None if size else "budget")

    def finish_rows(self, pending_count=0, get_message=lambda row: "", seconds=0.001):
        """Finish all pending rows but the last `pending_count`, each lasting `seconds`, with the last ending now.

        A row fails if `get_message(row)` is not empty.
        """
        rows = np.flatnonzero(self.writer.columns["status"][: self.writer.manifest.rows] == 0)
        rows, now, outcomes = rows[: len(rows) - pending_count].tolist(), time.time(), []
        for row in rows:
            end, text = now - seconds * ((rows[-1] - row) // self.workers), get_message(row)
            summary = None if text else self.mean[None]
            outcomes.append(Outcome(row, summary, 1, end - seconds, end, self._format_worker_name(row), text, text))
        self.writer.commit_results(outcomes)
        self.mark_running(0)

    def mark_running(self, count):
        """Report the first `count` pending rows as running in the next heartbeat."""
        rows = np.flatnonzero(self.writer.columns["status"][: self.writer.manifest.rows] == 0)[:count].tolist()
        running = [[row, self._format_worker_name(row), time.time()] for row in rows]
        self.writer.lease.activity = {"workers": self.workers, "running": running}

    def run_batches(self, sizes, **finish_options):
        """Add a round for each of `sizes`, and finish its rows with `finish_options`."""
        for size in sizes:
            self.add_round(size)
            self.finish_rows(**finish_options)
        return self

    def _format_worker_name(self, row):
        return f"node{row % self.workers // 8:03}:{4000 + row % self.workers}"

    def _convert_to_parameters(self, points):
        points = points.copy()
        if "s_8" in self.axes:
            points[:, 1] /= np.sqrt(points[:, 0] / 0.3)
        return points

    def _make_fit_record(self, training_count, final):
        rng, count, disagreement = self.rng, len(self.names), 3 / np.sqrt(training_count)
        shifts = rng.standard_normal((MEMBER_COUNT, count))
        centres = self.centre + 0.3 * disagreement * self.std * (shifts - shifts.mean(0))
        member = rng.integers(MEMBER_COUNT, size=40_000 if final and count > 2 else 4000)
        points = centres[member] + self.std * rng.standard_normal((len(member), count))
        space = self.inputs.config.space
        samples = space.append_derived(self._convert_to_parameters(points))
        size = 192 if final else 96
        edges = self.centre[:2, None] + self.std[:2, None] * np.linspace(-5, 5, size + 1)
        mass = np.exp(
            -0.5 * np.sum(((cells.compute_cell_centres(edges) - centres[:, None, :2]) / self.std[:2]) ** 2, -1)
        )
        mass = (mass / mass.sum(1, keepdims=True)).reshape(MEMBER_COUNT, *[size] * len(edges))
        ranks, levels = rng.random((min(training_count, 128), count)), np.linspace(0, 1, 51)
        arrays = {
            "samples": samples,
            "sample_member": member,
            "grid_edges": edges,
            "grid_mass": mass.astype(np.float32),
            "grid_disagreement": mass.std(0) / mass.std(0).max(),
            "losses": 1 + np.exp(-np.arange(30) / 6) + 0.02 * rng.standard_normal((MEMBER_COUNT, 30)),
            "ranks": ranks,
            "coverage": np.array([levels, *np.mean(ranks.T[[0, -1], :, None] <= levels, 1)]),
            "prediction": np.array([self.mean, 0.1 * self.mean]),
        }
        method = {"name": "sampler" if count > 2 else "grid", "passed": True, "r_hat": 1.0, "effective_samples": 4000}
        check = make_check(space.reported[:2], training_count, disagreement) | {"method": method}
        for number in range(len(self.trials), len(self.trials) + 3):
            self.trials.append({"number": number, "params": {"width": 48, "radius": 9.0}, "value": rng.normal(0, 0.1)})
        quantiles = np.quantile(samples, [0.025, 0.16, 0.5, 0.84, 0.975], axis=0).T.tolist()
        attrs = {
            "posterior": {
                name: {"mean": column.mean(), "std": column.std(), "quantiles": values}
                for name, column, values in zip(space.reported, samples.T, quantiles, strict=True)
            },
            "method": method["name"],
            "axes": self.axes,
            "grid_axes": self.axes[:2],
            "compressor": "score",
            "members": [{"kind": kind, "weight": 1 / MEMBER_COUNT} for kind in ("mixture", "mixture", "flow", "flow")],
            "check": check,
            **{key: check[key] for key in ("disagreement", "converged", "failure_mass")},
            "trials": self.trials[-200:],
        }
        return {name: ([f"{name}_{axis}" for axis in range(a.ndim)], a) for name, a in arrays.items()}, attrs
