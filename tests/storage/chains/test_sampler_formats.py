"""The files of anesthetic, PolyChord, MultiNest and emcee."""

import emcee
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lensloop
from lensloop.storage.chains.weights import compute_nested_weights
from tests.support.inputs import chains
from tests.support.inputs.chains import NAMES, matches_posterior, read_error

LIVE_COUNT = 200


def sample_with_births():
    points, log_likelihood, _ = chains.sample_nested(live_count=LIVE_COUNT)
    return np.c_[points, log_likelihood, np.r_[np.full(LIVE_COUNT, -1e30), log_likelihood[:-LIVE_COUNT]]]


def write_nested_files(directory, layout):
    rows = sample_with_births()
    dead, live = rows[:-LIVE_COUNT], rows[-LIVE_COUNT:][::-1]

    def append_ones(array, count):
        return np.c_[array, np.ones((len(array), count))]

    resampled = np.random.default_rng(0).choice(rows, 2000, p=compute_nested_weights(*rows[:, -2:].T))
    files = {
        "polychord": {"_dead-birth.txt": rows, "_phys_live-birth.txt": live},
        "polychord_equal": {"_equal_weights.txt": np.c_[np.ones(2000), -2 * resampled[:, 3], resampled[:, :3]]},
        "multinest": {"dead-birth.txt": append_ones(dead, 2), "phys_live-birth.txt": append_ones(live, 1)},
        "multinest_old": {"ev.dat": append_ones(dead[:, :4], 2), "phys_live.points": append_ones(live[:, :4], 1)},
        "multinest_equal": {"post_equal_weights.dat": resampled[:, :4]},
    }[layout]
    for suffix, array in files.items():
        np.savetxt(directory / f"run{suffix}", array)
    (directory / "run.paramnames").write_text("\n".join(NAMES))
    return directory / f"run{next(iter(files))}"


@pytest.mark.parametrize("layout", ["polychord", "polychord_equal", "multinest", "multinest_old", "multinest_equal"])
def test_nested_files_are_read_by_file_root_or_directory(layout, tmp_path):
    for source in (write_nested_files(tmp_path, layout), tmp_path / "run", tmp_path):
        assert matches_posterior(lensloop.read_samples(source, NAMES))


@pytest.mark.parametrize("stem", ["run_dead-birth", "renamed"])
def test_dead_points_are_not_read_in_getdist_layout(stem, tmp_path):
    np.savetxt(path := tmp_path / f"{stem}.txt", sample_with_births())
    assert "PolyChord" in read_error(path)
    path.with_suffix(".paramnames").write_text("\n".join(NAMES))
    assert matches_posterior(lensloop.read_samples(path, NAMES))


def test_incomplete_nested_run_is_refused(tmp_path):
    path = write_nested_files(tmp_path, "multinest")
    (tmp_path / "runphys_live-birth.txt").unlink()
    assert "runphys_live-birth.txt" in read_error(path)
    np.savetxt(path := tmp_path / "run_dead-birth.txt", sample_with_births()[:1000])
    assert "has not finished" in read_error(path)


@settings(derandomize=True, max_examples=10, deadline=None, database=None)
@given(st.integers(0, 2**32), st.floats(-1e4, 1e4))
def test_nested_weights_are_invariant_to_row_order_and_normalisation(seed, offset):
    contours = sample_with_births()[:, -2:]
    order = np.random.default_rng(seed).permutation(len(contours))
    expected = compute_nested_weights(*contours.T)[order]
    assert compute_nested_weights(*(contours[order] + offset).T) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("has_weights", [True, False])
def test_anesthetic_csv_is_read(has_labels, has_weights, tmp_path):
    rows = sample_with_births()
    weights = compute_nested_weights(*rows[:, -2:].T)
    rows[:LIVE_COUNT, -1] = np.nan
    frame = pd.DataFrame(rows, columns=[*NAMES, "logL", "logL_birth"])
    if has_weights:
        frame.index = pd.MultiIndex.from_arrays([frame.index, weights], names=[None, "weights"])
    if has_labels:
        labels = [f"${name}$" for name in frame.columns]
        frame.columns = pd.MultiIndex.from_arrays([frame.columns, labels], names=[None, "labels"])
    frame.to_csv(tmp_path / "run.csv")
    assert matches_posterior(result := lensloop.read_samples(tmp_path / "run.csv"))
    assert result.names == NAMES


def test_resampled_points_are_not_weighted_again(tmp_path):
    rows = sample_with_births()
    weights = compute_nested_weights(*rows[:, -2:].T)
    rows = rows[np.random.default_rng(0).random(len(rows)) < weights / weights.max()]
    np.savetxt(path := tmp_path / "run.txt", rows, header=" ".join([*NAMES, "logL", "logL_birth"]))
    assert lensloop.read_samples(path, NAMES).weights.tolist() == [1] * len(rows)


def test_emcee_backend_needs_names_and_ignores_unwritten_steps(tmp_path):
    backend = emcee.backends.HDFBackend(path := tmp_path / "run.h5", name="lensing")
    backend.reset(12, 3)
    backend.grow(900, None)
    walkers = [chains.sample_markov(600, seed, offset=8) for seed in range(12)]
    with backend.open("a") as file:
        group = file["lensing"]
        group["chain"][:600], group["log_prob"][:600] = (np.stack(part, 1) for part in zip(*walkers, strict=True))
        group.attrs["iteration"] = 600
    assert "emcee backend" in (message := read_error(path))
    assert "run.paramnames" in message
    (tmp_path / "run.paramnames").write_text("\n".join(NAMES))
    assert matches_posterior(result := lensloop.read_samples(tmp_path / "run", NAMES))
    assert result.report["burn_in"].startswith("burn-in removed")
    h5py.File(path, "w").close()
    assert "0 emcee backends" in read_error(path)
