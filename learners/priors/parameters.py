"""The `[parameters]` table of a config: names, priors, fixed values, derived parameters and labels.

Imports neither SciPy nor JAX, so that commands which only read a store start quickly.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.derived import DerivedParameters
from lensloop.learners.priors.expressions import parse_expression

MAX_PARAMETERS = 30
NORMAL_TRUNCATION_SIGMA = 6.0
"""A normal prior is truncated at this many standard deviations, which removes 2e-9 of its mass."""
OMEGA_M_PIVOT = 0.3
S_8_EXPRESSION = f"sigma_8 * (omega_m / {OMEGA_M_PIVOT}) ** 0.5"
PRIOR_KINDS = ("uniform", "log_uniform", "normal", "density")
MAX_KNOTS = 10_000
MAX_LABEL_LENGTH = 200


def compute_s_8(omega_m: Any, sigma_8: Any) -> Any:
    """Return S8 = σ8 (Ωm / 0.3)^0.5.

    Args:
        omega_m: The matter density Ωm, as a number or a NumPy or JAX array.
        sigma_8: The amplitude σ8, which broadcasts with `omega_m`.
    """
    return sigma_8 * (omega_m / OMEGA_M_PIVOT) ** 0.5


def _validate_interval(pair: tuple[float, float]) -> tuple[float, float]:
    if not pair[0] < pair[1]:
        problem = "empty" if pair[0] == pair[1] else "reversed"
        raise ValueError(f"the range {list(pair)} is {problem}; expected [low, high] with low < high")
    return pair


Interval = Annotated[tuple[float, float], AfterValidator(_validate_interval)]


def _validate_knots(knots: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    values, densities = np.array(knots).reshape(-1, 2).T
    if not (2 <= len(knots) <= MAX_KNOTS and np.diff(values).min() > 0 and densities.min() >= 0 and densities.any()):
        raise ValueError(
            f"received {len(knots)} pairs; expected 2 to {MAX_KNOTS:,} pairs [value, density], with increasing values "
            "and densities that are neither negative nor all 0"
        )
    return knots


def _validate_latex(latex: str) -> str:
    label = latex.strip(" ").removeprefix("$").removesuffix("$")
    if not label.isprintable():
        raise ValueError(f"{latex!r} has a control character; use single quotes in TOML, or r'...' in Python")
    if not 0 < len(label) <= MAX_LABEL_LENGTH or "$" in label:
        raise ValueError(f"received {latex!r:.80}; expected one formula of at most {MAX_LABEL_LENGTH} characters")
    return label


def _is_none(value: Any) -> bool:
    return value is None


class Parameter(BaseModel):
    """One of `PRIOR_KINDS`, or a `derived` expression. `bounds` truncate either."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    uniform: Interval | None = None
    log_uniform: Interval | None = None
    normal: tuple[float, float] | None = None
    density: Annotated[tuple[tuple[float, float], ...], AfterValidator(_validate_knots)] | None = Field(
        default=None, exclude_if=_is_none
    )
    """Pairs of a value and its unnormalised prior density, which is linear between them and 0 outside."""
    derived: str | None = Field(default=None, exclude_if=_is_none)
    latex: Annotated[str, AfterValidator(_validate_latex)] | None = Field(default=None, exclude_if=_is_none)
    bounds: Interval | None = None
    correlation: dict[str, Annotated[float, Field(gt=-1, lt=1)]] = {}
    """Correlation coefficients with other normal priors, by name. Either parameter of a pair may declare one."""
    nuisance: bool = False
    """Whether it is always drawn from its prior and excluded from the fit, which marginalises it implicitly."""
    fast: bool = False
    """Drawn anew for each realisation of a simulation."""

    @model_validator(mode="after")
    def _validate_prior(self) -> Self:
        kinds = [kind for kind in (*PRIOR_KINDS, "derived") if getattr(self, kind) is not None]
        if len(kinds) > 1:
            raise ValueError(
                f"received {' and '.join(kinds)}; expected only one of {', '.join(PRIOR_KINDS)} and derived"
            )
        if self.derived is not None:
            parse_expression(self.derived)
            if self.nuisance or self.fast or self.correlation:
                raise ValueError("nuisance, fast and correlation apply to priors, not to derived; remove them")
        if self.normal and self.normal[1] <= 0:
            raise ValueError(f"normal = [mean, width] has width {self.normal[1]}; expected a width above 0")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError(f"log_uniform has the range {list(self.log_uniform)}; expected a range above 0")
        if not self.support[0] < self.support[1]:
            raise ValueError(
                f"bounds = {list(self.bounds or ())} leave the prior empty; expected bounds that overlap its support"
            )
        return self

    @property
    def is_free(self) -> bool:
        """Whether it has a distribution, and not only `bounds`."""
        return bool(self.uniform or self.log_uniform or self.normal or self.density)

    @property
    def support(self) -> tuple[float, float]:
        """The minimum and the maximum value."""
        low, high = self.uniform or self.log_uniform or (-math.inf, math.inf)
        if self.density:
            low, high = self.density[0][0], self.density[-1][0]
        if self.normal:
            low, high = (self.normal[0] + sign * NORMAL_TRUNCATION_SIGMA * self.normal[1] for sign in (-1, 1))
        return (max(low, self.bounds[0]), min(high, self.bounds[1])) if self.bounds else (low, high)


@dataclass(frozen=True)
class ParameterSpace:
    """Every parameter of a run, in the config's order. Columns of `theta` follow `names`."""

    entries: Mapping[str, Parameter | float]
    report_only: frozenset[str] = frozenset()
    """Derived parameters that the simulator does not receive."""

    def __hash__(self) -> int:
        return hash(tuple(self.entries))

    def __post_init__(self) -> None:
        for name, entry in self.entries.items():
            is_free = isinstance(entry, Parameter) and entry.is_free
            if name == "s_8" and self.has_s_8:
                if is_free or not isinstance(entry, Parameter):
                    raise LearnerError(
                        f"parameters.s_8 has a {'prior' if is_free else 'fixed value'}, but is derived from omega_m "
                        "and sigma_8; expected only bounds = [low, high]"
                    )
            elif isinstance(entry, Parameter) and not is_free and name not in self.expressions:
                raise LearnerError(
                    f"parameters.{name} has no prior; "
                    "expected one of the keys uniform, log_uniform, normal, density and derived, or a number"
                )
        if not self.inferred:
            raise LearnerError(
                "parameters has nothing to infer; expected at least one free parameter, "
                "with a prior such as { uniform = [0.1, 0.8] }"
            )
        if len(self.inferred) > MAX_PARAMETERS:
            raise LearnerError(
                f"parameters has {len(self.inferred)} to infer, and the limit is {MAX_PARAMETERS}; "
                "fix some, or mark them nuisance = true"
            )
        if self.correlated and (eigenvalue := np.linalg.eigvalsh(self.correlation)[0]) < 1e-9:
            raise LearnerError(
                f"parameters: the correlation matrix of {', '.join(self.correlated)} has the eigenvalue "
                f"{eigenvalue:.3g}; expected a positive definite matrix. Correct the correlation coefficients"
            )
        if self.has_s_8:
            if {"omega_m", "sigma_8"} & (self.priors.keys() - set(self.inferred)):
                raise LearnerError(
                    "parameters.omega_m or sigma_8 has nuisance = true; expected false for both, "
                    "since S8 is derived from them"
                )
            for name in ("omega_m", "sigma_8"):
                if (minimum := self.ranges[name][0]) < 0:
                    raise LearnerError(
                        f"parameters.{name} has the minimum {minimum:g}; expected no negative values. Set its bounds"
                    )
            low, high = self.ranges["s_8"]
            if low > high or (low == high and {"omega_m", "sigma_8"} & self.priors.keys()):
                raise LearnerError(
                    f"parameters.s_8: its bounds leave the empty range [{low:g}, {high:g}]; "
                    "expected bounds that overlap the S8 range of omega_m and sigma_8"
                )
        self._validate_derived()

    def _validate_derived(self) -> None:
        for name in self.cuts:
            if name not in self.reported and not (name == "s_8" and self.has_s_8):
                raise LearnerError(
                    f"parameters.{name} has bounds, but is constant or depends on a nuisance parameter; remove them"
                )
        self.ranges  # noqa: B018  (raises where an expression is undefined)
        if self.has_s_8 and (text := getattr(self.entries.get("s_8"), "derived", None)):
            values = {"omega_m": np.array([0.1, 0.3, 0.7]), "sigma_8": np.array([0.5, 0.8, 1.1])}
            expression = parse_expression(text)
            if expression.names != values.keys() or not np.allclose(expression.evaluate(values), compute_s_8(**values)):
                raise LearnerError(
                    f"parameters.s_8.derived is {text!r}, but s_8 is reserved for {S_8_EXPRESSION}; "
                    "give it another name, such as Sigma_8"
                )

    @cached_property
    def priors(self) -> dict[str, Parameter]:
        """The free parameters."""
        return {name: e for name, e in self.entries.items() if isinstance(e, Parameter) and e.is_free}

    @cached_property
    def correlated(self) -> tuple[str, ...]:
        """The parameters whose priors form one multivariate normal."""
        names: set[str] = set()
        for name, prior in self.priors.items():
            for other, value in prior.correlation.items():
                key, partner = f"parameters.{name}.correlation.{other}", self.priors.get(other)
                if other == name or not (prior.normal and partner and partner.normal):
                    raise LearnerError(
                        f"{key} = {value}: expected two different parameters that both have a normal prior"
                    )
                if partner.nuisance != prior.nuisance:
                    raise LearnerError(f"{key}: only one parameter has nuisance = true; expected both or neither")
                if partner.correlation.get(name, value) != value:
                    raise LearnerError(
                        f"{key} = {value} differs from parameters.{other}.correlation.{name} = "
                        f"{partner.correlation[name]}; remove one of them"
                    )
                names |= {name, other}
        return tuple(name for name in self.priors if name in names)

    @cached_property
    def correlation(self) -> np.ndarray:
        """The correlation matrix of `correlated`."""
        return self.get_correlation(self.correlated)

    def get_correlation(self, names: Sequence[str]) -> np.ndarray:
        """Return the correlation matrix of some priors.

        Args:
            names: Free parameters.
        """
        given = np.array([[self.priors[a].correlation.get(b, 0.0) for b in names] for a in names])
        return np.where(given, given, given.T) + np.eye(len(given))

    @cached_property
    def fixed(self) -> dict[str, float]:
        """The values of the fixed parameters."""
        return {name: float(e) for name, e in self.entries.items() if not isinstance(e, Parameter)}

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters' names, nuisance ones included."""
        return tuple(self.priors)

    @property
    def inferred(self) -> tuple[str, ...]:
        """The free parameters that the posterior covers."""
        return tuple(name for name, prior in self.priors.items() if not prior.nuisance)

    @property
    def fast(self) -> tuple[str, ...]:
        """The free parameters that take a new value in each realisation."""
        return tuple(name for name, prior in self.priors.items() if prior.fast)

    @property
    def has_s_8(self) -> bool:
        """Whether `omega_m` and `sigma_8` are both free or fixed, so that S8 is derived and has an exact range."""
        return all(name in self.priors or name in self.fixed for name in ("omega_m", "sigma_8"))

    @cached_property
    def expressions(self) -> dict[str, str]:
        """The text of each derived parameter. S8 is implicit wherever `omega_m` and `sigma_8` exist."""
        declared = {name: e.derived for name, e in self.entries.items() if isinstance(e, Parameter) and e.derived}
        if self.has_s_8:
            return {"s_8": S_8_EXPRESSION} | {name: text for name, text in declared.items() if name != "s_8"}
        has_own_s_8 = any(name.lower().replace("_", "") == "s8" for name in (*self.priors, *self.fixed, *declared))
        is_implicit = {"omega_m", "sigma_8"} <= self.entries.keys() and not has_own_s_8
        return declared | {"s_8": S_8_EXPRESSION} if is_implicit else declared

    @cached_property
    def derived(self) -> DerivedParameters:
        """Evaluates `expressions`."""
        return DerivedParameters(self.expressions, [*self.priors, *self.fixed])

    @cached_property
    def cuts(self) -> dict[str, tuple[float, float]]:
        """The `bounds` of derived parameters, which truncate the prior."""
        return {name: cut for name in self.expressions if (cut := getattr(self.entries.get(name), "bounds", None))}

    @cached_property
    def latex(self) -> dict[str, str]:
        """The labels that the config gives, by name."""
        return {name: e.latex for name, e in self.entries.items() if isinstance(e, Parameter) and e.latex}

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest value of every parameter. Those of a derived one other than S8 are estimates."""
        ranges = {name: prior.support for name, prior in self.priors.items()}
        ranges |= {name: (value, value) for name, value in self.fixed.items()}
        if self.expressions.keys() - ({"s_8"} if self.has_s_8 else set()):
            ranges |= self.derived.estimate_ranges(ranges, self.cuts)
        if self.has_s_8:
            low, high = compute_s_8(np.abs(ranges["omega_m"]), np.array(ranges["sigma_8"])).tolist()
            cut = self.entries.get("s_8")
            cut_low, cut_high = cut.support if isinstance(cut, Parameter) else (low, high)
            ranges["s_8"] = (max(low, cut_low), min(high, cut_high))
        return ranges

    @cached_property
    def reported(self) -> tuple[str, ...]:
        """The columns of a posterior: the inferred parameters, then the derived ones that vary with those alone."""
        free_inputs = {name: self.derived.inputs[name] - self.fixed.keys() for name in self.expressions}
        return (
            *self.inferred,
            *(name for name, inputs in free_inputs.items() if inputs and inputs <= {*self.inferred}),
        )

    def append_derived(self, parameters: Any, xp: ModuleType = np) -> Any:
        """Append the derived parameters, which gives the columns of `reported`.

        Args:
            parameters: Values of the inferred parameters, (..., parameter).
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        if self.reported == self.inferred:
            return parameters
        values = self._compute_values(self.inferred, [parameters[..., i, None] for i in range(len(self.inferred))], xp)
        return xp.concatenate([parameters, *(values[name] for name in self.reported[len(self.inferred) :])], axis=-1)

    def is_in_support(self, parameters: Any, xp: ModuleType = np) -> Any:
        """Return whether each row lies inside the priors' ranges and the `cuts`: (...) of bool.

        Args:
            parameters: Values of the inferred parameters, (..., parameter).
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        low, high = np.array([self.ranges[name] for name in self.inferred]).T
        is_allowed = xp.all((low <= parameters) & (parameters <= high), axis=-1)
        if self.cuts:
            values = self._compute_values(self.inferred, [parameters[..., i] for i in range(len(self.inferred))], xp)
            for name, (cut_low, cut_high) in self.cuts.items():
                is_allowed = is_allowed & (cut_low <= values[name]) & (values[name] <= cut_high)
        return is_allowed

    def get_parameter_values(self, theta: np.ndarray) -> dict[str, float]:
        """Return the simulator's `params` for one row: the free and fixed values by name, then the derived ones.

        Args:
            theta: Values of the free parameters, (parameter,), in the order of `names`.
        """
        values = self._compute_values(self.names, np.asarray(theta, float), np)
        names = [*(name for name in self.entries if name not in self.expressions), *self.expressions]
        return {name: float(values[name]) for name in names if name not in self.report_only}

    def _compute_values(self, names: Sequence[str], columns: Any, xp: ModuleType) -> dict[str, Any]:
        """Return the `columns` of the free parameters `names`, the fixed values, and what follows from them."""
        fixed = {name: np.float64(value) for name, value in self.fixed.items()}
        return self.derived.compute_values(fixed | dict(zip(names, columns, strict=True)), xp)
