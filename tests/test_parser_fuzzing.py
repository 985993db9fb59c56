"""Each parser that this project wrote returns a valid result or raises its own input error, whatever it is given.

LENSLOOP_FUZZ_EXAMPLES=N runs N random examples for each parser, in place of the seeded default.
"""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from lensloop.learners.data.features import select_features
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.errors import BAD_INPUT
from lensloop.orchestrator.interpret.sources import load_source
from lensloop.simulators.io.text import read_text_table, read_vector
from lensloop.simulators.survey.redshifts import read_redshifts
from lensloop.simulators.user.fields import check_fields, substitute_fields

EXAMPLE_COUNT = int(os.environ.get("LENSLOOP_FUZZ_EXAMPLES", 0))
fuzz_settings = settings(
    max_examples=EXAMPLE_COUNT or 30,
    derandomize=not EXAMPLE_COUNT,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
# NumPy's warnings would reach the user as noise beside the result.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NUMBER_TOKENS = ["0", "1", "-1", "0.5", "1,5", "1e308", "-1e308", "1e-320", "1e999", "1.5D-5", "0.31-119", "nan", "inf"]
UNUSUAL_TOKENS = ["", " ", "²", "٣", "−1", "1_0", "9" * 5000, "\0", "\ufeff", "\x0c", "\x85", "é", "\\"]
TABLE_TOKENS = [*NUMBER_TOKENS, *UNUSUAL_TOKENS, *"#,;|\t\n\r\"'=-*:[]", "\n\n", "z", "weight", "None", "Total", "---"]
FEATURE_NAMES = ["power/0-0/ell=100", "power/0-1/ell=1e3", "peaks/0/3", "x=", "[", "a b"]


def join_tokens(tokens, max_size=8):
    return st.lists(st.sampled_from(tokens), max_size=max_size).map("".join)


def format_table(header, rows):
    return header + "".join(" ".join(f"{value:.4g}" for value in row) + "\n" for row in rows)


@st.composite
def mutate_text(draw, text):
    """Draw the bytes of `text` with another delimiter and encoding, and up to four edits of a cell, column or line."""
    lines = [line.split(" ") for line in text.split("\n")]
    for _ in range(draw(st.integers(0, 4))):
        row = draw(st.integers(0, min(len(lines) - 1, 5)) | st.integers(0, len(lines) - 1))
        column, token = draw(st.integers(0, len(lines[row]) - 1)), draw(st.sampled_from(TABLE_TOKENS))
        match draw(st.sampled_from(["replace", "append", "fill", "insert", "delete", "truncate"])):
            case "replace":
                lines[row][column] = token
            case "append":
                lines[row][column] += token
            case "fill":
                for line in lines[row:]:
                    line[column : column + 1] = [token] if len(line) > 1 else line[column : column + 1]
            case "insert":
                lines.insert(row, [draw(join_tokens(TABLE_TOKENS, 4))])
            case "delete":
                lines = lines[:row] + lines[row + 1 :] or [[""]]
            case "truncate":
                lines = lines[: row + 1]
    delimiter = draw(st.sampled_from([" ", " ", ",", ";", "\t", "|"]))
    return "\n".join(map(delimiter.join, lines)).encode(draw(st.sampled_from(["utf-8"] * 5 + ["utf-16"])))


@contextmanager
def write_files(contents):
    with tempfile.TemporaryDirectory() as directory:
        for name, content in contents.items():
            Path(directory, name).write_bytes(content if isinstance(content, bytes) else content.encode())
        yield Path(directory)


SAMPLES = np.random.default_rng(0).uniform(0.1, 1, (120, 4))
REDSHIFTS = np.linspace(0.05, 2, 12)
DISTRIBUTIONS = np.c_[REDSHIFTS, *(REDSHIFTS**2 * np.exp(-((REDSHIFTS / z0) ** 1.5)) for z0 in (0.3, 0.5))]
LOG_LIKELIHOOD = -30 * np.exp(-np.arange(120) / 15)
CHAINS = {
    "named": {"chain.txt": format_table("# weight a b c\n", SAMPLES)},
    "getdist": {
        "chain.txt": format_table("", SAMPLES),
        "chain.paramnames": "a \\alpha\nb* \\beta\n",
        "chain.ranges": "a 0 1\nb N 1\n",
        "chain.properties.ini": "sampler = mcmc\nignore_rows = 0.1\ntemperature = 1\n",
    },
    "cobaya": {
        "chain.1.txt": format_table("# weight minuslogpost a b\n", SAMPLES),
        "chain.updated.yaml": "params:\n  a:\n    prior: {min: 0, max: 1}\n    latex: x\n  b:\n    derived: true\n"
        "sampler:\n  mcmc:\n    temperature: 1\n",
    },
    "cosmosis": {
        "chain.txt": format_table("#p--a p--b post weight\n#sampler=multinest\n#n_varied=2\n", SAMPLES)
        + "#nsample=120\n#log_z=-3\n"
    },
    "emcee": {"chain.txt": format_table("#p--a p--b prior post\n#sampler=emcee\n#walkers=4\n#n_varied=2\n", SAMPLES)},
    "montepython": {
        "chain__1.txt": format_table("", SAMPLES),
        "log.param": "data.parameters['a'] = [0.5, 0, None, 0.1, 0.01, 'cosmo']\n"
        "data.parameters['b'] = [0.5, None, None, 0.1, 1, 'nuisance']\n",
    },
    "nested": {
        "chain_dead-birth.txt": format_table(
            "", np.c_[SAMPLES[:, :2], LOG_LIKELIHOOD, np.r_[[-1e30] * 10, LOG_LIKELIHOOD[:-10]]]
        ),
        "chain.paramnames": "a \\alpha\nb \\beta\n",
    },
}


@fuzz_settings
@given(mutate_text(format_table("# a b c d\n", SAMPLES[:6])) | join_tokens(TABLE_TOKENS, 20) | st.binary(), st.data())
def test_text_table_is_rectangular_or_rejected(content, data):
    options = {name: data.draw(st.booleans()) for name in ("allow_text", "allow_empty", "drop_truncated")}
    with write_files({"table.txt": content}) as directory, suppress(*BAD_INPUT):
        table = read_text_table(directory / "table.txt", **options)
        assert table.values.ndim == 2
        assert len(table.values) == len(table.line_numbers) > 0
        assert table.names is None or len(table.names) == table.values.shape[1]


@fuzz_settings
@given(mutate_text("1.5\n2.5\n3.5\n") | mutate_text("a 1.5\nb 2.5\n") | mutate_text("1.5 2.5 3.5\n"))
def test_vector_is_finite_or_rejected(content):
    with write_files({"vector.txt": content}) as directory, suppress(*BAD_INPUT):
        vector = read_vector(directory / "vector.txt")
        assert vector.ndim == 1 and vector.size and np.isfinite(vector).all()


@fuzz_settings
@given(
    st.sampled_from(["# z bin1 bin2\n", "", "z_low z_high bin1\n"]).flatmap(
        lambda header: mutate_text(format_table(header, DISTRIBUTIONS))
    ),
    st.just("")
    | join_tokens(["z", "z=", "z_low=", "z_high=", "bin1", "bin2", "1", "2", "0", *",=[]* ²٣", "9" * 5000]).map(
        "[{}]".format
    ),
)
@example(b"0 1\n1 1\n", f"[{'9' * 5000}]")
@example(b"0 1e308\n1 1e308\n2 -1e308\n", "")
@example(b"0 0\n0.3 1e-322\n1 0\n", "")
def test_redshift_distribution_is_normalised_or_rejected(content, selector):
    with write_files({"nz.txt": content}) as directory, suppress(*BAD_INPUT):
        z, n_of_z = read_redshifts([directory / f"nz.txt{selector}"])
        assert (np.diff(z) > 0).all()
        np.testing.assert_allclose(np.trapezoid(n_of_z, z), 1)


@fuzz_settings
@given(join_tokens(["{", "}", "{{", "}}", "$", ":", "a", "seed", "{a}", "{b.c}", "{θ}", ":.3f", *UNUSUAL_TOKENS]))
def test_template_is_rendered_or_rejected(text):
    fields = dict.fromkeys(["a", "b.c", "θ"], "1.5")
    with suppress(*BAD_INPUT):
        check_fields(text, fields, has_checkpoint=False)
        assert substitute_fields(f"{text} {{a}}", fields | {"seed": "1"}).endswith(" 1.5")


@fuzz_settings
@given(
    st.lists(
        st.integers() | join_tokens([*"!:*?[]<>=-/^01", "power", "ell", "1e999", "z-a", *UNUSUAL_TOKENS], 5), max_size=3
    ),
    st.sampled_from([FEATURE_NAMES, None]),
)
@example(["9" * 5000], None)
@example([":" + "9" * 5000], None)
def test_feature_selection_is_in_range_or_rejected(selectors, names):
    with suppress(*BAD_INPUT):
        indices = select_features(selectors, len(FEATURE_NAMES), names).tolist()
        assert indices and indices == sorted(set(indices) & set(range(len(FEATURE_NAMES))))


@fuzz_settings
@given(
    st.recursive(
        st.sampled_from(["a", "b", "d", "pi", "sqrt", "True", "1j", "''", *NUMBER_TOKENS, "9" * 400, "²", "ª", "\0"]),
        lambda operand: (
            st.builds("({}{}{})".format, operand, st.sampled_from(["+", "-", "*", "/", "**", "^", "<", "."]), operand)
            | st.builds("{}({})".format, st.sampled_from(["-", "log", "exp", "arcsin", "a", "minimum"]), operand)
        ),
        max_leaves=4,
    )
)
def test_derived_parameter_is_defined_or_rejected(expression):
    escaped = expression.replace("\0", "\\u0000")
    priors = "a = { uniform = [0.1, 1] }\nb = 2"
    with suppress(*BAD_INPUT):
        space = parse_config(f'[parameters]\n{priors}\nd = {{ derived = "{escaped}" }}').space
        assert not np.isnan(space.append_derived(np.array([[0.37]]))).any()


@pytest.mark.parametrize("files", CHAINS.values(), ids=CHAINS)
def test_unmodified_chain_is_accepted(files):
    with write_files(files) as directory:
        assert load_source(directory / next(iter(files)), 0.1)


@pytest.mark.parametrize(
    ("format_name", "name", "old", "new", "message"),
    [
        ("cobaya", "chain.updated.yaml", "latex: x", "latex: 2020-13-45", "not valid YAML"),
        ("cobaya", "chain.updated.yaml", "temperature: 1", f"temperature: {10**400}", "expected a positive number"),
        ("montepython", "log.param", "0.01", "nan", "a has the scale nan"),
    ],
    ids=["date", "temperature", "scale"],
)
def test_invalid_chain_metadata_is_rejected(format_name, name, old, new, message):
    files = CHAINS[format_name]
    with (
        write_files(files | {name: files[name].replace(old, new)}) as directory,
        pytest.raises(BAD_INPUT, match=message),
    ):
        load_source(directory / next(iter(files)))


@settings(fuzz_settings, max_examples=3 * fuzz_settings.max_examples)
@given(st.sampled_from(list(CHAINS)), st.sampled_from([None, 0.1]), st.data())
def test_chain_has_valid_weights_or_is_rejected(format_name, burn_in, data):
    files = CHAINS[format_name]
    name = data.draw(st.sampled_from(list(files)))
    with write_files(files | {name: data.draw(mutate_text(files[name]))}) as directory, suppress(*BAD_INPUT):
        for part in load_source(directory / next(iter(files)), burn_in).columns.chain.parts:
            assert part.weights.shape == part.values.shape[:1]
            assert (np.isfinite(part.weights) & (part.weights >= 0)).all()
