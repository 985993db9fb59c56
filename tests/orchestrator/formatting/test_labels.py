"""Symbols for parameters and for chains' quantities."""

from lensloop.orchestrator.formatting.labels import format_latex_label, make_parameter_label


def test_standard_parameter_names_map_to_symbols():
    names = ("omega_m", "s_8", "w0", "m_nu", "a_ia", "my_own")
    assert [make_parameter_label(name).text for name in names] == ["Ωm", "S8", "w0", "mν", "AIA", "my_own"]


def test_chain_quantities_use_store_symbols_or_escaped_names():
    assert f"${format_latex_label('omegam', 'Ωm')}$" == make_parameter_label("omega_m").latex
    assert format_latex_label("section--a$b", "a$b") == r"\mathrm{a\_b}"
