"""Labels in plain text, HTML, Matplotlib's mathtext and LaTeX. User text is escaped in each."""

import functools
import html
import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from lensloop.learners.posterior.stored import LATEX_LABELS
from lensloop.orchestrator.formatting.text import choose_precision, format_single_line

_QUANTITY_SYMBOLS = {
    "Ωm": LATEX_LABELS["omega_m"],
    "σ8": LATEX_LABELS["sigma_8"],
    "S8": LATEX_LABELS["s_8"],
    "Ωb": LATEX_LABELS["omega_b"],
    "Ωc": r"\Omega_\mathrm{c}",
    "Ωm h²": LATEX_LABELS["omega_m"] + " h^2",
    "Ωb h²": LATEX_LABELS["omega_b"] + " h^2",
    "Ωc h²": r"\Omega_\mathrm{c} h^2",
    "Ωk": r"\Omega_K",
    "H0": "H_0",
    "h": "h",
    "ns": LATEX_LABELS["n_s"],
    "As": "A_s",
    "ln 10¹⁰As": r"\ln(10^{10} A_s)",
    "τ": r"\tau",
    "100 θMC": r"100\theta_\mathrm{MC}",
    "100 θs": r"100\theta_s",
    "w": "w",
    "wa": "w_a",
    "Σmν": r"\Sigma m_\nu",
}
"""LaTeX for the quantities of `storage.chains.names`. A store's own symbols are those of `Posterior.labels`."""
_SYMBOL = re.compile(r"(?:\\([A-Za-z]+)|([A-Za-z]))(?:_(?:\\mathrm\{(\w+)\}|\\?(\w+)))?")
_SHORT_NAME = re.compile(r"([A-Za-z])(?:_?(\d)|_([a-z]))?")
_REDSHIFT_SHIFT_NAME = re.compile(r"d(?:elta_)?z_?(\d)")
_GREEK_COMMANDS = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩℓ",
        re.findall(
            r"\w+",
            "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi "
            "psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega ell",
        ),
        strict=True,
    )
)
_GREEK_LETTERS = {command: letter for letter, command in _GREEK_COMMANDS.items()}
_LATEX_ESCAPES = (
    {char: rf"\{char}" for char in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\`{}", "-": "{-}"}
    | {"±": r"$\pm$", "×": r"$\times$", "…": r"\dots{}"}
    | {letter: rf"$\{command}$" for letter, command in _GREEK_COMMANDS.items()}
)


@dataclass(frozen=True)
class Label:
    """The same label in each output format. Addition concatenates."""

    text: str
    html: str
    """Escaped text, with inline tags only."""
    mathtext: str
    latex: str

    def __html__(self) -> str:
        return self.html

    def __add__(self, other: Label) -> Label:
        return Label(*map(operator.add, astuple(self), astuple(other), strict=True))

    def append_text(self, text: str) -> Label:
        """Return this label followed by a space and the escaped `text`."""
        return self + Label(" ", " ", " ", " ") + make_text_label(text)


def make_text_label(text: str) -> Label:
    """Escape `text` for each format, on a single line."""
    line = format_single_line(text)
    return Label(line, html.escape(line, quote=False), line.replace("$", r"\$"), "".join(map(_escape_latex, line)))


def coerce_label(value: str | Label) -> Label:
    """Return `value` if it is a label, and otherwise its text label."""
    return value if isinstance(value, Label) else make_text_label(value)


def make_tick_label(mantissa: int, exponent: int) -> Label:
    """Label the number `mantissa` × 10^`exponent`, in positional notation where that is short."""
    if -4 <= exponent <= 5:
        return make_text_label(f"{mantissa * 10.0**exponent:,.10g}")
    html_prefix, latex_prefix = (f"{mantissa}×", rf"{mantissa}\times") if mantissa > 1 else ("", "")
    formula = f"${latex_prefix}10^{{{exponent}}}$"
    return Label(f"{mantissa}e{exponent}", f"{html_prefix}10<sup>{exponent}</sup>".replace("-", "−"), formula, formula)


@functools.cache
def find_latex_error(latex: str) -> str | None:
    """Return why Matplotlib cannot draw the formula `latex`, or None. Its parser knows no command that reads files."""
    if latex in LATEX_LABELS.values():
        return None
    from matplotlib.mathtext import MathTextParser  # Deferred: the standard labels need no Matplotlib.

    try:
        MathTextParser("path").parse(f"${latex}$")
    except (ValueError, RecursionError) as error:
        return str(error).strip().splitlines()[-1]
    return None


def make_parameter_label(name: str, latex: str = "") -> Label:
    """Label a parameter by its own symbol, by its standard one as for `omega_m`, `h` or `w0`, or else by its name.

    Args:
        name: The parameter's name.
        latex: The config's label. A store is untrusted input, so an invalid one is ignored.
    """
    own_latex = "" if not latex or find_latex_error(latex) else latex
    latex = own_latex or LATEX_LABELS.get(name, "")
    if not latex and (shift := _REDSHIFT_SHIFT_NAME.fullmatch(name)):
        formula = rf"$\Delta z_{shift[1]}$"
        return Label(f"Δz{shift[1]}", f"Δ<i>z</i><sub>{shift[1]}</sub>", formula, formula)
    if not latex and (short := _SHORT_NAME.fullmatch(name)):
        latex = short[1] + (f"_{short[2] or short[3]}" if len(name) > 1 else "")
    if not (symbol := _SYMBOL.fullmatch(latex)) or not (base := symbol[2] or _GREEK_LETTERS.get(symbol[1])):
        label = make_text_label(name)
        return replace(label, mathtext=f"${latex}$", latex=f"${latex}$") if own_latex else label
    subscript = symbol[3] or _GREEK_LETTERS.get(symbol[4], symbol[4]) or ""
    markup = base if base.isupper() and not base.isascii() else f"<i>{base}</i>"
    return Label(base + subscript, markup + (subscript and f"<sub>{subscript}</sub>"), f"${latex}$", f"${latex}$")


def format_latex_label(name: str, quantity: str) -> str:
    """Return LaTeX, without dollar signs, for a chain's column.

    Args:
        name: The column's name, which is used if `quantity` has no symbol.
        quantity: What the column measures, as a key of `storage.chains.names`.
    """
    if quantity in _QUANTITY_SYMBOLS:
        return _QUANTITY_SYMBOLS[quantity]
    return r"\mathrm{" + re.sub(r"[^A-Za-z0-9]+", r"\\_", name.rpartition("--")[2]) + "}"


def make_math_label(latex: str) -> Label:
    """Wrap `latex`, a trusted formula without dollar signs. Its plain text and HTML forms show the source."""
    return Label(latex, html.escape(latex, quote=False), f"${latex}$", f"${latex}$")


def make_formula_label(html_pattern: str, latex_pattern: str, numbers: Sequence[str], text_pattern: str = "") -> Label:
    """Substitute formatted numbers into a pattern for each format.

    Args:
        html_pattern: A `str.format` pattern of HTML.
        latex_pattern: The same in LaTeX, without dollar signs.
        numbers: The values of the patterns' fields.
        text_pattern: The same in plain text. By default, `html_pattern`.
    """
    formula, text = f"${latex_pattern.format(*numbers)}$", (text_pattern or html_pattern).format(*numbers)
    return Label(text, html_pattern.format(*numbers).replace("-", "−"), formula, formula)


def make_rounded_label(
    html_pattern: str, latex_pattern: str, numbers: Sequence[float], std: float, text_pattern: str = ""
) -> Label:
    """Round numbers to two digits of a standard deviation, and substitute them as `make_formula_label` does.

    Args:
        html_pattern: A `str.format` pattern of HTML.
        latex_pattern: The same in LaTeX, without dollar signs.
        numbers: The values of the patterns' fields.
        std: The standard deviation, in the units of `numbers`.
        text_pattern: The same in plain text. By default, `html_pattern`.
    """
    decimals, exponent = choose_precision(std) if std > 0 else (6, 0)
    if exponent:
        text_pattern = f"({text_pattern or html_pattern})e{exponent}"
        html_pattern = f"({html_pattern}) × 10<sup>{exponent}</sup>"
        latex_pattern = f"({latex_pattern}) \\times 10^{{{{{exponent}}}}}"
    rounded = [f"{number / 10.0**exponent:z.{decimals}f}" for number in numbers]
    return make_formula_label(html_pattern, latex_pattern, rounded, text_pattern)


def make_constraint_label(moments: Mapping[str, Any]) -> Label:
    """Label the `mean` and `std` of `moments` as "mean ± std"."""
    return make_rounded_label("{} ± {}", "{} \\pm {}", [moments["mean"], moments["std"]], moments["std"])


def _escape_latex(char: str) -> str:
    if char in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[char]
    # pdfLaTeX fails on a character that its fonts lack.
    is_supported = unicodedata.normalize("NFD", char)[0].isascii() and char <= "ÿ"
    return char if is_supported else f"(U+{ord(char):04X})"
