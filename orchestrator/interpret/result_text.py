"""Format the JSON results of `tension` and `components` as text."""

from typing import Any

from lensloop.orchestrator.formatting.text import format_constraint


def format_headline(result: dict[str, Any]) -> str:
    """Return the shift in σ, with its interval or lower bound.

    Args:
        result: The output of `Tension.to_json`.
    """
    if result["extrapolated"]:
        return f"at least {result['sigma_low']:.2f}σ; {result['sigma']:.1f}σ if extrapolated"
    return f"{result['sigma']:.2f}σ ({result['sigma_low']:.2f} to {result['sigma_high']:.2f})"


def format_tension_lines(result: dict[str, Any]) -> list[str]:
    """Return the text output of `lensloop tension`.

    Args:
        result: The output of `Tension.to_json`.
    """
    errors, fit = result["errors"], result["fit"]
    lines = [f"Parameter shift in {', '.join(result['params'])}: {format_headline(result)}"]
    if result["extrapolated"]:
        lines.append("  Zero shift lies beyond the samples, which support only the lower bound.")
    lines += [
        f"  Errors: {errors['flows']:.2f} between flows, {errors['chains']:.2f} from the chains' length, "
        f"{errors['monte_carlo']:.2f} Monte Carlo, {errors['misfit']:.2f} misfit, "
        f"+{errors['sparse_tail']:.2f} from the sparse tail",
        f"  Fit check {'passed' if fit['passed'] else 'FAILED'}: held-out mass is off by {fit['distance']:.3f}, "
        f"with {fit['allowed']:.3f} allowed"
        + ("" if fit["tail_ratio"] is None else f"; the tail holds {fit['tail_ratio']:.2f} of the flows' claim"),
        _format_statistic("Q_DM", result["q_dm"]),
    ]
    if result["q_udm"]:
        lines += [_format_statistic(f"Q_UDM, {role} against joint", value) for role, value in result["q_udm"].items()]
    elif result["chains"]["first"]["source"] != result["chains"]["second"]["source"]:
        lines.append("Gaussian Q_UDM needs the posterior of both experiments together: give --joint")
    return lines + _format_chain_lines(result)


def _format_statistic(name: str, statistic: dict[str, Any]) -> str:
    return f"Gaussian {name}: {statistic['value']:.3f} for {statistic['dof']} dof, {statistic['sigma']:.2f}σ"


def format_component_lines(result: dict[str, Any]) -> list[str]:
    """Return the text output of `lensloop components`.

    Args:
        result: The output of `Constraints.to_json`.
    """
    names, lines = result["params"], []
    is_power_law, name_width = any(result["logarithmic"].values()), max(map(len, [*names, "parameter"]))
    for number, component in enumerate(result["components"], 1):
        contributions, improvement = component["contributions"], component["improvement"]
        order = sorted(names, key=lambda name: (component["exponents"][name] != 1, -contributions[name]))
        # The width applies to the whole combination, so only terms too small to change it are omitted.
        terms = [
            _format_term(result, name, component["exponents"][name]) for name in order if contributions[name] > 1e-3
        ]
        formula = f"{' '.join(terms)} = 1" if is_power_law else f"{' + '.join(terms)} = 0".replace("+ -", "- ")
        lines += [
            f"{number}. {formula} ± {component['width']:.2g}",
            f"   Improvement over the prior: {improvement:.5g} ± {component['improvement_error']:.2g} in variance, "
            f"{improvement**0.5:.3g} in width",
            f"   {'parameter':{name_width}}  {'exponent' if is_power_law else 'factor':>19}  contribution",
            *(
                f"   {name:{name_width}}  {component['exponents'][name]:9.3g}"
                f" ± {component['exponent_errors'][name]:<7.2g}  {contributions[name]:12.1%}"
                for name in order
            ),
        ]
    if local := result.get("local"):
        lines.append("Local Fisher metric at " + ", ".join(f"{n} = {x:.4g}" for n, x in local["at"].items()))
        lines += [
            f"   {name:{name_width}}" + "".join(f" {entry:11.4g}" for entry in row)
            for name, row in zip(names, local["metric"], strict=True)
        ]
    return lines + _format_chain_lines(result)


def _format_term(result: dict[str, Any], name: str, exponent: float) -> str:
    pivot = result["pivots"][name]
    if result["logarithmic"][name]:
        return f"({name}/{pivot:.4g})" + ("" if exponent == 1 else f"^{exponent:z.2f}")
    term = ("" if exponent == 1 else f"{exponent:.3g} ") + f"({name} {'-+'[pivot < 0]} {abs(pivot):.4g})"
    return f"exp[{term}]" if any(result["logarithmic"].values()) else term


def _format_chain_lines(result: dict[str, Any]) -> list[str]:
    lines = []
    for role, chain in result["chains"].items():
        lines += [
            f"{role.capitalize()}: {chain['source']} ({chain['format']}), {chain['rows']:,} rows, "
            f"{chain['effective_samples']:,} effective; {chain['burn_in']}",
            *(
                f"  {name} = {format_constraint({'mean': mean, 'std': std})}"
                + ("" if column == name else f", from {column}")
                for name, column, mean, std in zip(
                    result["params"], chain["columns"], chain["mean"], chain["std"], strict=True
                )
            ),
        ]
    return lines
