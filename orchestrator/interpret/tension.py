"""The tension between two posteriors, or between two copies of the parameters in one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.learners.interpret import gaussian
from lensloop.learners.interpret.differences import Differences
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.interpret.selection import (
    ParameterSelection,
    require_independent_parameters,
    select_parameters,
)
from lensloop.orchestrator.interpret.sources import Source, SourceLike, load_source
from lensloop.storage.chains.reader import starts_with_part

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lensloop.learners.interpret.shift import Shift


@dataclass(frozen=True)
class Tension:
    params: list[str]
    shift: Shift
    q_dm: gaussian.Statistic
    q_udm: list[gaussian.Statistic] | None
    """Of the first and of the second posterior, against the joint one."""
    chains: dict[str, dict[str, Any]]
    """The report of each source: `first`, `second`, `joint` and `prior`."""
    warnings: list[str]
    labels: list[str] = field(repr=False)
    differences: Differences = field(repr=False)

    @property
    def sigma(self) -> float:
        return self.shift.sigma

    @property
    def sigma_low(self) -> float:
        return self.shift.sigma_low

    @property
    def sigma_high(self) -> float | None:
        return self.shift.sigma_high

    def to_json(self) -> dict[str, Any]:
        """Return the output of `lensloop tension --json`."""
        return dataclasses.asdict(self.shift) | {
            "params": self.params,
            "q_dm": _serialise_statistic(self.q_dm),
            "q_udm": self.q_udm and dict(zip(("first", "second"), map(_serialise_statistic, self.q_udm), strict=True)),
            "chains": self.chains,
            "warnings": self.warnings,
        }

    def lines(self) -> list[str]:
        """Return the text output of `lensloop tension`."""
        from lensloop.orchestrator.interpret.result_text import format_tension_lines

        return format_tension_lines(self.to_json())

    def figure(self) -> Figure:
        """Return a corner plot of the parameter differences, with zero marked."""
        from lensloop.orchestrator.interpret.figures import plot_differences
        from lensloop.orchestrator.interpret.result_text import format_headline

        draws = self.differences.draw_samples(200_000, np.random.default_rng(0)).values
        return plot_differences(draws, self.labels, format_headline(self.to_json()))


def _serialise_statistic(statistic: gaussian.Statistic) -> dict[str, float]:
    return dataclasses.asdict(statistic) | {"sigma": statistic.sigma}


def _share_rows(first: Source, second: Source) -> bool:
    return any(
        starts_with_part(one, other) for one in first.columns.chain.parts for other in second.columns.chain.parts
    )


def tension(
    first: SourceLike,
    second: SourceLike | None = None,
    params: Sequence[str] | None = None,
    *,
    copies: Sequence[str] | None = None,
    prior: SourceLike | None = None,
    joint: SourceLike | None = None,
    burn_in: float | None = None,
    seed: int = 0,
) -> Tension:
    """Measure the parameter shift between independent posteriors, or between two parameter copies in one.

    Args:
        first: A store, a chain's root or file, GetDist samples, or a mapping of columns.
        second: The posterior of an independent experiment. Omit it with `copies`.
        params: Parameter names, in any sampler's spelling. By default, those that all sources share.
        copies: The name in `first` of the second copy of each of `params`.
        prior: Samples of the shared prior, which corrects Q_DM.
        joint: The posterior of both experiments, which gives Q_UDM.
        burn_in: The fraction to drop from each Markov chain. By default it is detected.
        seed: Seed of the flows.
    """
    if (second is None) == (not copies) or (copies and not params):
        raise InputError(
            "give two posteriors, or else one with --params NAMES and --copies NAMES for their second copy"
        )
    if copies and not (prior is None and joint is None):
        raise InputError("--prior and --joint are for independent posteriors; omit them with --copies")
    if seed < 0:
        raise InputError(f"seed is {seed}; expected a non-negative integer")
    inputs = {"first": first, "second": second, "joint": joint, "prior": prior}
    sources = {role: load_source(s, burn_in, as_prior=role == "prior") for role, s in inputs.items() if s is not None}
    selection = select_parameters(params, list(sources.values()))
    if copies:
        copy_selection = select_parameters(copies, [sources["first"]])
        if len(copy_selection.names) != len(selection.names):
            raise InputError(
                f"--copies has {len(copy_selection.names)} names, but --params has {len(selection.names)}; "
                "expected equal counts"
            )
        sources["second"], selection = (
            sources["first"],
            ParameterSelection(selection.names, selection.keys + copy_selection.keys),
        )
    keys = dict(zip(sources, selection.keys, strict=True))
    samples = {role: source.require_samples(keys[role]) for role, source in sources.items()}
    if copies:
        paired_samples = sources["first"].get_samples(keys["first"] + keys["second"])
        differences = Differences(paired_samples.replace_values(np.subtract(*np.hsplit(paired_samples.values, 2))))
        require_independent_parameters(selection.names, differences.chains, "the difference between the copies")
        q_dm = gaussian.compute_shift_statistic(differences.mean, differences.covariance)
    else:
        differences = Differences(samples["first"], samples["second"])
        require_independent_parameters(selection.names, differences.chains, "both chains")
        for role in samples.keys() - {"first", "second"}:
            require_independent_parameters(selection.names, [samples[role]], sources[role].name)
        q_dm = gaussian.compute_q_dm(samples["first"], samples["second"], samples.get("prior"))
    q_udm = None
    if joint is not None:
        q_udm = [gaussian.compute_q_udm(single, samples["joint"]) for single in differences.chains]

    # Import JAX only after the input is validated, since it takes seconds.
    from lensloop.learners.interpret.shift import estimate_parameter_shift

    shift = estimate_parameter_shift(differences, seed)
    warnings = [*dict.fromkeys(w for source in sources.values() for w in source.warnings), *selection.warnings]
    if not copies and _share_rows(sources["first"], sources["second"]):
        warnings.append(f"{sources['first'].name} and {sources['second'].name} share rows, so they are not independent")
    if not shift.fit.passed:
        warnings.append("the flows do not fit the held-out differences; use fewer parameters or longer chains")
    reports = {role: source.build_report(keys[role], samples[role]) for role, source in sources.items()}
    return Tension(selection.names, shift, q_dm, q_udm, reports, warnings, selection.labels, differences)
