"""The report's content, its exported files, and the figures and samples in Python."""

import html
import re
import subprocess

import numpy as np
import pytest
from matplotlib.figure import Figure

import lensloop
from lensloop.orchestrator.plotting.render import encode_figure
from lensloop.orchestrator.views import report as report_module
from lensloop.orchestrator.views.model.overlays import assign_titles
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.model.table import format_latex_table
from lensloop.storage.reader import Store
from tests.support.store_builder import MARKUP_NAMES, StoreBuilder


def extract_visible_text(path):
    """Return the text of the HTML file at `path`, without running its scripts."""
    text = re.sub(r"<(script|style|svg)\b.*?</\1>|<[^>]*>", " ", path.read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


@pytest.fixture
def chain(tmp_path):
    """A GetDist chain whose S8 is 3σ from the stores', and whose Ωm agrees."""
    omega_m, s_8 = np.random.default_rng(1).normal([0.3, 0.8 + 0.06 * 2**0.5], [0.04, 0.02], (4000, 2)).T
    np.savetxt(tmp_path / "other.txt", np.c_[np.ones((4000, 2)), omega_m, s_8 / np.sqrt(omega_m / 0.3)])
    (tmp_path / "other.paramnames").write_text("omegam\nsigma8\n")
    return tmp_path / "other"


def test_report_command_writes_page_figures_and_table(two_parameter_store, chain, tmp_path, cli):
    out, figure_directory = tmp_path / "new" / "report.html", tmp_path / "paper"
    assert cli("report", two_parameter_store, "--out", out, "--figures", figure_directory, "--overlay", chain)[0] == 0
    moments = lensloop.status(two_parameter_store)["posterior"]["s_8"]
    result = f"{moments['mean']:.3f} ± {moments['std']:.3f}"
    for expected in (
        result,
        "Truth other",
        "0.884 ± 0.020",
        "Corner plot",
        "simulations = 200",
        "zarr 3.",
        "20 failed",
    ):
        assert expected in extract_visible_text(out)
    figures = {path.stem: path.read_bytes() for path in figure_directory.glob("*.pdf")}
    assert {"corner", "posterior", "acquisition", "coverage", "trials", "timeline", "history_s_8"} <= figures.keys()
    assert all(pdf.startswith(b"%PDF") and b"Type3" not in pdf for pdf in figures.values())
    assert f"$S_8$ & ${result.replace('±', r'\pm')}$" in (figure_directory / "constraints.tex").read_text()


def test_report_includes_tension_and_components(two_parameter_store, chain, tmp_path):
    lensloop.report(
        two_parameter_store,
        out := tmp_path / "report.html",
        params=["omega_m", "sigma_8"],
        tension=chain,
        components=True,
    )
    match = re.search(r"Tension with other Parameter shift in omega_m, sigma_8: ([\d.]+)σ", extract_visible_text(out))
    # A χ² of 9 for two parameters.
    assert float(match[1]) == pytest.approx(2.54, abs=0.3)
    assert "Improvement over the prior" in extract_visible_text(out)
    assert out.read_text().count("<img") == 2


def test_report_of_run_that_failed_before_first_round(tmp_path):
    builder = StoreBuilder(tmp_path / "store")
    builder.writer.close("failed", "the simulator is broken")
    lensloop.report(builder.path, out := tmp_path / "report.html", figures=tmp_path)
    assert all(expected in extract_visible_text(out) for expected in ("Failed", "the simulator is broken", "None yet"))
    with pytest.raises(lensloop.BAD_INPUT, match="no posterior"):
        lensloop.open(builder.path).figure()


def test_report_downsamples_replayed_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(report_module, "MAX_REPLAYED_ROUNDS", 4)
    with StoreBuilder(tmp_path / "store", ["a"]) as builder:
        builder.run_batches([25] * 8)
    frames = [frame for frame, _ in report_module._build_frames(RunViewModel(Store(builder.path)), ["a"], ("a", "a"))]
    assert [frame["round"] for frame in frames] == [7, 3, 1, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "report.pdf"], "end in .html"),
        (["--out", "file/report.html"], "cannot write"),
        (["--out", "report.html", "--figures", "file"], "cannot write"),
        (["--out", "report.html", "--params", "Omega_m"], "did you mean omega_m"),
        (["--out", "report.html", "--overlay", "nowhere"], "nowhere"),
    ],
)
def test_report_rejects_invalid_options(two_parameter_store, cli, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    code, _, err = cli("report", two_parameter_store, *options)
    assert code == 2
    assert cause in err
    assert not list(tmp_path.glob("report.*"))


def test_latex_table_escapes_markup_names(markup_store, ten_parameter_store, tmp_path, require_program):
    require_program("pdflatex")
    tables = [
        format_latex_table(view, view.latest_round)
        for view in (RunViewModel(Store(markup_store)), RunViewModel(Store(ten_parameter_store)))
    ]
    assert r"\times 10^{-10}" in tables[0]
    assert r"Mean $\pm$ std" in tables[0]
    assert r"U$(0.1,\ 0.8)$" in tables[1]
    assert r"derived in $[0.1,\ 2.5]$" in tables[1]
    assert "% NOT converged" in tables[1]

    def try_compile(body):
        (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}")
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0

    assert try_compile("\n".join(tables))
    assert not try_compile(MARKUP_NAMES[1])


def test_run_figure_draws_named_charts(two_parameter_store, ten_parameter_store, markup_store, chain):
    run = lensloop.open(two_parameter_store)
    figure = run.figure("posterior", ["omega_m", "s_8"], round=1, overlay={"Theirs": chain})
    assert isinstance(figure, Figure)
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == (r"$\Omega_\mathrm{m}$", "$S_8$")
    assert [text.get_text() for text in figure.legends[0].texts] == ["Posterior", "Theirs", "Truth"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert len(lensloop.open(ten_parameter_store).figure(params=["s_8", "m1", "dz3"]).axes) == 6
    assert encode_figure(lensloop.open(markup_store).figure("ranks"), "pdf")
    with pytest.raises(lensloop.BAD_INPUT, match="use corner, posterior"):
        run.figure("contours")
    with pytest.raises(lensloop.BAD_INPUT, match="no round 4"):
        run.figure(round=4)


def test_chains_with_equal_file_names_get_distinct_titles():
    assert [*assign_titles(["a/base", "b/base", "c/des.txt", {"x": []}])] == ["a/base", "b/base", "des", "Chain 4"]


def test_posterior_converts_to_getdist_and_arviz(ten_parameter_store, markup_store):
    import arviz

    posterior = lensloop.open(ten_parameter_store).posterior
    summary = arviz.summary(posterior.to_arviz(), kind="stats", round_to="none")
    chain = posterior.to_getdist(4000)
    for name in posterior.names:
        mean, std = posterior.mean[name], posterior.std[name]
        assert (summary["mean"][name], chain.mean(name)) == pytest.approx((mean, mean), abs=0.08 * std)
        assert (summary["sd"][name], chain.std(name)) == pytest.approx((std, std), rel=0.05)
    assert len(lensloop.open(markup_store).posterior.to_arviz().posterior.data_vars) == len(MARKUP_NAMES)
