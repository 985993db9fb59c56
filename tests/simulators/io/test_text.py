import gzip
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io import text as text_module
from lensloop.simulators.io.text import TextTableReader, read_table, read_text_table, read_vector

TABLE = [[0.05, 1.5e-5], [0.15, -2.25]]


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "numbers.txt"

    def write_content(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0.05 1.5e-5\n0.15 -2.25", None),
        ("# z n\n  0.05   1.5D-5 # first\n\n0.15\t−2.25\n", ("z", "n")),
        ("\ufeffz,n\r\n0.05,1.5E-5\r\n,\r\n0.15,-2.25\r\n", ("z", "n")),
        ("Survey 2024, deep; v2\n\nz;n\n0,05;1,5e-5;\n0,15;-2,25;\n", ("z", "n")),
        ("z\tn of z\n0,05\t1,5e-5\n0,15\t-2,25\n", ("z", "n of z")),
        ("0,05 1,5e-5\n0,15 -2,25\n", None),
        ('"z", "n"\n"0,05", "1.5e-5"\n"0,15", "-2.25"\n', ("z", "n")),
        (",z,n\n0,0.05,1.5e-5\n1,0.15,-2.25\n", ("z", "n")),
        ("z 1\n--- ---\n0.05 1.5e-5\n0.15 -2.25\n", ("z", "1")),
        ("z\tn\r\n0.05\t1.5e-5\r\n0.15\t-2.25\r\n".encode("utf-16"), ("z", "n")),
        ("z n\r0.05 1.5e-5\r0.15 -2.25\r", ("z", "n")),
        ("# # z, n\n0.05\t\t1.5e-5\n0.15\t\t-2.25\n", ("z", "n")),
        ("z n\n[-] [1/sr]\n0.05 1.5e-5\n0.15 -2.25\n", ("z", "n")),
        ("# z n\n# from CAMB\n0.05 1.5e-5\n0.15 -2.25\n", ("z", "n")),
        ("sep=;\nTitle;;\n;z;n\n;0,05;1,5e-5\n;;\n;0,15;-2,25\n", ("z", "n")),
        ("| z | n |\n|---|---|\n| 0.05 | 1.5e-5 |\n| 0.15 | -2.25 |\n", ("z", "n")),
        ('"z" "n"\n"1" 0.05 1.5e-5\n"2" 0.15 -2.25\n', ("z", "n")),
        (",0,1\n0,0.05,1.5e-5\n1,0.15,-2.25\n", ("0", "1")),
        ("#   1 Z   Redshift\n#   2 N   Density [1/sr]\n0.05 0.15-004\n0.15 -2.25\n", ("Z", "N")),
        ("# z n\n0.05 1.5e-5\n# N Z\n-2.25 0.15\n", ("z", "n")),
        ("Part 1\nz,n,\n0.05,1.5e-5,\n\ufeffPart 2\nn,z,\n-2.25,0.15,\n", ("z", "n")),
    ],
)
def test_format_variants_give_identical_table(write_file, text, names):
    actual_names, table = read_table(write_file(text))
    assert (actual_names, table.tolist()) == (names, TABLE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no numbers"),
        ("z n\n0.05 O.5\n0.15 0.2\n0.25 0.1\n", "line 2: 'O.5'"),
        ("O.05 0.5\n0.15 0.2\n", "line 1: 'O.05'"),
        ("NA\n0.15\n", "line 1: 'NA'"),
        ("0.1\n#DIV/0!\n0.3\n", "line 2: '#DIV/0!'"),
        ("1,2,3\n4,,6\n7,8,9\n", "line 2: a value is missing"),
        ("1\t2\t3\n4\t\t6\n7\t8\t9\n", "line 2: a value is missing"),
        ("z,a,b\n1,2,\n4,5,\n", "line 2: a value is missing"),
        ("1 2\n3 4 5\n", "line 2 has 3 values and line 1 has 2"),
        ("1;1,234\n2;5\n", "1.234 or 1234"),
        ("1,good\n2,bad\n", "'good' is not a number"),
        (b"\x01\0\0\0", "save it as UTF-8"),
        ('"1,234",5\n', "1.234 or 1234"),
        ("0,5;1.234\n", "1.234 or 1234"),
        ("1_000 2\n3 4\n5 6\n", "line 1: '1_000'"),
        ("# a b c\n1 2 3\n# a b d\n4 5 6\n", "line 3 is a header with other column names"),
        ("# 1 A\n# 2 B\n1 2\n# 1 B\n# 2 A\n3 4\n", "line 4 is a header with other column names"),
        ("a b\n1 2\nnode 7 was lost\n3 4\n", "line 3 has 4 values"),
        ("1.00000e-03\n2.50000e-03\n3.25000", "line 3.*truncated"),
        ("1.00000e-03 2.50000e-03 3.25000e-0", "line 1.*truncated"),
        ("1 0.125000\n2 0.331200\n3 0.41", "line 3.*truncated"),
        ("1 0.8414709848078965\n2 0.90929742682568\n3 0.1411", "line 3.*truncated"),
    ],
)
def test_invalid_or_ambiguous_table_error_names_cause(write_file, text, cause):
    with pytest.raises(SimulatorError, match=rf"numbers\.txt.*{cause}"):
        read_table(write_file(text))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(allow_nan=False)),
    st.sampled_from([" ", "\t", ",", ", ", ";", " | "]),
)
def test_floats_round_trip_exactly(write_file, table, separator):
    text = "".join(separator.join(map(repr, row)) + "\n" for row in table.tolist())
    np.testing.assert_array_equal(read_table(write_file(text))[1], table, strict=True)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text('01.,;|\t\n\r "#-ez', max_size=24))
def test_arbitrary_text_returns_table_or_raises_simulator_error(write_file, text):
    try:
        names, table = read_table(write_file(text))
    except SimulatorError as error:
        assert "numbers.txt" in str(error)
    else:
        assert table.ndim == 2 and table.size
        assert names is None or len(names) == table.shape[1]


def test_read_vector_accepts_row_column_and_npy(write_file, tmp_path):
    np.save(tmp_path / "v.npy", [1.5, 2.0])
    assert read_vector(tmp_path / "v.npy").tolist() == [1.5, 2.0]
    for text in ("1.5 2", "power\n1.5\n2\n"):
        assert read_vector(write_file(text)).tolist() == [1.5, 2.0]
    for text, cause in (("1 2\n3 4", "2 rows of 2 columns"), ("1 nan", "value 2 is nan")):
        with pytest.raises(SimulatorError, match=cause):
            read_vector(write_file(text))


def test_pickled_array_is_rejected(tmp_path):
    np.save(tmp_path / "v.npy", np.array([1.0, {}], dtype=object))
    with pytest.raises(SimulatorError, match=r"v\.npy cannot be read"):
        read_vector(tmp_path / "v.npy")


@pytest.mark.parametrize("text", ["0,05\n1,5\n-2\n", "power\n0,05\n1,5\n-2", "0.05\n1.5\n-2", '"0,05"\n"1,5"\n-2\n'])
def test_single_column_accepts_decimal_commas_and_missing_line_ending(write_file, text):
    assert read_vector(write_file(text)).tolist() == [0.05, 1.5, -2]


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ";"])
def test_text_columns_and_comments_are_returned(write_file, delimiter):
    rows = "name|a|b\nLH_0|1|2.5\n\nLH_1|3|4.5\n".replace("|", delimiter)
    table = read_text_table(write_file(f"Suite 2\n#sampler=x\n{rows}#nsample=2\n"), allow_text=True)
    assert table.names == ("name", "a", "b")
    np.testing.assert_array_equal(table.values, [[np.nan, 1, 2.5], [np.nan, 3, 4.5]])
    assert table.text_columns[0].tolist() == ["LH_0", "LH_1"]
    assert table.line_numbers.tolist() == [4, 6]
    assert (table.header_lines[:2], table.footer_lines) == (["Suite 2", "#sampler=x"], ["#nsample=2"])


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_allow_empty_reads_null_cells_as_nan(write_file, delimiter):
    path = write_file("a|b|c\n1|2|\n4||6\nNA|8|9\n".replace("|", delimiter))
    expected = [[1, 2, np.nan], [4, np.nan, 6], [np.nan, 8, 9]]
    np.testing.assert_array_equal(read_text_table(path, allow_empty=True).values, expected)


@pytest.mark.parametrize(("ending", "row_count"), [("5", 2), ("5\n", 2), ("5 0.3", 2), ("5 1e-", 2), ("5 0.375", 3)])
def test_drop_truncated_removes_incomplete_last_row(write_file, ending, row_count):
    table = read_text_table(write_file(f"1 0.125\n2 0.625\n{ending}"), drop_truncated=True)
    assert (len(table.values), table.truncated) == (row_count, row_count == 2)


def test_drop_truncated_rejects_incomplete_inner_row(write_file):
    with pytest.raises(SimulatorError, match="line 2 has 1 values"):
        read_text_table(write_file("1 0.125\n2\n3 0.625\n"), drop_truncated=True)


def test_header_predicate_skips_units_row(write_file):
    path = write_file("RA DEC\ndeg rad\n1 2\n")
    assert read_text_table(path, is_header=lambda names: "RA" in names).names == ("RA", "DEC")


@pytest.mark.parametrize("block_bytes", [1, 7, 64])
def test_result_is_independent_of_block_size(write_file, monkeypatch, block_bytes):
    monkeypatch.setattr(text_module, "BLOCK_BYTES", block_bytes)
    path = write_file("id a b\r\nx 1 2\r\ny 3 4\r\nb id a\r\n6 z 5\r\n8 w 7".encode("utf-16"))
    table = read_text_table(path, allow_text=True)
    assert table.values[:, 1:].tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert (table.text_columns[0].tolist(), table.line_numbers.tolist()) == (list("xyzw"), [2, 3, 5, 6])


def test_chunked_reading_uses_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "BLOCK_BYTES", 2**14)
    content = b"id ra dec\n" + (b"galaxy" * 20 + b" 150.125 -2.5\n") * 30_000
    (path := tmp_path / "large.txt.gz").write_bytes(gzip.compress(content))
    reader = TextTableReader(path, allow_text=True)
    tracemalloc.start()
    totals = sum(chunk.values.sum(axis=0) for chunk in reader.iter_chunks([2, 1]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert totals.tolist() == [-2.5 * 30_000, 150.125 * 30_000]
    assert peak_bytes < len(content) / 4


def test_read_vector_ignores_label_column(write_file):
    assert read_vector(write_file("bin,value\nlow,1.5\nmid,2\nhigh,3\n")).tolist() == [1.5, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("power\nabout 1.5\n2.5\n3.5\n", "line 2: 'about'"),
        ("power\n(1.5)\n2.5\n3.5\n", "line 2"),
        ('power\n""\n2.5\n3.5\n', "value 1 is nan"),
        ("1 0.5m\n2 0.6m\n3 0.7m\n", "'0.5m' is not a number"),
        ("1.5 O.5", "'O.5' is not a number"),
    ],
)
def test_read_vector_never_skips_invalid_value(write_file, text, cause):
    with pytest.raises(SimulatorError, match=cause):
        read_vector(write_file(text))
