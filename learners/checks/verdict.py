"""The checks' thresholds, and their result in words. It loads no numerical library."""

from dataclasses import dataclass
from typing import Any

SIGNIFICANCE_LEVEL = 0.01
"""A check fails below this p-value."""
CONVERGENCE_THRESHOLD_SIGMA = 0.3
"""The calibrated error below which a run has converged."""
MIN_SEED_COUNT = 16
"""With fewer independent draws of the noise, its size is uncertain by over 18%."""
MAX_OUTSIDE_MASS = 0.05
MAX_FAILURE_FRACTION = 0.05
MAX_NAMED_OUTLIERS = 12


@dataclass(frozen=True)
class VerdictContext:
    """What the verdict needs to know of a store, beside the checks."""

    more_simulations: str = "raise the budget"
    """The step that adds simulations to this store, as a clause in the imperative."""
    retry_failures: str = "mend the simulator and rerun them with `lensloop resume --retry-failed`"
    """The step that replaces its failed simulations."""
    failures_are_random: bool = False
    """The value of `simulator.failures_are_random`."""


def may_stop_early(check: dict[str, Any], tolerance: float) -> bool:
    """Return whether the error is below a tolerance, and no check has failed that more simulations would correct.

    Args:
        check: A round's `check` attribute.
        tolerance: In σ.
    """
    is_sampled = check["seeds"] >= MIN_SEED_COUNT and check["outside_mass"] <= MAX_OUTSIDE_MASS
    return check["disagreement"] < tolerance and is_sampled and check["coverage"]["passed"]


def list_reasons(check: dict[str, Any], context: VerdictContext) -> list[str]:
    """List why a posterior is not publishable. It is publishable if the list is empty.

    Args:
        check: A round's `check` attribute.
        context: Gives the remedies that work for this store.
    """
    if "errors" not in check:
        return ["An earlier release made this fit, with no calibrated error; refit it with `lensloop resume STORE`."]
    more, fit, method, failures = context.more_simulations, check["fit"], check["method"], check["near_failures"]
    reasons = []
    if has_few_seeds := check["seeds"] < MIN_SEED_COUNT:
        found = ", as their repeated noise shows" if check["repeated_noise"] else ""
        reasons.append(
            f"The {check['simulations']} simulations share {check['seeds']} seed{'s' * (check['seeds'] > 1)}{found}, "
            f"so the cosmic variance is not measured; expected at least {MIN_SEED_COUNT}. Add runs with independent "
            f"seeds, which may all be at one point near the posterior: {more}."
        )
    if check["outside_mass"] > MAX_OUTSIDE_MASS:
        reasons.append(
            f"{check['outside_mass']:.0%} of the posterior lies outside the design, where no simulation has succeeded "
            f"and the likelihood is extrapolated; expected at most {MAX_OUTSIDE_MASS:.0%}. Simulate there: {more}."
        )
    if failures["failed"] > MAX_FAILURE_FRACTION * failures["total"] and not context.failures_are_random:
        reasons.append(
            f"{failures['failed']} of the {failures['total']} simulations near the posterior failed; expected at most "
            f"{MAX_FAILURE_FRACTION:.0%}. Failures that depend on the data bias the result, so "
            f"{context.retry_failures}. If they cannot depend on the data, set simulator.failures_are_random = true."
        )
    if not fit["passed"]:
        hint = (
            "Compare the prediction with the observation in the report: a systematic, a unit or a prior edge is wrong"
        )
        if fit["chi_squared"] > 5 * fit["expected"] and check["undeclared_seeds"]:
            hint += ", or the imported simulations share one seed and need a `seed` column and independent runs"
        reasons.append(
            f"The fit failed (p = {fit['p_value']:.2g}): the observation has χ² = {fit['chi_squared']:.4g}, where "
            f"simulations give {fit['expected']:.4g}. {hint}."
        )
    if not check["coverage"]["passed"]:
        reasons.append(
            f"Coverage failed (p = {check['coverage']['p_value']:.2g}): on held-out simulations near the observation "
            f"the posterior is shifted or has the wrong width. Add simulations: {more}."
        )
    if not method["passed"]:
        reasons.append(
            f"The sampler has not converged (R-hat {method['r_hat']:.3f}, {method['effective_samples']:.0f} effective "
            f"samples). Mark parameters that are not needed nuisance = true, or {more}."
        )
    if check["disagreement"] >= CONVERGENCE_THRESHOLD_SIGMA and not has_few_seeds:
        name = max(check["parameters_of_interest"], key=check["errors"].get)
        counts = [
            f"{check[key]} distinct {key}" for key in ("points", "seeds") if check[key] < 0.9 * check["simulations"]
        ]
        detail = f", which have only {' and '.join(counts)}" if counts else ""
        reasons.append(
            f"The error of {name} is {check['disagreement']:.2f}σ after {check['simulations']} simulations{detail}; "
            f"expected under {CONVERGENCE_THRESHOLD_SIGMA}σ. Add simulations: {more}."
        )
    return reasons


def format_verdict(check: dict[str, Any]) -> list[str]:
    """Format each check's result as one line. `list_reasons` gives the remedies.

    Args:
        check: A round's `check` attribute.
    """
    coverage, fit, method = check["coverage"], check["fit"], check["method"]
    outcomes = {True: "passed", False: "FAILED"}
    lines = [
        f"Coverage: {outcomes[coverage['passed']]} (p = {coverage['p_value']:.2g})."
        if coverage["tests"]
        else "Coverage: not tested, for lack of independent simulations.",
        f"Fit: {outcomes[fit['passed']]} (p = {fit['p_value']:.2g}).",
    ]
    if method["name"] == "sampler":
        figures = f"R-hat {method['r_hat']:.3f}, {method['effective_samples']:.0f} effective samples"
        lines.append(f"Sampler: {'passed' if method['passed'] else 'NOT converged'} ({figures}).")
    lines += list_notes(check)
    if "errors" not in check:
        return lines
    errors = ", ".join(f"{name} {check['errors'][name]:.2f}σ" for name in check["parameters_of_interest"][:4])
    if len(check["parameters_of_interest"]) > 4:
        errors = f"at most {check['disagreement']:.2f}σ"
    return [*lines, f"{'Converged' if check['converged'] else 'NOT converged'}: the error is {errors}."]


def list_notes(check: dict[str, Any]) -> list[str]:
    """List what the fit found in its simulations, one line each: failures, outliers, shared seeds and the like.

    Args:
        check: A round's `check` attribute.
    """
    lines = []
    if check["failure_mass"] >= 0.001:
        lines.append(f"Failures: {check['failure_mass']:.1%} of the posterior lies where the simulator mostly fails.")
    if "errors" not in check:
        return lines
    if check["outside_mass"] >= 0.001:
        lines.append(f"Design: {check['outside_mass']:.1%} of the posterior lies outside the simulated range.")
    if outliers := check["outliers"]:
        rows = ", ".join(map(str, outliers[:MAX_NAMED_OUTLIERS])) + ", …" * (len(outliers) > MAX_NAMED_OUTLIERS)
        lines.append(f"Outliers: {len(outliers)} left out, in row{'s' * (len(outliers) > 1)} {rows}.")
    if check["redrawn_nuisance"]:
        lines.append(f"Nuisance: the simulations were brought to the prior of {', '.join(check['redrawn_nuisance'])}.")
    if (matched := check["matched"])["simulations"]:
        undeclared = ", undeclared" if check["repeated_noise"] else ""
        lines.append(
            f"Seeds: {matched['simulations']} simulations share theirs{undeclared}, and {matched['correlation']:.0%} "
            "of the noise variance with it."
        )
    if check["approximate_covariance"] is False:
        lines.append("Covariance: learner.covariance is not used: it predicts held-out noise poorly.")
    return lines
