"""Commands that interpret posteriors: `constraints`, `combine`, `tension` and `components`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from lensloop.orchestrator.cli.output import JsonResult
from lensloop.orchestrator.cli.parser import StringList, app


@app.command(sort_key=7.7)
def constraints(
    store: str,
    /,
    *,
    params: StringList = None,
    levels: Annotated[tuple[float, ...], Parameter(consume_multiple=True, negative=())] = (0.68, 0.95),
    json: bool = False,
) -> JsonResult:
    """Show the MAP, highest-density intervals, one-sided limits and figures of merit.

    Args:
        store: The run's store.
        params: The parameters, with a figure of merit for each pair. By default, all.
        levels: The credible levels; 0.68 and 0.95 by default.
        json: Print one JSON object.
    """
    from lensloop.orchestrator.interpret.constraints import constraints

    return _report_result(constraints(store, params, levels=levels), None, json)


@app.command(sort_key=7.8)
def combine(
    store: str,
    prior: str,
    /,
    *,
    params: StringList = None,
    burn_in: float | None = None,
    seed: int = 0,
    chain: Path | None = None,
    json: bool = False,
) -> JsonResult:
    """Compute a store's posterior with another experiment's chain as the prior.

    Args:
        store: The run's store.
        prior: A chain's root, a chain file or a store, from an independent experiment.
        params: The inferred parameters whose prior the chain replaces. By default, all that vary in it.
        burn_in: The fraction to drop from each Markov chain, such as 0.3. By default it is detected.
        seed: The random seed of the parameters that the chain lacks.
        chain: Write the result as ROOT.txt, ROOT.paramnames and ROOT.ranges.
        json: Print one JSON object.
    """
    from lensloop.orchestrator.interpret.combination import combine

    result = combine(store, prior, params, burn_in=burn_in, seed=seed)
    if chain:
        result.export(chain)
    return _report_result(result, None, json)


@app.command(sort_key=8)
def tension(
    first: str,
    second: str | None = None,
    /,
    *,
    params: StringList = None,
    copies: StringList = None,
    prior: str | None = None,
    joint: str | None = None,
    burn_in: float | None = None,
    seed: int = 0,
    plot: Path | None = None,
    json: bool = False,
) -> JsonResult:
    """Measure the tension between two posteriors.

    Args:
        first: A store, a chain's root, or a chain file.
        second: Another, from an independent experiment.
        params: The parameters, in any code's spelling. By default, all that the two share.
        copies: Instead of SECOND: the second copy in FIRST of each of the params.
        prior: Samples of the shared prior, for Q_DM.
        joint: The posterior of both experiments together, for Q_UDM.
        burn_in: The fraction to drop from each Markov chain, such as 0.3. By default it is detected.
        seed: The random seed of the flows.
        plot: Save the distribution of the differences in this file.
        json: Print one JSON object.
    """
    from lensloop.orchestrator.interpret.tension import tension

    _validate_plot_path(plot)
    result = tension(first, second, params, copies=copies, prior=prior, joint=joint, burn_in=burn_in, seed=seed)
    return _report_result(result, plot, json)


@app.command(sort_key=9)
def components(
    posterior: str,
    /,
    *,
    prior: str | None = None,
    params: StringList = None,
    linear: bool = False,
    nonlinear: bool = False,
    burn_in: float | None = None,
    seed: int = 0,
    plot: Path | None = None,
    json: bool = False,
) -> JsonResult:
    """Find the combinations of parameters that a posterior measures.

    Args:
        posterior: A store, a chain's root, or a chain file.
        prior: Samples of the prior. A store has its own.
        params: The parameters, in any code's spelling. By default, all that the two share.
        linear: Find sums of the parameters, not power laws.
        nonlinear: Also train flows, for the local Fisher metric and the non-linear components.
        burn_in: The fraction to drop from each Markov chain, such as 0.3. By default it is detected.
        seed: The random seed of the flows.
        plot: Save the non-linear components, over the contours, in this file.
        json: Print one JSON object.
    """
    from lensloop.orchestrator.interpret.components import components

    _validate_plot_path(plot)
    result = components(posterior, prior, params, linear=linear, burn_in=burn_in, seed=seed)
    return _report_result(result, plot, json, nonlinear=nonlinear or plot is not None)


def _validate_plot_path(plot: Path | None) -> None:
    if plot:
        from lensloop.orchestrator.plotting.render import require_figure_format

        require_figure_format(plot)


def _report_result(result: Any, plot: Path | None, json: bool, **options: bool) -> JsonResult:
    from lensloop.orchestrator.formatting.text import escape_control_characters

    if plot:
        from lensloop.orchestrator.plotting.render import save_figure

        save_figure(result.figure(), plot)
    for warning in result.warnings:
        print(f"lensloop: {escape_control_characters(warning)}", file=sys.stderr)
    if json:
        return result.to_json(**options)
    print(escape_control_characters("\n".join(result.lines(**options))))
    return None
