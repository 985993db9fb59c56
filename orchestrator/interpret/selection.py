"""Select the parameters of an analysis, and resolve them in each chain."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lensloop.learners.interpret.samples import Samples
from lensloop.learners.priors.parameters import MAX_PARAMETERS
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.formatting.labels import format_latex_label
from lensloop.orchestrator.interpret.sources import Source
from lensloop.storage.chains.names import find_shared_parameters, resolve_parameter

DEPENDENT_RESIDUAL_FRACTION = 1e-4
"""A parameter is a function of the others if a regression on them leaves less than this fraction of its width."""
REDUNDANT_RESIDUAL_FRACTION = 0.05
"""The threshold for a derived parameter that was not requested. A fit in ΛCDM's six leaves 1% of σ8's width."""


@dataclass(frozen=True)
class ParameterSelection:
    names: list[str]
    """As the user spelled them."""
    keys: list[list[str]]
    """(source, parameter)."""
    own_labels: dict[str, str] = field(default_factory=dict)
    """The labels that a store's config gives, by name."""

    @property
    def labels(self) -> list[str]:
        pairs = zip(self.names, self.keys[0], strict=True)
        return [self.own_labels.get(name) or format_latex_label(name, key) for name, key in pairs]

    @property
    def warnings(self) -> list[str]:
        return [
            f"{name} is {key} here, as in CLASS"
            for name, key in zip(self.names, self.keys[0], strict=True)
            if name == "omega_m" and key == "Ωm h²"
        ]


def select_parameters(params: Sequence[str] | str | None, sources: Sequence[Source]) -> ParameterSelection:
    """Resolve the parameters of an analysis in every source.

    Args:
        params: The requested names. By default, the varying parameters that all sources share, without those that
            are functions of the others.
        sources: The chains.
    """
    arguments = [params] if isinstance(params, str) else params or []
    # Commas and spaces inside one argument separate names too.
    names = [name for argument in arguments for name in argument.replace(",", " ").split()]
    parameter_keys = [resolve_parameter(name, [s.columns for s in sources]) for name in names] if names else []
    if not names:
        defaults = _select_default_parameters(sources)
        names, parameter_keys = list(defaults), list(defaults.values())
    if len(names) > MAX_PARAMETERS:
        raise InputError(
            f"params has {len(names)} parameters; expected at most {MAX_PARAMETERS}. Select some with --params"
        )
    for index, keys in enumerate(parameter_keys):
        if keys in parameter_keys[:index]:
            raise InputError(
                f"{names[parameter_keys.index(keys)]} and {names[index]} are the same parameter; name it once"
            )
    own_labels = {
        name: next(filter(None, map(Source.get_label, sources, keys, strict=True)), "")
        for name, keys in zip(names, parameter_keys, strict=True)
    }
    return ParameterSelection(names, [list(keys) for keys in zip(*parameter_keys, strict=True)], own_labels)


def _select_default_parameters(sources: Sequence[Source]) -> dict[str, list[str]]:
    selected: dict[str, list[str]] = {}
    for name, keys in find_shared_parameters([source.columns for source in sources]).items():
        if len(selected) > MAX_PARAMETERS:
            break
        if not all(source.is_varying(key) for source, key in zip(sources, keys, strict=True)):
            continue
        source_keys = zip(sources, zip(*selected.values(), keys, strict=True), strict=True)
        if any(
            _is_independent(source, candidate_keys) for source, candidate_keys in source_keys if not source.is_prior
        ):
            selected[name] = keys
    if not selected:
        summary = "; ".join(f"{s.name} has {', '.join(s.columns.chain.names[:12])}" for s in sources)
        physical = any(s.columns.quantities.get("omega_m") == "Ωm h²" for s in sources)
        hint = " In MontePython and CLASS, omega_m is Ωm h²." if physical else ""
        raise InputError(f"the chains have no varying parameter in common: {summary}.{hint}")
    return selected


def _is_independent(source: Source, keys: Sequence[str]) -> bool:
    """Return whether the last of `keys` is not a function of the others in `source`."""
    # Relations that no power law captures, such as σ8's, take at least three parameters.
    is_exact = len(keys) < 4 or set(keys) <= set(source.columns.sampled)
    return source.get_samples(keys).compute_residual_fraction(len(keys) - 1) > (
        DEPENDENT_RESIDUAL_FRACTION if is_exact else REDUNDANT_RESIDUAL_FRACTION
    )


def require_independent_parameters(names: Sequence[str], chains: Sequence[Samples], description: str) -> None:
    """Raise InputError for a parameter that is fixed, or a function of earlier ones, in all chains: it has no
    density.

    Args:
        names: The parameter names.
        chains: Samples, each (row, parameter).
        description: Identifies the chains in the message.
    """
    for index, name in enumerate(names):
        if all(chain.values[:, index].min() == chain.values[:, index].max() for chain in chains):
            raise InputError(f"{name} does not vary in {description}; omit it")
        if index and all(chain.compute_residual_fraction(index) < DEPENDENT_RESIDUAL_FRACTION for chain in chains):
            raise InputError(f"{name} follows from {', '.join(names[:index])} in {description}; omit one of them")
