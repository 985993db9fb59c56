"""The corner plots of `tension` and `components`."""

import numpy as np

from lensloop.learners.interpret.samples import Samples
from lensloop.orchestrator.interpret.figures import plot_components, plot_differences
from lensloop.orchestrator.plotting.render import encode_figure

LABELS = [r"\Omega_\mathrm{m} h^2", r"\mathrm{a\_b}", r"\ln(10^{10} A_s)"]


def test_difference_plot_includes_zero_far_from_samples():
    figure = plot_differences(np.random.default_rng(0).normal(10, 1, (4000, 3)), LABELS, "at least 4σ")
    assert len(figure.axes) == 6 and figure.get_suptitle() == "Parameter shift: at least 4σ"
    assert all(axes.get_xlim()[0] < 0 and axes.get_xlim()[1] > 13 for axes in figure.axes)
    assert encode_figure(figure, "svg")


def test_component_plot_draws_each_curve_in_off_diagonal_panel():
    rng = np.random.default_rng(0)
    curves = rng.normal(size=(2, 5, 2))
    figure = plot_components(Samples(rng.normal(size=(4000, 2)), rng.random(4000)), LABELS[:2], curves)
    np.testing.assert_array_equal([line.get_xydata() for line in figure.axes[1].lines[-2:]], curves)
    assert [text.get_text() for text in figure.legends[0].texts] == ["component 1", "component 2"]
