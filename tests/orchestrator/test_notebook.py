"""The manual's notebook, and resuming a run whose simulator is a function object."""

import json
import sys

import numpy as np
import pytest

import lensloop
from tests.support import cases, doc_examples


def test_notebook_goes_from_lambda_to_corner_plot(tmp_path):
    source = doc_examples.read_code_blocks("notebooks.md", "python")[0]
    assert len(source.splitlines()) <= 15
    # A notebook displays the value of its last line.
    *statements, last_line = source.splitlines()
    script = "\n".join([*statements, f"open('corner.png', 'wb').write({last_line}._repr_png_())"])
    cases.Shell(cwd=tmp_path).execute(sys.executable, "-c", script)
    assert (tmp_path / "corner.png").read_bytes().startswith(b"\x89PNG")
    posterior = lensloop.open(tmp_path / "run.zarr").posterior
    assert abs(posterior.mean["s_8"] - 0.8) < 3 * posterior.std["s_8"] < 0.06


def test_resume_needs_the_same_function(tmp_path, monkeypatch, address):
    def make_config(noise_std, budget):
        return {
            "parameters": {"a": {"uniform": [0, 1]}, "twice": {"derived": "2 * a"}},
            "simulator": {"python": lambda p, seed: np.random.default_rng(seed).normal(p["twice"], noise_std, 2)},
            "observation": {"vector": np.ones(2)},
            "budget": {"simulations": budget},
        }

    monkeypatch.chdir(tmp_path)
    options = {"address": address, "workers": 1, "progress": False}
    lensloop.propose("run.zarr", "batch.txt", config=make_config(0.01, 16))
    with pytest.raises(lensloop.BAD_INPUT, match=r"lensloop.resume\(store, config=config\)"):
        lensloop.resume("run.zarr", **options)
    run = lensloop.resume("run.zarr", config=make_config(0.01, 16), **options)
    rows = run.simulations
    np.testing.assert_allclose(rows.summary[:, 0, 0], 2 * rows.theta[:, 0], atol=0.05)
    with pytest.raises(lensloop.BAD_INPUT, match=r"simulator.python changed from '<function lambda"):
        lensloop.resume("run.zarr", config=make_config(0.02, 24), **options)
    assert "<function lambda " in json.dumps(run.config)
