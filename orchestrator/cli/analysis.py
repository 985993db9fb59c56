"""Commands that test a posterior without new simulations: `validate`, `analyse` and `compare`."""

import tomllib
from typing import Any

import numpy as np

from lensloop.orchestrator.cli.output import JsonResult
from lensloop.orchestrator.cli.parser import StringList, app
from lensloop.orchestrator.errors import InputError


@app.command(sort_key=6.6)
def validate(
    store: str,
    /,
    *,
    mocks: str | None = None,
    paired: str | None = None,
    analysis: str = "baseline",
    json: bool = False,
) -> JsonResult:
    """Compute the posteriors of mocks without a refit, and their coverage, bias and shift.

    Args:
        store: The run's store.
        mocks: A table with one vector in each row, or a suite as `import` reads it. By default, held-out simulations.
        paired: The same mocks in the same order, with a systematic effect added.
        analysis: Use the features and the prior of this named analysis.
        json: Print one JSON object, with each mock's posterior.
    """
    from lensloop.orchestrator.analysis import validation
    from lensloop.orchestrator.formatting import analysis_text
    from lensloop.orchestrator.formatting.text import format_constraint, format_single_line

    summary = validation.validate(store, mocks, paired=paired, analysis=analysis)
    if json:
        return summary
    table = analysis_text.build_validation_table(summary)
    print("\n".join(analysis_text.list_validation_notes(summary) + analysis_text.format_text_table(table)))
    for name in summary["parameters"] if summary["posteriors"] and not table else ():
        average = {key: np.mean([each[name][key] for each in summary["posteriors"]]) for key in ("mean", "std")}
        print(f"  {format_single_line(name)} = {format_constraint(average)} on average")
    return None


@app.command(sort_key=6.7)
def analyse(
    store: str,
    name: str | None = None,
    /,
    *,
    features: StringList = None,
    without: StringList = None,
    parameters: StringList = None,
    remove: bool = False,
    json: bool = False,
) -> JsonResult:
    """Add a named analysis with other features or priors, and show all side by side.

    Args:
        store: The run's store.
        name: The analysis to add or replace. Without it, those of earlier rounds are computed again.
        features: Use only these: index ranges such as 0:3, name patterns, or conditions such as 'ell<1000'.
        without: Leave these features out.
        parameters: Fixed values or priors as in a config, such as w=-1 or 'h={normal=[0.7,0.02]}'.
        remove: Remove the analysis NAME.
        json: Print one JSON object.
    """
    from lensloop.orchestrator.analysis import robustness
    from lensloop.orchestrator.formatting import analysis_text

    overrides = dict(map(_parse_override, parameters or ()))
    summary = robustness.analyse(
        store, name, features=features or (), without=without or (), parameters=overrides, remove=remove
    )
    if json:
        return summary
    names = summary["parameters_of_interest"][: analysis_text.MAX_TABLE_PARAMETERS]
    table = analysis_text.build_robustness_table(summary, names)
    print("\n".join(analysis_text.format_text_table(table) + analysis_text.list_robustness_notes(summary)))
    return None


@app.command(sort_key=6.8)
def compare(store: str, first: str, second: str = "baseline", /, *, json: bool = False) -> JsonResult:
    """Give the Bayes factor of two analyses that share their summaries.

    Args:
        store: The run's store.
        first: The analysis in the numerator.
        second: The analysis in the denominator. By default, the run itself.
        json: Print one JSON object.
    """
    from lensloop.orchestrator.analysis import robustness
    from lensloop.orchestrator.formatting.analysis_text import format_comparison

    result = robustness.compare(store, first, second)
    if json:
        return result
    print("\n".join(format_comparison(result)))
    return None


def _parse_override(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"] if "{" in value else float(value)
    except ValueError:
        raise InputError(
            f"--parameters has {text!r}; expected NAME=NUMBER, or a prior such as 'h={{normal=[0.7,0.02]}}'"
        ) from None
