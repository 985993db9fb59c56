"""Simulations and the learner on one set of GPUs."""

import math

import pytest

from lensloop.orchestrator.execution.ray_backend.capacity import count_slots, count_slots_beside_learner
from lensloop.storage.reader import Store
from tests.support import cases

NODES = [{"CPU": 8, "GPU": 4}, {"CPU": 2, "GPU": 3}, {"CPU": 16}]


@pytest.mark.parametrize(("learner_gpus", "expected"), [(0.5, 6), (1, 6), (2, 5), (4, 2), (5, math.inf)])
def test_learner_displaces_fewest_workers(learner_gpus, expected):
    required = {"CPU": 1, "GPU": 1, "memory": 0}
    assert count_slots(NODES, required) == 6
    assert count_slots_beside_learner(NODES, required, learner_gpus) == expected


def test_simulator_and_learner_alternate_when_each_needs_every_gpu(tmp_path, shell, address):
    body = "x[0] = len(os.environ['CUDA_VISIBLE_DEVICES'].split(','))"
    config = cases.write_case(tmp_path, body, 24, "gpus = 2\n[learner]\ngpus = 2")
    shell("run", config, "--store", tmp_path / "run.zarr", "--address", address, timeout=300)
    store = Store(tmp_path / "run.zarr")
    assert store.summaries()[0][:, 0, 0].tolist() == [2] * 24
    assert [store.attrs(f"rounds/{index}")["gpus"] for index in (1, 2)] == ["0,1"] * 2
