"""Check that simulations from earlier priors cover a new prior."""

import numpy as np

from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.parameters import ParameterSpace

_REMEDY = "narrow the prior, or increase the budget to simulate the new region"


def require_support(new: ParameterSpace, simulated: list[ParameterSpace]) -> None:
    """Require that a prior lies inside at least one of the priors of the existing simulations.

    Args:
        new: The new prior.
        simulated: The priors under which simulations were proposed. An empty list accepts any prior.

    Raises:
        LearnerError: If none of `simulated` covers `new`.
    """
    violations = [_find_violation(new, old) for old in simulated]
    if violations and all(violations):
        raise LearnerError(violations[-1])


def _find_violation(new: ParameterSpace, old: ParameterSpace) -> str | None:
    if new.ranges.keys() != old.ranges.keys():
        return f"parameters: received {', '.join(new.ranges)}; expected the simulated {', '.join(old.ranges)}"
    for name, prior in new.priors.items():
        if prior.nuisance and prior.model_copy(update={"nuisance": False}) != _get_comparable_prior(old, name):
            return (
                f"parameters.{name} is a nuisance parameter, so its prior cannot change; "
                "expected the prior from which the simulations drew it"
            )
    for name, (low, high) in new.ranges.items():
        old_low, old_high = old.ranges[name]
        tolerance = 4 * np.spacing(max(abs(old_low), abs(old_high)))
        if low < old_low - tolerance or high > old_high + tolerance:
            return (
                f"parameters.{name} reaches [{low:g}, {high:g}], "
                f"beyond the [{old_low:g}, {old_high:g}] that was simulated; {_REMEDY}"
            )
    for name, prior in new.priors.items():
        if prior.nuisance and name in old.inferred:
            return (
                f"parameters.{name} has nuisance = true; expected false, "
                "since the acquisition rule chose its simulated values"
            )
    return None


def _get_comparable_prior(space: ParameterSpace, name: str) -> object:
    return space.priors[name].model_copy(update={"nuisance": False}) if name in space.priors else None
