"""Imports store each realisation exactly once, whatever form it comes in."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lensloop
from lensloop.orchestrator.suites.precision import estimate_rounding_error, find_rounded_copies, match_vectors
from lensloop.orchestrator.suites.reader import require_source
from lensloop.storage.reader import Store
from tests.support import cases

RNG = np.random.default_rng(5)
THETA, SEEDS, VECTORS = RNG.uniform(-1, 1, (6, 2)), np.arange(6), RNG.normal(1, 0.3, (3, 6, 3))
HEADER = "a b seed x y z"


class Importer:
    """Writes sources into `directory`, and imports them into one store."""

    def __init__(self, directory):
        self.directory, self.store = directory, directory / "run.zarr"
        self.config = cases.write_case(directory, budget=0)

    def import_path(self, path):
        """Return (added, known, failed)."""
        return dataclasses.astuple(lensloop.import_simulations(self.store, path, config=self.config))[1:]

    def import_text(self, text):
        (path := self.directory / "suite.txt").write_text(text)
        return self.import_path(path)

    def import_arrays(self, summary, theta=THETA, **arrays):
        np.savez(path := self.directory / "suite.npz", a=theta[:, 0], b=theta[:, 1], summary=summary, **arrays)
        return self.import_path(path)

    def read_summaries(self):
        return Store(self.store).summaries()[0]


@pytest.fixture
def importer(tmp_path):
    return Importer(tmp_path)


def format_table(vectors, header=HEADER, number_format="%.17g", seeds=SEEDS):
    columns = dict(zip(HEADER.split(), [*THETA.T, seeds, *vectors.T], strict=True))
    rows = zip(*(columns[name] for name in header.split()), strict=True)
    return f"# {header}\n" + "".join(" ".join(number_format % value for value in row) + "\n" for row in rows)


@pytest.mark.parametrize("number_format", ["%.8g", "%.3f", "%.3e"])
def test_suite_in_another_format_is_not_duplicated(importer, number_format):
    assert importer.import_text(format_table(VECTORS[0], number_format=number_format)) == (6, 0, 0)
    assert importer.import_arrays(VECTORS[0].astype(np.float32)) == (0, 6, 0)
    assert importer.import_arrays(VECTORS[1], seed=SEEDS + 10) == (6, 0, 0)
    assert importer.import_text(format_table(VECTORS[1], "a b x y z", number_format)) == (0, 6, 0)


@pytest.mark.parametrize("header", [HEADER, "a b x y z"])
def test_gained_realisations_extend_their_simulation(importer, header):
    importer.import_text(format_table(VECTORS[0], header))
    grown = format_table(VECTORS[1], header, "%.7g") + format_table(VECTORS[0], header, "%.7g")
    assert importer.import_text(grown) == (6, 0, 0)
    assert importer.import_text(grown) == (0, 6, 0)
    np.testing.assert_allclose(importer.read_summaries(), VECTORS[:2].swapaxes(0, 1), rtol=1e-6)


def test_other_result_for_same_point_and_seed_is_rejected(importer):
    importer.import_text(format_table(VECTORS[0]))
    with pytest.raises(lensloop.BAD_INPUT, match="has another result"):
        importer.import_text(format_table(VECTORS[0] * 1.001))
    np.testing.assert_array_equal(importer.read_summaries()[:, 0], VECTORS[0])


@pytest.mark.parametrize("vectors", [VECTORS[0], np.round(VECTORS[0] * 10)], ids=["floats", "counts"])
def test_file_listed_twice_counts_once(importer, vectors):
    importer.import_text(format_table(vectors) * 2)
    np.testing.assert_array_equal(importer.read_summaries(), vectors[:, None])


def test_equal_counts_are_independent_realisations(importer):
    assert importer.import_text(f"{HEADER}\n0.5 0.25 1 2 0 1\n0.5 0.25 1 2 0 1\n0.5 0.25 1 3 0 1\n") == (1, 0, 0)
    assert importer.import_text(f"{HEADER}\n0.5 0.25 2 2 0 1\n") == (1, 0, 0)
    assert Store(importer.store).column("realisations").tolist() == [3, 1]


def test_concatenated_tables_are_realigned_and_text_columns_ignored(importer):
    parts = format_table(VECTORS[0]), format_table(VECTORS[1], "b z a seed x y")
    lines = "".join(parts).splitlines()
    importer.import_text("".join(f"# run {line[2:]}\n" if "#" in line else f"LH_7 {line}\n" for line in lines))
    np.testing.assert_array_equal(Store(importer.store).column("theta"), THETA)
    np.testing.assert_array_equal(importer.read_summaries(), VECTORS[:2].swapaxes(0, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_table(VECTORS[0], number_format="%.6e")[:-5], "appears truncated"),
        ("run a b x y z\nfirst 0 0 1 2 3\nTotal 0 0 1 2 3\n", "line 3 is labelled 'Total'"),
        ("a b x3 x2 x1\n0 0 1 2 3\n", "x3 before x2"),
        ("a,b,x,y,z\n0,0,1,,3\n1,1,1,,3\n", "column 'y' has no value"),
        ("a b x y z\nlow 0 1 2 3\nhigh 1 1 2 3\n", "column a holds 'low'"),
    ],
)
def test_invalid_table_error_names_cause(importer, text, message):
    with pytest.raises(lensloop.BAD_INPUT, match=message):
        importer.import_text(text)


def test_empty_extra_column_is_ignored(importer):
    assert importer.import_text("a,b,remark,x,y,z\n0,0,,1,2,3\n1,1,,4,5,6\n") == (2, 0, 0)


def test_other_feature_names_are_rejected(importer):
    importer.import_text(format_table(VECTORS[0]))
    with pytest.raises(lensloop.BAD_INPUT, match=r"features x, y, peaks.*earlier tables have x, y, z"):
        importer.import_text("a b x y peaks\n0 0 1 2 3\n")


def test_rare_invalid_realisations_are_dropped_and_failures_can_be_replaced(importer):
    summary = np.random.default_rng(0).normal(size=(3, 200, 3))
    valid = summary.copy()
    summary[0, 7, 1], summary[1, 20:], summary[2, :50, 0] = np.inf, np.nan, np.nan
    assert importer.import_arrays(summary, THETA[:3]) == (3, 0, 1)
    assert Store(importer.store).column("realisations").tolist() == [199, 20, 0]
    assert importer.import_arrays(valid[2:], THETA[2:3]) == (1, 0, 0)
    assert Store(importer.store).column("realisations").tolist() == [199, 20, 200]


def test_ragged_suite_is_never_padded(importer):
    rng = np.random.default_rng(0)
    theta = np.r_[rng.uniform(-1, 1, (2000, 2)), np.zeros((4000, 2))]
    summary = rng.normal(size=(len(theta), 3))
    importer.import_arrays(summary[:1], theta[:1])  # Loads the modules.
    importer.store = importer.directory / "ragged.zarr"
    tracemalloc.start()
    assert importer.import_arrays(summary, theta) == (2001, 0, 0)
    assert importer.import_path(importer.store) == (0, 2001, 0)
    thinned, counts = Store(importer.store).summaries(max_vectors=4 * 2001)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2001 * 4000 * 3 * 8 / 4
    assert counts.tolist() == [1] * 2000 + [4]
    np.testing.assert_array_equal(thinned[-1], summary[2000::1000])


def test_missing_source_is_rejected(tmp_path):
    with pytest.raises(lensloop.BAD_INPUT, match="does not exist"):
        require_source(str(tmp_path / "typo.txt"))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 999), st.sampled_from(["%.4g", "%.6e", "%.4f", "%.12f", "%.17g"]), st.sampled_from([1, 1e-9, 1e4])
)
def test_rounded_vectors_match_only_their_originals(seed, number_format, scale):
    scale = max(scale, 1) if number_format.endswith("f") else scale
    exact = np.random.default_rng(seed).normal(scale, 0.5 * scale, (30, 5))
    printed = np.char.mod(number_format, exact).astype(float)
    for stored, vectors in ((exact[:20], printed[10:]), (printed[:20], exact[10:])):
        matches = match_vectors(vectors, stored, estimate_rounding_error(stored))
        assert matches.tolist() == [*range(10, 20), *[-1] * 10]


@pytest.mark.parametrize("header", [HEADER, "a b x y z"])
@pytest.mark.parametrize("number_format", ["%.8g", "%.3f", "%.3e"])
def test_rows_at_two_precisions_in_one_table_count_once(importer, header, number_format):
    rounded = [format_table(vectors, header, number_format) for vectors in VECTORS[:2]]
    assert importer.import_text(rounded[0] + format_table(VECTORS[0], header) + rounded[1]) == (6, 0, 0)
    assert importer.read_summaries().shape == (6, 2, 3)
    np.testing.assert_array_equal(importer.read_summaries()[:, 0], VECTORS[0])


@pytest.mark.parametrize("decimals", [4, 17])
def test_dense_table_of_one_precision_has_no_rounded_copies(decimals):
    values = np.random.default_rng(0).uniform(1, 2, (20_000, 4)).round(decimals)
    assert find_rounded_copies(values[:, :1], values[:, 1:])[0].size == 0


def test_import_warns_only_if_few_seeds_are_shared(importer, caplog):
    importer.import_arrays(VECTORS[0], seed=SEEDS)
    assert "share" not in caplog.text
    importer.import_arrays(VECTORS[1], THETA / 2, seed=0 * SEEDS)
    assert "12 simulations share 6 seeds" in caplog.text
