"""The derived parameters of a config: their order of evaluation, their inputs and their ranges."""

import difflib
import graphlib
import math
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.expressions import CONSTANTS, parse_expression

MAX_DERIVED = 100
PROBE_COUNT = 4096
_EDGE_OFFSET = 1e-12
"""Probes stay this fraction of a range inside it, since an expression such as log(x) may diverge at an end."""

type Range = tuple[float, float]


class DerivedParameters:
    """Expressions that may refer to free parameters, fixed parameters and each other."""

    def __init__(self, expressions: Mapping[str, str], base_names: Collection[str]) -> None:
        """Validate the references, or raise `LearnerError`.

        Args:
            expressions: The text of each derived parameter, by name.
            base_names: The free and fixed parameters.
        """
        if len(expressions) > MAX_DERIVED:
            raise LearnerError(f"parameters has {len(expressions)} derived ones, and the limit is {MAX_DERIVED}")
        self.expressions = {name: parse_expression(text) for name, text in expressions.items()}
        known = [*base_names, *expressions]
        for name, expression in self.expressions.items():
            if unknown := sorted(expression.names - {*known, *CONSTANTS}):
                matches = difflib.get_close_matches(unknown[0], known, n=1)
                remedy = f"did you mean {matches[0]}?" if matches else f"expected one of {', '.join(known)}"
                raise LearnerError(f"parameters.{name}.derived uses {unknown[0]}, which is no parameter; {remedy}")
        graph = {name: sorted(e.names & expressions.keys()) for name, e in self.expressions.items()}
        try:
            self._order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            raise LearnerError(
                f"parameters: the derived parameters form the cycle {' -> '.join(error.args[1])}; give one a prior"
            ) from None
        self.inputs: dict[str, set[str]] = {}
        """The free and fixed parameters that each depends on, directly or not."""
        for name in self._order:
            direct = {input_name for input_name in self.expressions[name].names if input_name in base_names}
            self.inputs[name] = direct.union(*(self.inputs[other] for other in graph[name]))

    def compute_values(self, values: Mapping[str, Any], xp: ModuleType = np) -> dict[str, Any]:
        """Return `values`, and each derived parameter whose inputs are all among them.

        Args:
            values: NumPy numbers or arrays that broadcast, by name.
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        values = dict(values)
        for name in self._order:
            if self.inputs[name] <= values.keys():
                values[name] = self.expressions[name].evaluate(values, xp)
        return values

    def estimate_ranges(self, ranges: Mapping[str, Range], cuts: Mapping[str, Range]) -> dict[str, Range]:
        """Return the extremes of each derived parameter over probes of the prior's box, within its cut.

        The probes include corners, where a monotonic expression has its extremes.

        Args:
            ranges: Of the free and fixed parameters.
            cuts: The `bounds` of derived parameters.

        Raises:
            LearnerError: If an expression is undefined inside the prior, or the cuts exclude every probe.
        """
        levels = np.random.default_rng(0).random((len(ranges), PROBE_COUNT))
        half = PROBE_COUNT // 2
        levels[:, half:] = np.round(levels[:, half:]).clip(_EDGE_OFFSET, 1 - _EDGE_OFFSET)
        probes = {
            name: low + (high - low) * row for (name, (low, high)), row in zip(ranges.items(), levels, strict=True)
        }
        values = {name: np.broadcast_to(row, PROBE_COUNT) for name, row in self.compute_values(probes).items()}
        is_allowed = np.ones(PROBE_COUNT, bool)
        for name, (low, high) in cuts.items():
            is_allowed &= (low <= values[name]) & (values[name] <= high)
            if not is_allowed.any():
                raise LearnerError(f"parameters.{name}: bounds = {[low, high]} leave the prior empty; widen them")
        result = {}
        for name in self._order:
            if (invalid := np.flatnonzero(is_allowed & ~np.isfinite(values[name]))).size:
                point = ", ".join(f"{key} = {values[key][invalid[0]]:g}" for key in sorted(self.inputs[name]))
                raise LearnerError(
                    f"parameters.{name}.derived is {values[name][invalid[0]]}{point and ' at '}{point}; expected a "
                    "finite number throughout the prior. Correct the expression, or give the priors bounds"
                )
            finite, (low, high) = values[name][np.isfinite(values[name])], cuts.get(name, (-math.inf, math.inf))
            result[name] = max(float(finite.min()), low), min(float(finite.max()), high)
        return result
