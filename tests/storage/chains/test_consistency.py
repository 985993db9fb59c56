"""A chain's footer, files, walkers and rows are compared with each other."""

import csv

import numpy as np
import pytest

import lensloop
from tests.support.inputs import chains
from tests.support.inputs.chains import MEAN, NAMES, STD, matches_posterior, read_error


@pytest.mark.parametrize("sample_count", [900, 3500])
def test_stale_footer_does_not_drop_rows_of_single_run(sample_count, tmp_path):
    points, log_likelihood, log_weights = chains.sample_nested()
    outputs = [("like", log_likelihood), ("weight", np.exp(log_weights))]
    path = chains.write_cosmosis(tmp_path, "polychord", points, outputs, footer=f"nsample={sample_count}")
    assert matches_posterior(result := lensloop.read_samples(path, NAMES))
    assert f"nsample={sample_count}" in result.warnings[0]


@pytest.mark.parametrize("sample_count", [2000, 4400, 9000])
def test_wrong_footer_after_several_dumps_is_refused(sample_count, tmp_path):
    path = chains.write_multinest(tmp_path)
    path.write_text(path.read_text().replace("nsample=4000", f"nsample={sample_count}"))
    assert f"nsample={sample_count}" in read_error(path)


@pytest.mark.parametrize("file_count", [2, 4])
@pytest.mark.parametrize(("shift", "scale"), [(1.5, 1), (0, 0.05), (0, 2), (0, 1)])
def test_discrepant_file_is_named(file_count, shift, scale, tmp_path):
    for number in range(1, file_count + 1):
        points, log_posterior = chains.sample_markov(2000, number)
        points = MEAN + shift * STD + scale * (points - MEAN) if number == 2 else points
        np.savetxt(tmp_path / f"run_{number}.txt", np.c_[np.ones(2000), -log_posterior, points], "%.7g")
    (tmp_path / "run.paramnames").write_text("\n".join(NAMES))
    if (shift, scale) == (0, 1):
        assert matches_posterior(lensloop.read_samples(tmp_path / "run", NAMES))
    else:
        assert read_error(tmp_path / "run").startswith(str(tmp_path / "run_2.txt"))


def test_discrepant_chain_in_one_table_is_named(tmp_path):
    rows = [
        np.c_[np.full(800, index), chains.sample_markov(800, index)[0] + 3 * STD * (index == 1)] for index in range(3)
    ]
    np.savetxt(path := tmp_path / "run.txt", np.concatenate(rows), header=" ".join(["chain", *NAMES]))
    assert "(chain 1)" in read_error(path)


def test_stuck_walker_is_dropped(tmp_path):
    path = chains.write_emcee(tmp_path)
    rows = np.loadtxt(path)
    rows[5::16, :3] += 9 * STD[[0, 2, 1]]
    rows[5::16, -1] -= 120
    chains.write_cosmosis(tmp_path, "emcee", rows[:, [0, 2, 1]], [("post", rows[:, -1])], "\nwalkers=16")
    assert matches_posterior(result := lensloop.read_samples(path, NAMES))
    assert "stuck walkers 5 of 16" in result.warnings[0]


def write_with_rows(directory, extra_rows):
    points, log_likelihood, log_weights = chains.sample_nested()
    rows = np.c_[np.exp(log_weights - log_weights.max()), -log_likelihood, points]
    np.savetxt(directory / "run.txt", np.insert(rows, 1500, extra_rows, axis=0))
    (directory / "run.paramnames").write_text("\n".join(NAMES))
    return directory / "run"


def test_all_zero_row_is_dropped(tmp_path):
    assert matches_posterior(result := lensloop.read_samples(write_with_rows(tmp_path, [1, 0, 0, 0, 0]), NAMES))
    assert "row 1501" in result.warnings[0]


@pytest.mark.parametrize(
    "rows", [[[1, 2, 0.3, -999, 0.7]] * 12, [[1, 2, 0.6, 0.8, 0.7]], [[1, 2, 1e300, 0.8, 0.7]], [[400, 0, *MEAN]]]
)
def test_outlier_rows_are_refused(rows, tmp_path):
    assert f"run.txt: {len(rows)} outlier row" in read_error(write_with_rows(tmp_path, rows))


def test_duplicate_file_counts_once(tmp_path):
    root = chains.write_getdist(tmp_path)
    expected = lensloop.read_samples(root, NAMES).report
    (tmp_path / "run_3.txt").symlink_to(tmp_path / "run_1.txt")
    (tmp_path / "run_4.txt").write_text("".join((tmp_path / "run_2.txt").read_text().splitlines(keepends=True)[:700]))
    result = lensloop.read_samples(root, NAMES)
    assert result.report == expected
    assert len(result.warnings) == 2


def test_file_concatenated_twice_is_refused(tmp_path):
    root, path = chains.write_getdist(tmp_path), tmp_path / "run_1.txt"
    path.write_text(path.read_text() * 2)
    assert "again from row 2001" in read_error(root)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_cosmosis_file_with_quoted_comments_is_read(delimiter, quoting, tmp_path):
    path = chains.write_multinest(tmp_path)
    expected = lensloop.read_samples(path, NAMES)
    rows = [line.split("\t") for line in path.read_text().splitlines()]
    rows[2:2] = [['## modules = "camb", halofit; 2'], ["## omega_m = 0.1", "0.3", "0.5"]]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([*rows, ["#complete=1, 2; 3"]])
    result = lensloop.read_samples(path, NAMES)
    assert (result.mean, result.std) == (expected.mean, expected.std)
