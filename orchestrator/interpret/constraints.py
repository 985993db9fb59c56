"""`lensloop constraints`: the MAP, highest-density intervals, one-sided limits and figures of merit."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.analysis.marginals import CredibleBounds, Marginal, compute_figure_of_merit, summarise_marginal
from lensloop.learners.analysis.mode import find_posterior_mode, remove_cuts
from lensloop.learners.interpret.samples import Samples
from lensloop.learners.posterior.stored import Posterior
from lensloop.learners.records import Record
from lensloop.orchestrator.errors import InputError, format_suggestion
from lensloop.orchestrator.formatting.text import choose_precision, format_constraint
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.reader import OpenRun, RunReader, open_reader
from lensloop.orchestrator.state.status import read_status
from lensloop.storage.chains.names import resolve_quantity

DEFAULT_LEVELS = (0.68, 0.95)
GRID_SAMPLE_COUNT = 100_000
MODE_SAMPLE_COUNT = 4000
STANDARD_PAIRS = (("Ωm", "S8"), ("Ωm", "σ8"), ("Ωm", "w"), ("w", "wa"))


@dataclass(frozen=True, repr=False)
class Constraints:
    """What papers quote of one posterior."""

    marginals: dict[str, Marginal]
    map: dict[str, float] | None
    """The maximum of the joint posterior; None where only samples are known."""
    figures_of_merit: dict[tuple[str, str], float | None]
    warnings: list[str]

    def __repr__(self) -> str:
        return "\n".join([*self.lines(), *self.warnings])

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "parameters": {name: dataclasses.asdict(marginal) for name, marginal in self.marginals.items()},
            "map": self.map,
            "figures_of_merit": [{"parameters": [*pair], "value": v} for pair, v in self.figures_of_merit.items()],
            "warnings": self.warnings,
        }

    def lines(self) -> list[str]:
        """Return a table of the parameters, and then the figures of merit."""
        levels = [f"{100 * bounds.level:g}%" for bounds in next(iter(self.marginals.values())).bounds]
        rows = [["", "mean ± std", *["MAP"] * bool(self.map), "marginal mode", *levels]]
        for name, marginal in self.marginals.items():
            points = [self.map[name], marginal.mode] if self.map else [marginal.mode]
            cells = [_format_number(value, marginal.std) for value in points]
            cells += [_format_bounds(bounds, marginal.std) for bounds in marginal.bounds]
            rows.append([name, format_constraint(vars(marginal)), *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        lines.append("Intervals are of highest density. A limit is one-sided, and depends on the prior's other end.")
        merits = self.figures_of_merit.items()
        return lines + [f"Figure of merit of {x} and {y}: {value:.4g}" for (x, y), value in merits if value]


def constraints(
    store: Location | OpenRun, params: Sequence[str] | None = None, *, levels: Sequence[float] = DEFAULT_LEVELS
) -> Constraints:
    """Compute the MAP, intervals, limits and figures of merit of a store's posterior.

    Args:
        store: A store's path or URL, or a `Run`.
        params: The parameters to report, with a figure of merit for each pair. By default all, with the usual pairs.
        levels: Credible levels, such as 0.95.
    """
    reader = open_reader(store)
    posterior = reader.read_posterior()
    space, is_grid = posterior.space, posterior.attrs["method"] == "grid"
    values = posterior.sample(GRID_SAMPLE_COUNT if is_grid else len(posterior.arrays["samples"][1]))
    result = summarise_samples(posterior, Samples.from_unweighted(values), params, levels, list_fit_warnings(reader))
    record = Record(dict(posterior.arrays), dict(posterior.attrs))
    uncut = Likelihood(space, record, reader.read_observed(), remove_cuts(space))
    mode = find_posterior_mode(space, uncut, values[:MODE_SAMPLE_COUNT])
    return dataclasses.replace(result, map=dict(zip(posterior.names, mode.tolist(), strict=True)))


def summarise_samples(
    posterior: Posterior, samples: Samples, params: Sequence[str] | None, levels: Sequence[float], warnings: list[str]
) -> Constraints:
    """Return everything but the MAP.

    Args:
        posterior: Gives the names and priors.
        samples: (row, reported parameter).
        params: As for `constraints`.
        levels: As for `constraints`.
        warnings: To pass on.
    """
    names = list(dict.fromkeys([params] if isinstance(params, str) else params or posterior.names))
    for name in names:
        if name not in posterior.names:
            raise InputError(f"the posterior has no parameter {name}; {format_suggestion(name, posterior.names)}")
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise InputError(f"levels is {list(levels)}; expected fractions between 0 and 1, such as 0.95")
    columns = dict(zip(posterior.names, samples.values.T, strict=True))
    ranges = dict(zip(posterior.names, posterior.get_ranges(samples.values), strict=True))
    marginals = {name: summarise_marginal(columns[name], samples.weights, ranges[name], levels) for name in names}
    quantities = {resolve_quantity(name): name for name in reversed(names)}
    pairs = [(quantities[x], quantities[y]) for x, y in STANDARD_PAIRS if {x, y} <= quantities.keys()]
    if params or not pairs:
        pairs = list(itertools.combinations(names if params else names[:2], 2))
    merits = {(x, y): compute_figure_of_merit(np.c_[columns[x], columns[y]], samples.weights) for x, y in pairs}
    return Constraints(marginals, None, merits, warnings)


def list_fit_warnings(reader: RunReader) -> list[str]:
    """Return the reasons not to publish the latest posterior of `reader`."""
    return [f"{reader.store.location} is not publishable: {reason}" for reason in read_status(reader.store)["reasons"]]


def _format_number(value: float, std: float) -> str:
    decimals, exponent = choose_precision(std) if std > 0 else (6, 0)
    return f"{value / 10.0**exponent:z.{decimals}f}" + (f"e{exponent}" if exponent else "")


def _format_bounds(bounds: CredibleBounds, std: float) -> str:
    match bounds.kind:
        case "upper_limit":
            return f"< {_format_number(bounds.upper_limit, std)}"
        case "lower_limit":
            return f"> {_format_number(bounds.lower_limit, std)}"
        case "unconstrained":
            return "unconstrained"
    return " and ".join(f"[{_format_number(low, std)}, {_format_number(high, std)}]" for low, high in bounds.hdi)
